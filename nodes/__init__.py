"""The roles: broker, worker, join, framework adapters and the built-in learners."""
