"""Embedding transfer: the two roles, the bridge to TokenSpeed peers, and the public endpoints."""
