"""KV cache transfer: the cache description, the two roles, and their public endpoints."""
