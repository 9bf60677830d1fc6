"""Readers of the files that users write: inventories and requests. Internal."""
