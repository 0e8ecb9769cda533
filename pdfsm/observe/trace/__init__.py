"""Reads trace files: merges the sides, checks them against the specs, and shows where the time went."""
