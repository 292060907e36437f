"""Timing entries against each other, on data made up for their problem."""
