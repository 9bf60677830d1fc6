"""Authentication and authorisation: who a caller is, and what they may do."""
