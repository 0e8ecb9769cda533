"""Stored specs of older formats. It is imported only when one appears."""
