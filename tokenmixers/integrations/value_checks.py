"""When the host may read a tensor's values, and how to validate them when it may not."""

from torch import Tensor

from tokenmixers.ops.backends import is_eager
from tokenmixers.ops.verification import is_capturing
from tokenmixers.utils.torch_private import assert_async


def can_read_values(x: Tensor) -> bool:
    """Whether Python may branch on the values of x. On CUDA that would synchronise the host and break graph capture."""
    return is_eager(x) and not x.is_cuda


def needs_static_shapes(x: Tensor) -> bool:
    """Whether x has no values to read even with a synchronisation: on the meta device, or in CUDA graph capture."""
    return x.is_meta or is_capturing(x)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail with `message` unless all of the bool tensor `condition` is True.

    On CUDA this is a device-side assertion: a later CUDA call raises, and no result can be read after it.
    """
    assert_async(condition.all(), message)
