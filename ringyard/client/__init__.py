"""The Python client. Import it from `ringyard`; the modules here are internal."""
