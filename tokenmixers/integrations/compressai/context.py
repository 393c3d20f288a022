"""Predicts each token of a window from those before it in raster order."""

import torch
import torch.nn.functional as F
from compressai.models.base import SCALES_MIN
from torch import Tensor, nn

from tokenmixers.integrations.coding import Gaussian
from tokenmixers.integrations.compressai.stack_config import StackConfig
from tokenmixers.mixers import Mixer
from tokenmixers.mixers.context import Grid, State
from tokenmixers.ops.linear import Linear
from tokenmixers.utils.modules import can_inline_call


class RasterContext(nn.Module):
    """A causal stack of mixers between an embedding and a head.

    A token's input is the previous token, the token above it, and its side information. A recurrent mixer could locate
    the row above only by counting tokens, which fails at any width other than the training width.
    """

    def __init__(self, channels: int, side_channels: int, dim: int, config: StackConfig) -> None:
        super().__init__()
        self.embed = Linear(4 * channels + side_channels, dim)
        self.stack = config.build_stack(dim, causal=True)
        self.head = nn.Sequential(Linear(dim + side_channels, 2 * dim), nn.GELU(), Linear(2 * dim, 2 * channels))
        self.streams = all(module.capabilities.streams for module in self.stack.modules() if isinstance(module, Mixer))

    def forward(self, symbols: Tensor, side: Tensor, grid: Grid) -> Gaussian:
        """symbols (N, T, C) and side (N, T, S) -> the distribution of every symbol, (N, T, C)."""
        previous, above = (F.pad(symbols, (0, 0, lag, 0))[:, :-lag] for lag in (1, grid[1]))
        return self._compute_distribution(self.stack(self._embed_inputs(previous, above, side), grid=grid), side)

    def predict_token(
        self, symbols: Tensor, side: Tensor, grid: Grid, index: int, state: State | None
    ) -> tuple[Gaussian, State]:
        """Token `index` of `forward`, (N, C), and the next state. Later tokens of `symbols` are ignored."""
        if not (self.streams and can_inline_call(self, RasterContext)):  # Hooks must run as they did in the encoder.
            return self(symbols, side, grid).map(lambda tensor: tensor[:, index]), None
        zeros, side = torch.zeros_like(symbols[:, :1]), side[:, index, None]
        previous, above = (symbols[:, index - lag, None] if index >= lag else zeros for lag in (1, grid[1]))
        mixed, state = self.stack.stream(self._embed_inputs(previous, above, side), state, grid=grid)
        return self._compute_distribution(mixed[:, 0], side[:, 0]), state

    def _embed_inputs(self, previous: Tensor, above: Tensor, side: Tensor) -> Tensor:
        neighbors = torch.cat([previous, above], dim=-1)
        # Scales follow magnitudes, which a linear layer cannot take from signed values.
        return self.embed(torch.cat([neighbors, neighbors.abs().log1p(), side], dim=-1))

    def _compute_distribution(self, mixed: Tensor, side: Tensor) -> Gaussian:
        features = self.head(torch.cat([mixed, side], dim=-1))
        mean, raw_scale = features.to(torch.promote_types(features.dtype, torch.float32)).chunk(2, dim=-1)
        # F.softplus jumps by 2e-9 at its threshold, and two machines may round to different sides of it.
        return Gaussian(mean, SCALES_MIN + torch.logaddexp(raw_scale, raw_scale.new_zeros(())))
