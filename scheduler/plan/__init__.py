"""Plans: changes to requests, and the one function that validates them."""
