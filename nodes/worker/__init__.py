"""The worker. `client` and `thread` are its shell; `core` and all that it imports are pure."""
