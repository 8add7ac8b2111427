"""The real broker and worker cores in a simulated world. See docs/testing.md."""
