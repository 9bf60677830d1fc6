"""The queue: who waits, in which order, and what starts next."""
