"""A fast path that parses and answers the busiest calls without aiohttp. docs/architecture.md has what it saves.

Only this folder uses aiohttp's private attributes. The server also runs without it, on plain `Connections`.
"""
