"""One shard, and all pure placement logic. Internal."""
