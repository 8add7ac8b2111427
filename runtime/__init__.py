"""Machinery: sockets and keys, rounds and membership, merge rules, storage, threads and timers."""
