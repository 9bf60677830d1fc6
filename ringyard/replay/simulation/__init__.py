"""Run a trace through the decision code on a virtual clock, with no servers and no store."""
