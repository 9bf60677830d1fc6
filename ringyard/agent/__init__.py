"""What runs on a host: the agent that reports it, the worker that runs its jobs, and `ringyard run`."""
