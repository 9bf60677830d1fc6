"""The backup file, and the way between it and a cluster."""
