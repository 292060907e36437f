"""Walks an ordered list, explains the walk, and runs what it chose."""
