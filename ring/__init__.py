"""The store, membership, the hash ring and the link between replicas. Internal."""
