"""Machinery: sockets and keys, merge rules and options, ranks, storage, threads and timers."""
