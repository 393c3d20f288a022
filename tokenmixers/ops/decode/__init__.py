"""Float32 inference on a few tokens at a time on a CPU, as in generation.

A decoding step spends its time on reading the weights, which the libraries' matrix products do well below the memory
bandwidth, and on Python overhead between small ops. `linear.py` reduces the first cost. `tracing.py` records the ops
of one step as a `program.Program`, which reduces both.
"""
