"""Send a public trace to a running cluster, and check what the cluster made of it. Internal."""
