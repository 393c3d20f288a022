"""The entropy model's input embeddings and output heads, which `VCTConfig.ends` selects.

These layers use no other token of the block than the preceding one, so all other token mixing is done by the mixers.
Shapes: B blocks, T tokens, C latent channels, D model width.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.integrations.coding import Distribution, Gaussian, Laplace
from tokenmixers.integrations.vct.config import VCTConfig
from tokenmixers.ops.linear import Linear
from tokenmixers.utils.modules import InitializerMixin, fill_parameter

MIN_LAPLACE_SCALE, MAX_LOG_SCALE = 0.03, 8.0
GATE_GAIN = 0.3  # Gates multiply large symbols, so their noise in training must be small.
_INITIAL_LOG_SCALE = -1.5

SymbolSource = Callable[[slice, Distribution], Tensor]
"""Returns the symbols of a channel group, given its slice and distribution, by indexing, decoding or quantizing."""


class ContextSymbols(NamedTuple):
    """The decoded symbols, all (B, T, C), that are direct inputs to the prediction of each token of frame t."""

    reference: Tensor  # the co-located token of frame t - 1
    reference_delta: Tensor  # `reference` minus the co-located token of frame t - 2
    previous: Tensor  # the preceding token in the block's raster order
    previous_delta: Tensor  # `previous` minus its own reference
    log_step: Tensor  # (B, 1, 1), log(quant_step / central_step)


class Prediction(NamedTuple):
    distribution: Distribution  # (B, T, C)
    symbols: Tensor  # (B, T, C), from the `SymbolSource`
    features: Tensor  # with `context`, the input of the residual prediction
    context: ContextSymbols


class PlainEmbeddingAndHeads(nn.Module):
    """As in VCT: a scaled linear embedding with LayerNorm, and two three-layer heads for a Gaussian."""

    SYMBOL_SCALE, MIN_SCALE = 35.0, 0.1
    channel_slices: tuple[slice, ...] = (slice(None),)

    def __init__(self, config: VCTConfig, magnitude: Tensor) -> None:
        super().__init__()
        dim, channels = config.dim, len(magnitude)

        def create_head() -> nn.Module:
            return nn.Sequential(Linear(dim, dim), nn.GELU(), Linear(dim, dim), nn.GELU(), Linear(dim, channels))

        self.embed_previous = nn.Sequential(Linear(channels, dim), nn.LayerNorm(dim))
        self.norm, self.mean, self.log_scale = nn.LayerNorm(dim), create_head(), create_head()
        if config.residual_prediction:
            self.correct = create_zero_linear(dim, channels)
        if config.context_frames:
            self.embed_window = nn.Sequential(Linear(channels + 1, dim), nn.LayerNorm(dim))

    def embed_window_symbols(self, symbols: Tensor, mask: Tensor, log_step: Tensor) -> Tensor:
        """A previous frame's `symbols` (B, T, C) and `mask` (B, T, 1) -> the input of T_sep, (B, T, D)."""
        return self.embed_window(torch.cat([symbols / self.SYMBOL_SCALE, mask], dim=-1))

    def add_frame_delta(self, features: Tensor, symbols: Tensor, delta: Tensor, log_step: Tensor) -> Tensor:
        """Condition the `features` (B, T, D) of frame t - 1 on its difference from frame t - 2. VCT does not."""
        return features

    def embed_context_symbols(self, symbols: ContextSymbols) -> Tensor:
        """The input of T_cur, (B, T, D). `previous` is zero for the first token, so the bias is a start token."""
        return self.embed_previous(symbols.previous / self.SYMBOL_SCALE)

    def predict_symbols(self, x: Tensor, context: ContextSymbols, get_symbols: SymbolSource) -> Prediction:
        """Predict from the output of T_cur (B, T, D), and call `get_symbols` for each of `channel_slices` in order."""
        x = self.norm(x)
        mean, log_scale = (head(x).to(context.previous.dtype) for head in (self.mean, self.log_scale))
        distribution = Gaussian(self.SYMBOL_SCALE * mean, self.MIN_SCALE + log_scale.clamp(max=MAX_LOG_SCALE).exp())
        return Prediction(distribution, get_symbols(slice(None), distribution), x, context)

    def predict_residual(self, prediction: Prediction, symbols: Tensor) -> Tensor:
        """An estimate of each symbol's quantization error, (B, T, C), from -0.5 to 0.5."""
        return 0.5 * self.correct(prediction.features).tanh()


