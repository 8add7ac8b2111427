"""The parts of round.py and report.py."""
