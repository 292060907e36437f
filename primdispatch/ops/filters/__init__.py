"""Filters with one kernel for all channels, and borders, as SciPy has them."""
