"""The broker. `service` is its shell and `core` its logic; `leader/` decides and `shard/` executes."""
