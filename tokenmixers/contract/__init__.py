"""The contract that every mixer satisfies, and its conformance check."""
