"""The OpenAPI document. Loaded only when someone asks for it."""
