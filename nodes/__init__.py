"""The roles: broker, worker, training loop, framework adapters and the built-in learners."""
