"""From a chosen conf and a caller's arrays to a program."""
