"""Generating, caching and running vector code. Nothing here knows a convolution."""
