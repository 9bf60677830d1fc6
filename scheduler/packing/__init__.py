"""The `pack` score: the host and device where an instance strands least, for the mix of shapes seen so far."""
