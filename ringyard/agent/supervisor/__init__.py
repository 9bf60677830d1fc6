"""One process per job, which outlives the worker: it runs the steps, keeps the log, and writes down how they ended."""
