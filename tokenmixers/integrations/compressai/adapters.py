"""Stacks of mixers with the interfaces of CompressAI's attention block and checkerboard context model."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor, nn

from tokenmixers.integrations.compressai.stack_config import RecordedModule, StackConfig
from tokenmixers.integrations.compressai.windows import Windows
from tokenmixers.mixers import Mixer
from tokenmixers.ops.linear import Linear, pin_matrix_products
from tokenmixers.utils.modules import InitializerMixin, init_scaled_normal


class MixerAttention(RecordedModule):
    """Replaces `AttentionBlock`: (B, C, H, W) -> the same, with its own residual."""

    def __init__(self, channels: int, config: StackConfig) -> None:
        super().__init__()
        self.channels, self.window, self.record = channels, config.window, {"recipe": asdict(config)}
        self.stack = config.build_stack(channels, causal=False)

    def forward(self, x: Tensor) -> Tensor:
        windows = Windows(x.shape[2], x.shape[3], self.window)
        with _pin_coding_products(self):
            return windows.to_feature_map(self.stack(windows.to_tokens(x), grid=windows.grid))


class MixerCheckerboard(InitializerMixin, RecordedModule):
    """Replaces `CheckerboardMaskedConv2d`: (B, in_channels, H, W) -> (B, out_channels, H, W).

    It reads only the anchors. The learned token `unknown` replaces every other position.
    """

    def __init__(self, in_channels: int, out_channels: int, anchor_parity: str, dim: int, config: StackConfig) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.window = in_channels, out_channels, config.window
        self.anchor_remainder = {"even": 0, "odd": 1}[anchor_parity]
        self.record = {"recipe": asdict(config), "dim": dim, "anchor_parity": anchor_parity}
        self.embed = Linear(in_channels, dim)
        self.unknown = nn.Parameter(torch.empty(dim))
        self.set_initializer("unknown", partial(init_scaled_normal, std=0.02))
        self.stack = config.build_stack(dim, causal=False)
        self.project = Linear(dim, out_channels)

    def forward(self, y_hat: Tensor) -> Tensor:
        rows, columns = (torch.arange(size, device=y_hat.device) for size in y_hat.shape[2:])
        is_anchor = ((rows[:, None] + columns) % 2 == self.anchor_remainder).expand_as(y_hat[:, :1])
        windows = Windows(len(rows), len(columns), self.window)
        with _pin_coding_products(self):
            tokens = torch.where(windows.to_tokens(is_anchor), self.embed(windows.to_tokens(y_hat)), self.unknown)
            return windows.to_feature_map(self.project(self.stack(tokens, grid=windows.grid)))


def _pin_coding_products(adapter: nn.Module) -> AbstractContextManager[None]:
    """Outside training, select the matrix products whose rounding stored strings depend on."""
    if torch.compiler.is_compiling() or (adapter.training and torch.is_grad_enabled()):
        return nullcontext()
    parents = (module for module in adapter.modules() if not (isinstance(module, Mixer) and module.keeps_fast_linear))
    return pin_matrix_products({layer for parent in parents for layer in parent.children()})
