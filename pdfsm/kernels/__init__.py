"""Carrying out copy plans, on the host and on a GPU."""
