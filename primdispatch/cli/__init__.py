"""The `primdispatch` command."""
