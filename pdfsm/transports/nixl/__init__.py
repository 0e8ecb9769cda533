"""NVIDIA's NIXL, over UCX or libfabric."""
