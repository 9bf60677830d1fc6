"""A shard: it owns a slice of the hosts, and group-commits changes to them."""
