"""The timing harness (`timing`, `rows`, `report`), and `tokenmixers bench`, which times ops and mixers with it."""
