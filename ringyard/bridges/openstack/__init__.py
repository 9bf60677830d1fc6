"""Mirror providers as hosts, and hold placements in Placement. `nova` plugs into Nova's scheduler."""
