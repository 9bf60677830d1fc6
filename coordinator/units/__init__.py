"""The unit controller: it places fleet units, and keeps their rules true."""
