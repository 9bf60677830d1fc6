"""Events, from the journal."""
