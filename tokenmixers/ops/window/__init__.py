"""Kernels for the window ops that `cnn.py`, `pooling.py` and `layers/window.py` in `mixers/` define."""

MAX_TAP_COUNT = 27
"""A GPU kernel keeps every tap and its gradient in registers."""
