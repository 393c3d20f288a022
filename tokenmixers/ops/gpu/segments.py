"""Splits a scan over time when its samples and channels alone are too few to fill the GPU.

A first launch summarizes each segment from a zero state. In the second, each program combines the summaries of the
earlier segments into its initial state, and then scans its own segment.
"""

import math

import torch

from tokenmixers.ops.gpu.launch import get_device_limits

MIN_SEGMENT_LENGTH = 64


def plan_segments(
    length: int, alignment: int, warps_per_segment: int, warps_per_multiprocessor: int, device: torch.device
) -> tuple[int, int]:
    """The segment count and the segment length, a multiple of `alignment`, that fill each multiprocessor once."""
    capacity = get_device_limits(device).multiprocessor_count * warps_per_multiprocessor // warps_per_segment
    # The square root keeps the cost of combining the summaries below a quarter of a segment's own.
    count = max(1, min(capacity, math.isqrt(length // 4), length // MIN_SEGMENT_LENGTH))
    segment_length = math.ceil(length / (count * alignment)) * alignment
    return math.ceil(length / segment_length), segment_length
