"""The official RWKV layers (https://github.com/BlinkDL/RWKV-LM), with the parameter names of its checkpoints."""
