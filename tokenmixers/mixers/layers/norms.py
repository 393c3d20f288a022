"""Normalisation layers."""

from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` with the eps of Llama and Qwen3. The output has the input's dtype, also under autocast."""

    def __init__(self, dim: int, eps: float = 1e-6) -> None:
        super().__init__(dim, eps)

    def forward(self, x: Tensor) -> Tensor:
        # PyTorch's fused kernel needs the input and the weight in one dtype, and warns otherwise.
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)
