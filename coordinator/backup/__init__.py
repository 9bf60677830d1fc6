"""Copy the ledger at one moment, recount it, and write a copy back."""
