"""The HTTP API, declared once for the server, the client and the OpenAPI document.

Each subject's module has its bodies, its replies and its endpoints. Nothing here does I/O, or loads aiohttp or NumPy.
"""
