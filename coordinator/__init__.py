"""Everything that involves more than one shard. Internal."""
