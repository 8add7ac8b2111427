"""The hosts of a run: how they are listed, and how the launcher reaches an agent on each."""
