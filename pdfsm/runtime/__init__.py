"""Threads that give the protocol its I/O, and the base of every endpoint."""
