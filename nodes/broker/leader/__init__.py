"""The first shard's decisions: who the workers are, and which deltas make each version."""
