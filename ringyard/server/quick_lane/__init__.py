"""A fast path that parses and answers the busiest calls without aiohttp. See docs/internals/architecture.md.

Only this folder uses aiohttp's private attributes. The server also runs without it, on plain `Connections`.
"""
