"""GPU kernels for the ops on padded sequences that `mixers/base.py` and `mixers/padding.py` define."""
