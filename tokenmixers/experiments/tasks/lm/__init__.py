"""Byte-level language modeling on the user's text files (docs/lm.md)."""
