"""Between machines without RDMA: plain sockets, which prove a key before a byte moves."""
