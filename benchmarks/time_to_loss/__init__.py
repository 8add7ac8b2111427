"""The parts of speedup.py."""
