"""The recurrences, as functions on tensors. Each op has a directory, and `define.py` connects it to its back ends."""

from tokenmixers.ops.triton_support import FallbackWarning

# Each function shadows the subpackage of the same name, but `from tokenmixers.ops.wkv4 import cpu` still works.
from tokenmixers.ops.wkv4 import wkv4
from tokenmixers.ops.wkv6 import wkv6
from tokenmixers.ops.wkv7 import wkv7

__all__ = ["FallbackWarning", "wkv4", "wkv6", "wkv7"]
