"""The entropy model: the distribution of a block's symbols, given up to two previous frames.

Shapes: B blocks, C latent channels, D model width, block size b and window size w in tokens.
Tokens are in raster order.
"""

from collections import UserDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.integrations.coding import Distribution
from tokenmixers.integrations.vct.config import VCTConfig
from tokenmixers.integrations.vct.embedding_and_heads import (
    ContextSymbols,
    GuidedEmbeddingAndHeads,
    PlainEmbeddingAndHeads,
    Prediction,
    SymbolSource,
)
from tokenmixers.integrations.vct.grouped_heads import GroupedEmbeddingAndHeads
from tokenmixers.mixers import MixerBlock, MixerStack, mixer_factory
from tokenmixers.mixers.base import Carry, Grid, State, StreamCall
from tokenmixers.mixers.layers.heads import count_heads
from tokenmixers.mixers.spec import parse_mixer_specs
from tokenmixers.ops.linear import Linear
from tokenmixers.utils.modules import InitializerMixin, can_inline_call, init_scaled_normal

_Ends = GroupedEmbeddingAndHeads | GuidedEmbeddingAndHeads | PlainEmbeddingAndHeads
_ENDS_CLASSES: dict[str, type[_Ends]] = {
    "grouped": GroupedEmbeddingAndHeads,
    "guided": GuidedEmbeddingAndHeads,
    "plain": PlainEmbeddingAndHeads,
}


class Window(NamedTuple):
    """The window around each block in one previous frame. It is reused for the next frame, so T_sep runs once."""

    symbols: Tensor  # (B, w * w, C), zero where masked
    mask: Tensor  # (B, w * w, 1), zero outside the frame and before the start of the clip
    features: Tensor  # (B, w * w, D), the output of T_sep


class TemporalContext(NamedTuple):
    """The inputs of T_cur that come from the previous frames."""

    log_step: Tensor  # (B, 1, 1)
    features: Tensor  # (B, b * b, D), added to the input of T_cur
    reference: Tensor  # (B, b * b, C), the co-located symbols of frame t - 1
    reference_delta: Tensor  # (B, b * b, C), frame t - 1 minus frame t - 2
    keys_and_values: tuple[Tensor, ...]  # one for each cross-attention block


