"""What a worker keeps of its own on its disk: optimizers, `keep=` and random generators."""
