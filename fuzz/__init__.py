"""Fuzz targets for the parsers that Ringyard has of its own."""
