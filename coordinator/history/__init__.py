"""History and accounting: what became of each request, kept in a database."""
