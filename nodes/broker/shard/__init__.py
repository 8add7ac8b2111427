"""Every shard's data: staging deltas, merging them as the log says, and serving patches."""
