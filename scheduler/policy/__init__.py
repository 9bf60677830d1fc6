"""The policy chain's decisions: CEL rules, readings, and what they say of one shard's hosts."""
