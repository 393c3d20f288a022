"""Reads and writes RWKV checkpoints as dicts of tensors. Nothing here imports the model."""
