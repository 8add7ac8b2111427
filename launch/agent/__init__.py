"""What runs on each host for the launcher, and the messages between the two."""
