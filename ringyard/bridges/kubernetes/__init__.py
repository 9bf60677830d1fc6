"""Mirror nodes as hosts, and bind pods. Only `api`, `watching`, `notices` and `bridge` do I/O."""
