"""Connections: ZeroMQ's sockets, addresses and keys, and the links and credits on top of them."""
