"""Commit plans whose hosts, pools and groups lie beyond one shard."""
