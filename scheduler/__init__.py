"""One shard: hosts, requests, the placement kernel and the ledger. Internal."""