class GuidedEmbeddingAndHeads(InitializerMixin):
    """Predicts a Laplace distribution whose mean is `reference` plus a gated sum of the context symbols.

    A narrow model cannot preserve exact symbol values, so these bypass it. See `PlainEmbeddingAndHeads` for shapes.
    """

    GATE_COUNT = 5
    channel_slices: tuple[slice, ...] = (slice(None),)
    magnitude: Tensor

    def __init__(self, config: VCTConfig, magnitude: Tensor) -> None:
        super().__init__()
        dim, channels = config.dim, len(magnitude)
        self.register_buffer("magnitude", torch.empty(channels, dtype=magnitude.dtype))
        self.set_initializer("magnitude", partial(fill_parameter, values=magnitude))
        self.embed_previous = Linear(4 * channels, dim)
        self.norm = nn.LayerNorm(dim)
        self.hidden = Linear(dim, 2 * dim)
        self.head = initialize_head(Linear(2 * dim, (1 + self.GATE_COUNT) * channels), channels)
        self.direct = create_zero_linear(dim, channels)
        self.scale_gains = nn.Parameter(torch.empty(4, channels))
        self.set_initializer("scale_gains", partial(nn.init.constant_, val=0.3))
        if config.residual_prediction:
            self.correct = create_zero_linear(2 * dim, 2 * channels)
        if config.context_frames:
            self.embed_window = Linear(2 * channels + 1, dim)
        if config.context_frames == 2:
            self.embed_trend = Linear(2 * channels, dim)

    def embed_window_symbols(self, symbols: Tensor, mask: Tensor, log_step: Tensor) -> Tensor:
        return self.embed_window(torch.cat([*self._compute_features(symbols, log_step), mask], dim=-1))

    def add_frame_delta(self, features: Tensor, symbols: Tensor, delta: Tensor, log_step: Tensor) -> Tensor:
        return features + self.embed_trend(torch.cat(self._compute_features(delta, log_step), dim=-1))

    def embed_context_symbols(self, symbols: ContextSymbols) -> Tensor:
        features = self._compute_features(symbols.previous, symbols.log_step)
        features += self._compute_features(symbols.previous_delta, symbols.log_step)
        return self.embed_previous(torch.cat(features, dim=-1))

    def predict_symbols(self, x: Tensor, context: ContextSymbols, get_symbols: SymbolSource) -> Prediction:
        reference, reference_delta, previous, previous_delta, log_step = context
        magnitude, features = scale_magnitude(self.magnitude, log_step), F.gelu(self.hidden(self.norm(x)))
        log_scale, *gates = self.head(features).to(reference.dtype).chunk(1 + self.GATE_COUNT, dim=-1)
        gates[0] = gates[0] + self.direct(x)
        terms = (magnitude, reference / magnitude, reference_delta, previous - reference, previous_delta)
        mean = reference
        for gate, term in zip(gates, terms, strict=True):
            mean = torch.addcmul(mean, gate, term, value=GATE_GAIN)
        for gain, values in zip(self.scale_gains, context[:4], strict=True):
            log_scale = torch.addcmul(log_scale, gain, compute_log_magnitude(values))
        distribution = Laplace(mean, MIN_LAPLACE_SCALE + log_scale.clamp(max=MAX_LOG_SCALE).exp())
        return Prediction(distribution, get_symbols(slice(None), distribution), features, context)

    def predict_residual(self, prediction: Prediction, symbols: Tensor) -> Tensor:
        offset, gain = self.correct(prediction.features).chunk(2, dim=-1)
        return 0.5 * (0.3 * offset + gain * (prediction.distribution.mean - symbols).tanh()).tanh()

    def _compute_features(self, symbols: Tensor, log_step: Tensor) -> list[Tensor]:
        """Normalized signed values, for predicting means, and log magnitudes, for predicting scales."""
        return [symbols / scale_magnitude(self.magnitude, log_step), compute_log_magnitude(symbols)]


def scale_magnitude(magnitude: Tensor, log_step: Tensor) -> Tensor:
    """The typical magnitude (C,) at the central step -> that at each block's step, (B, 1, C)."""
    return (magnitude * (-log_step).exp()).clamp(min=1)


def compute_log_magnitude(symbols: Tensor) -> Tensor:
    return (symbols.abs() + 1).log()


def initialize_head(head: Linear, channels: int) -> Linear:
    """Give `head`, whose first `channels` outputs are log scales and whose others are gates, small initial outputs."""
    head.set_initializer("weight", _scale_head_weight)
    head.set_initializer("bias", partial(_init_head_bias, channels=channels))
    return head


@torch.no_grad()
def _scale_head_weight(weight: Tensor) -> None:
    """Runs after the default initialization of `nn.Linear`."""
    weight.mul_(0.1)


def _init_head_bias(bias: Tensor, channels: int) -> None:
    values = torch.zeros(bias.shape, device=bias.device)
    values[:channels] = _INITIAL_LOG_SCALE
    fill_parameter(bias, values)


def create_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    linear = Linear(in_features, out_features)
    linear.set_initializer("weight", nn.init.zeros_)
    linear.set_initializer("bias", nn.init.zeros_)
    return linear
