"""The building blocks of the built-in mixers. Plugins may use everything that is exported here."""

from tokenmixers.mixers.layers.cache import append_to_cache
from tokenmixers.mixers.layers.heads import GatedNorm, count_heads
from tokenmixers.mixers.layers.padding import Packing, add_mean_to_prefix, compute_masked_mean, extend_mask, zero_masked
from tokenmixers.mixers.layers.scans import DirectionalScans, Scan, ShortConvolution
from tokenmixers.mixers.layers.window import count_taps, sum_windows

__all__ = [
    "DirectionalScans",
    "GatedNorm",
    "Packing",
    "Scan",
    "ShortConvolution",
    "add_mean_to_prefix",
    "append_to_cache",
    "compute_masked_mean",
    "count_heads",
    "count_taps",
    "extend_mask",
    "sum_windows",
    "zero_masked",
]
