"""The Mooncake engine, on RDMA or on its own TCP."""
