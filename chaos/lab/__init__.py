"""Real processes on loopback, the proxy between them, and the faults that strike both."""
