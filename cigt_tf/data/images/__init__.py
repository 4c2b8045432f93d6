"""Decoding image files, and caching the result."""
