"""A complete third-party mixer."""

import torch
from torch import Tensor, nn

from tokenmixers import Capabilities, Context, Mixer


class RunningMean(Mixer):
    """Each token receives the mean of the tokens so far, or of all tokens if not causal."""

    capabilities = Capabilities(streams=True)

    def __init__(self, dim: int = 512, causal: bool = True) -> None:
        super().__init__(dim, causal)
        self.output = nn.Linear(dim, dim)

    def mix(self, x: Tensor, context: Context, state: Tensor | None) -> tuple[Tensor, Tensor]:
        # x is already 0 on padding. An additional channel counts the valid tokens.
        is_valid = torch.ones_like(x[..., 0]) if context.mask is None else context.mask.to(x.dtype)
        values = torch.cat([x, is_valid[..., None]], dim=2).to(torch.promote_types(x.dtype, torch.float32))
        sums = values.cumsum(1) if self.causal else values.sum(1, keepdim=True).expand_as(values)
        sums = sums if state is None else sums + state
        mean = sums[..., :-1] / sums[..., -1:].clamp(min=1)
        return self.output(mean.to(x.dtype)), sums[:, -1:]
