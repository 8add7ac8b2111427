"""Seeded fuzzers for the message decoder, the broker core and the journal reader. See docs/testing.md."""
