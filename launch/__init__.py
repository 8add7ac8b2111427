"""The command line, and starting and supervising processes."""
