"""`run.sampler`: which indices a worker trains on, and which of them its deltas hold."""
