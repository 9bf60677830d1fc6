"""The `ringyard` command. Internal."""