class CrossAttentionBlock(nn.Module):
    """VCT's conditioning on T_joint: x + attention(norm(x), keys, values), then x + MLP(norm(x))."""

    def __init__(self, dim: int, heads: int | None, mlp_ratio: float, dropout: float) -> None:
        super().__init__()
        self.heads, hidden_dim = count_heads(dim, heads, None), max(1, round(mlp_ratio * dim))
        self.norm, self.memory_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.query, self.key_value, self.output = Linear(dim, dim), Linear(dim, 2 * dim), Linear(dim, dim)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), Linear(dim, hidden_dim), nn.GELU(), Linear(hidden_dim, dim))
        self.dropout = nn.Dropout(dropout)

    def project_memory(self, memory: Tensor) -> Tensor:
        """The output of T_joint (B, S, D) -> keys and values (B, 2, heads, S, D / heads), computed once per block."""
        return self.key_value(self.memory_norm(memory)).unflatten(2, (2, self.heads, -1)).permute(0, 2, 3, 1, 4)

    def forward(self, x: Tensor, keys_and_values: Tensor) -> Tensor:
        query = self.query(self.norm(x)).unflatten(2, (self.heads, -1)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(query, keys_and_values[:, 0], keys_and_values[:, 1])
        x = x + self.dropout(self.output(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class EntropyModel(InitializerMixin):
    """T_sep, T_joint and T_cur of VCT (Mentzer et al. 2022, arXiv 2206.07307).

    `magnitude` (C,) is the typical absolute value of each channel's symbols.
    """

    def __init__(self, config: VCTConfig, magnitude: Tensor) -> None:
        super().__init__()
        self.config = config
        dim, frame_count, window = config.dim, config.context_frames, config.window
        has_cross_attention = frame_count > 0 and config.conditioning == "cross-attention"

        # Created before the stacks, so that a seed gives them the same initial values with every mixer.
        self.ends: _Ends = _ENDS_CLASSES[config.ends](config, magnitude)
        self.cur_position = nn.Parameter(torch.empty(config.block**2, dim))
        self.rate_direction = nn.Parameter(torch.empty(dim))
        self.set_initializer("cur_position", partial(init_scaled_normal, std=0.1))
        self.set_initializer("rate_direction", partial(init_scaled_normal, std=0.3))
        create_cross_attention = partial(CrossAttentionBlock, dim, config.heads, config.mlp_ratio, config.dropout)
        self.cross = nn.ModuleList(create_cross_attention() for _ in config.cur if has_cross_attention)
        if frame_count:
            self.sep_position = nn.Parameter(torch.empty(window, window, dim))
            self.joint_position = nn.Parameter(torch.empty(window, window, frame_count, dim))
            for name in ("sep_position", "joint_position"):
                self.set_initializer(name, partial(init_scaled_normal, std=0.1))
            self.embed_context = None if has_cross_attention else Linear(frame_count * dim, dim)
            self.sep = self._create_stage(config.sep, window**2, causal=False)
            self.joint = self._create_stage(config.joint, frame_count * window**2, causal=False)
        self.cur = self._create_stage(config.cur, config.block**2, causal=True)
        self.channel_slices = self.ends.channel_slices
        """The channel groups of a token in coding order. Each is conditioned on the preceding ones."""
        self.can_stream = all(spec.mixer_class.capabilities.streams for spec in parse_mixer_specs(config.cur))

    def _create_stage(self, mixers: tuple[str, ...], length: int, causal: bool) -> MixerStack:
        config, factories = self.config, []
        for spec in parse_mixer_specs(mixers):
            uses_heads = config.heads and spec.options.keys().isdisjoint({"num_heads", "head_size"})
            defaults = spec.select_options({"num_heads": config.heads}) if uses_heads else {}
            factories.append(mixer_factory(spec.label, **defaults))
        return MixerStack(
            factories, config.dim, None, causal, length, mlp_ratio=config.mlp_ratio, dropout=config.dropout
        )

    def compute_log_step(self, step: Tensor) -> Tensor:
        """Quantizer steps (B,) -> log(step / central_step), (B, 1, 1), on which the model is conditioned."""
        return (step / self.config.central_step).log().view(-1, 1, 1)

    def forward(
        self, symbols: Tensor, mask: Tensor, step: Tensor, get_symbols: SymbolSource | None = None
    ) -> Prediction:
        """Predict the block in the last of three consecutive frames, without cached features, as in training.

        Args:
            symbols: (B, 3, w * w, C), the same window of each frame, quantized with `step` (B,).
            mask: (B, 2, w * w, 1), 1 where the two previous frames are visible and 0 elsewhere.
            get_symbols: As in `predict_block`.
        """
        log_step, frame_count, windows = self.compute_log_step(step), self.config.context_frames, []
        if frame_count:
            inputs = (part[:, 2 - frame_count : 2].transpose(0, 1).flatten(0, 1) for part in (symbols, mask))
            batched = self.encode_window(next(inputs), next(inputs), log_step.repeat(frame_count, 1, 1))
            windows = [Window(*parts) for parts in zip(*(part.chunk(frame_count) for part in batched), strict=True)]
        return self.predict_block(self.compute_context(windows, log_step), self.crop_block(symbols[:, 2]), get_symbols)

    def encode_window(self, symbols: Tensor, mask: Tensor, log_step: Tensor) -> Window:
        """Run T_sep on `symbols` (B, w * w, C), which are zeroed where `mask` (B, w * w, 1) is 0."""
        symbols = symbols * mask
        return Window(symbols, mask, self.run_sep(self.ends.embed_window_symbols(symbols, mask, log_step)))

    def run_sep(self, embedding: Tensor) -> Tensor:
        """The embedded symbols of a window -> the output of T_sep, both (B, w * w, D)."""
        return self.sep(embedding + self.sep_position.flatten(0, 1), grid=(self.config.window, self.config.window))

    def add_frame_delta(self, features: Tensor, symbols: Tensor, delta: Tensor, log_step: Tensor) -> Tensor:
        """Add to `features` (B, T, D) an embedding of each token's `symbols` and `delta`. It is pointwise."""
        return self.ends.add_frame_delta(features, symbols, delta, log_step)

    def compute_context(self, windows: Sequence[Window], log_step: Tensor) -> TemporalContext:
        """Run T_joint on `context_frames` windows, oldest first."""
        config, inputs = self.config, [window.features for window in windows]
        reference = reference_delta = log_step.new_zeros(len(log_step), config.block**2, config.latent_channels)
        if windows:
            reference = self.crop_block(windows[-1].symbols)
        if len(windows) == 2:
            delta = (windows[1].symbols - windows[0].symbols) * windows[0].mask
            inputs[1] = self.add_frame_delta(inputs[1], windows[1].symbols, delta, log_step)
            reference_delta = self.crop_block(delta)
        return self.join_frames(inputs, reference, reference_delta, log_step)

    def join_frames(
        self, inputs: Sequence[Tensor], reference: Tensor, reference_delta: Tensor, log_step: Tensor
    ) -> TemporalContext:
        """Run T_joint on each frame's features (B, w * w, D), as one grid whose columns alternate between frames.

        If the frames were concatenated, a local mixer would mix them only at their common boundary.
        """
        config = self.config
        features = (log_step * self.rate_direction).expand(-1, config.block**2, -1)
        if not inputs:
            return TemporalContext(log_step, features, reference, reference_delta, ())
        x = (torch.stack(list(inputs), dim=2) + self.joint_position.flatten(0, 1)).flatten(1, 2)
        grid = (config.window, len(inputs) * config.window)
        if self.embed_context is None:
            x = self.joint(x, grid=grid)
            keys_and_values = tuple(cast(CrossAttentionBlock, block).project_memory(x) for block in self.cross)
            return TemporalContext(log_step, features, reference, reference_delta, keys_and_values)
        features = features + self.embed_context(self._run_joint(x, grid))
        return TemporalContext(log_step, features, reference, reference_delta, ())

    def _run_joint(self, x: Tensor, grid: Grid) -> Tensor:
        """T_joint on x (B, w * w * frames, D) -> its output without the margin, (B, b * b, frames * D)."""
        window_shape = (len(x), self.config.window**2, -1)
        *blocks, last = cast(Sequence[MixerBlock], self.joint.blocks)
        if not (can_inline_call(self.joint, MixerStack) and can_inline_call(last, MixerBlock)):
            return self.crop_block(self.joint(x, grid=grid).reshape(window_shape))
        carry: Carry = UserDict()  # FSDP would give each block a copy of a dict.
        for block in blocks:
            x = block(x, grid=grid, carry=carry)
        # Cropping first saves the last MLP's work on the margin.
        x = self.crop_block(last.mix_tokens(x, carry, grid=grid).reshape(window_shape))
        return last.mix_channels(x.reshape(len(x), -1, self.config.dim)).reshape(x.shape)

    def predict_block(
        self, context: TemporalContext, block: Tensor, get_symbols: SymbolSource | None = None
    ) -> Prediction:
        """Run T_cur in one pass: the distribution of each symbol of `block` (B, b * b, C), given the preceding ones.

        If given, `get_symbols` replaces `block` as the source of each token's own preceding channel groups.
        """
        x, symbols, _ = self._run_cur(context, block, slice(None), None)
        return self.ends.predict_symbols(x, symbols, get_symbols or (lambda channels, _: block[..., channels]))

    def decode_token(
        self,
        context: TemporalContext,
        block: Tensor,
        index: int,
        state: State,
        read: Callable[[Distribution], Tensor],
        recompute: bool = False,
    ) -> tuple[Tensor, State]:
        """Decode token `index` = 0, 1, ... into `block` (B, b * b, C). Returns its refined symbols and the state.

        `state` is the previous call's, or None for index 0. `read` is called for each of `channel_slices`, and returns
        the symbols that have the given distribution. With `recompute`, T_cur runs on the whole block and has no state.
        """
        token = slice(index, index + 1)
        if self.can_stream and not recompute:
            x, symbols, state = self._run_cur(context, block, token, state or [None] * len(self.cur.blocks))
        else:
            x, symbols, _ = self._run_cur(context, block, slice(None), None)
            x, symbols = (
                x[:, token],
                ContextSymbols._make([*(part[:, token] for part in symbols[:4]), symbols.log_step]),
            )
        prediction = self.ends.predict_symbols(x, symbols, lambda _, distribution: read(distribution).to(block))
        block[:, token] = prediction.symbols
        return self.refine_symbols(prediction, prediction.symbols), state

    def refine_symbols(self, prediction: Prediction, symbols: Tensor) -> Tensor:
        """Add the predicted quantization residual to `symbols`. Only the synthesis transform uses the result."""
        return symbols + self.ends.predict_residual(prediction, symbols) if self.config.residual_prediction else symbols

    def crop_block(self, window: Tensor) -> Tensor:
        """(B, w * w, channels) -> (B, b * b, channels)."""
        inner = slice(self.config.margin, self.config.margin + self.config.block)
        return window.unflatten(1, (self.config.window, -1))[:, inner, inner].flatten(1, 2)

    def _run_cur(
        self, context: TemporalContext, block: Tensor, tokens: slice, state: State
    ) -> tuple[Tensor, ContextSymbols, State]:
        """Run T_cur on a slice of the block, in streaming mode unless `state` is None."""
        start, stop, _ = tokens.indices(block.shape[1])
        preceding = slice(max(start - 1, 0), stop - 1)
        previous, previous_delta = block[:, preceding], block[:, preceding] - context.reference[:, preceding]
        if start == 0:
            previous, previous_delta = (F.pad(part, (0, 0, 1, 0)) for part in (previous, previous_delta))
        references = context.reference[:, tokens], context.reference_delta[:, tokens]
        symbols = ContextSymbols(*references, previous, previous_delta, context.log_step)
        x = self.ends.embed_context_symbols(symbols) + context.features[:, tokens] + self.cur_position[tokens]

        def apply_cross_attention(block_count: int, hidden: Tensor) -> Tensor:
            if not (block_count and context.keys_and_values):
                return hidden
            return self.cross[block_count - 1](hidden, context.keys_and_values[block_count - 1])

        options = {"grid": (self.config.block, self.config.block), "map_hidden": apply_cross_attention}
        x, state = (self.cur(x, **options), None) if state is None else StreamCall(state).run(self.cur, x, **options)
        return x, symbols, state
