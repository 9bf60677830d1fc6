"""The Kubernetes bridge: it mirrors nodes as hosts, and binds pods. Only `api` and `bridge` do I/O."""
