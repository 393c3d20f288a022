"""Functions whose standard translation to ONNX loses most digits. Outside an export they are PyTorch's own."""

import torch.nn.functional as F
from torch import Tensor

from tokenmixers.ops.backends import is_exporting_onnx


def compute_log_sigmoid(x: Tensor) -> Tensor:
    """The exporter writes log(sigmoid(x)), and onnxruntime's sigmoid is 0 below about -18."""
    return -F.softplus(-x) if is_exporting_onnx() else F.logsigmoid(x)


def compute_expm1(x: Tensor) -> Tensor:
    """The exporter writes exp(x) - 1, which cancels near 0."""
    return (x / 2).tanh() * (x.exp() + 1) if is_exporting_onnx() else x.expm1()
