"""Jobs that workers run."""
