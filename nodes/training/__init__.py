"""What a training loop sees: `join`, its run, and when it syncs."""
