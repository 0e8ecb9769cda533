"""Sockets: the control channel, the bootstrap server, and the group of ranks."""
