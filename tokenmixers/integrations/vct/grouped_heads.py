"""The embedding and heads of `ends="grouped"`, which code the channels of a token in consecutive groups.

Like the other `ends`, they use only the preceding token and the co-located tokens of the previous frames.
Shapes: B blocks, T tokens, C latent channels, D model width.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.integrations.coding import Laplace
from tokenmixers.integrations.dry_run import create_on_cpu
from tokenmixers.integrations.vct.config import DCT, VCTConfig
from tokenmixers.integrations.vct.embedding_and_heads import (
    GATE_GAIN,
    MAX_LOG_SCALE,
    MIN_LAPLACE_SCALE,
    ContextSymbols,
    Prediction,
    SymbolSource,
    compute_log_magnitude,
    create_zero_linear,
    initialize_head,
    scale_magnitude,
)
from tokenmixers.integrations.vct.transform import create_dct
from tokenmixers.ops.linear import Linear, linear
from tokenmixers.utils.modules import InitializerMixin, fill_parameter

# The group boundaries, as fractions of C. The DCT's channels are sorted by amplitude, so the first groups are small.
_GROUP_BOUNDARIES = (0, 1 / 32, 3 / 32, 3 / 16, 3 / 8, 1)
# The fractions of C whose signed values and whose individual magnitudes are embedded. Later symbols are mostly zero.
_SIGNED_FRACTION, _MAGNITUDE_FRACTION = 3 / 16, 3 / 8
_MEAN_TERM_COUNT, _SCALE_TERM_COUNT, _RESIDUAL_TERM_COUNT, _MOTION_FEATURE_COUNT = 8, 6, 4, 4
_INITIAL_SCALE_GAIN = 0.2
_MAX_COEFFICIENT = 3.0  # of a least-squares fit


class GroupedEmbeddingAndHeads(InitializerMixin):
    """Predicts a Laplace distribution for each channel group, given the token's preceding groups.

    The mean is `reference` plus a gated sum of mean terms, and the log scale is a gated sum of log magnitudes. Two of
    the mean terms are the spatial gradients of `reference`, so their gates act as a motion vector of about a pixel.
    After each group, its symbols and the least-squares fit of each mean term to them update the hidden state.
    """

    magnitude: Tensor  # (C,)
    gradient_operator: Tensor  # (2, C, C), zero unless the transform is the DCT
    smoothing_operator: Tensor  # (C, C)

    def __init__(self, config: VCTConfig, magnitude: Tensor) -> None:
        super().__init__()
        dim, channels, hidden_dim = config.dim, len(magnitude), 3 * config.dim // 2
        boundaries = sorted({math.ceil(fraction * channels) for fraction in _GROUP_BOUNDARIES})
        self.channel_slices = tuple(slice(start, stop) for start, stop in pairwise(boundaries))
        self.group_sizes = [stop - start for start, stop in pairwise(boundaries)]
        self.signed_count = math.ceil(_SIGNED_FRACTION * channels)
        self.magnitude_count = math.ceil(_MAGNITUDE_FRACTION * channels)
        constants = {
            "magnitude": magnitude,
            "gradient_operator": create_on_cpu(lambda: _create_gradient_operator(config)),
            "smoothing_operator": create_on_cpu(lambda: _create_smoothing_operator(channels)),
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.empty(values.shape))
            self.set_initializer(name, partial(fill_parameter, values=values))

        feature_count = self.signed_count + self.magnitude_count + 1
        self.embed_previous = Linear(2 * feature_count + _MOTION_FEATURE_COUNT, dim)
        self.norm, self.hidden = nn.LayerNorm(dim), Linear(dim, hidden_dim)
        self.direct = create_zero_linear(dim, channels)
        gate_count = 2 * _MEAN_TERM_COUNT + _SCALE_TERM_COUNT
        self.heads = nn.ModuleList(
            initialize_head(Linear(hidden_dim, 2 * size + gate_count), size) for size in self.group_sizes
        )
        self.embed_groups = nn.ModuleList(
            Linear(3 * size + _MEAN_TERM_COUNT, hidden_dim) for size in self.group_sizes[:-1]
        )
        if config.residual_prediction:
            self.correct = create_zero_linear(hidden_dim, channels + _RESIDUAL_TERM_COUNT)
        if config.context_frames:
            self.embed_window = Linear(feature_count + 1, dim)
        if config.context_frames == 2:
            self.embed_trend = Linear(feature_count + _MOTION_FEATURE_COUNT, dim)

    def embed_window_symbols(self, symbols: Tensor, mask: Tensor, log_step: Tensor) -> Tensor:
        return self.embed_window(torch.cat([*self._compute_features(symbols, log_step), mask], dim=-1))

    def add_frame_delta(self, features: Tensor, symbols: Tensor, delta: Tensor, log_step: Tensor) -> Tensor:
        inputs = self._compute_features(delta, log_step) + self._estimate_motion(symbols, delta)
        return features + self.embed_trend(torch.cat(inputs, dim=-1))

    def embed_context_symbols(self, symbols: ContextSymbols) -> Tensor:
        inputs = self._compute_features(symbols.previous, symbols.log_step)
        inputs += self._compute_features(symbols.previous_delta, symbols.log_step)
        inputs += self._estimate_motion(symbols.previous, symbols.previous_delta)
        return self.embed_previous(torch.cat(inputs, dim=-1))

    def predict_symbols(self, x: Tensor, context: ContextSymbols, get_symbols: SymbolSource) -> Prediction:
        magnitude, dtype = scale_magnitude(self.magnitude, context.log_step), context.reference.dtype
        inputs = (context.reference, magnitude, self.direct(x), *self._compute_terms(context, magnitude))
        groups = zip(*(values.split(self.group_sizes, dim=-1) for values in inputs), strict=True)
        hidden, means, scales, symbols = self.hidden(self.norm(x)), [], [], []
        correlation = energy = fit = context.reference.new_zeros(())
        for index, (reference, magnitude, direct, *terms) in enumerate(groups):
            mean_terms, scale_terms = terms[:_MEAN_TERM_COUNT], terms[_MEAN_TERM_COUNT:]
            sizes = [self.group_sizes[index]] * 2 + [_MEAN_TERM_COUNT] * 2 + [_SCALE_TERM_COUNT]
            outputs = self.heads[index](F.gelu(hidden)).to(dtype)
            log_scale, offset, gates, fit_gates, scale_gates = outputs.split(sizes, dim=-1)
            correction = _add_gated_terms((offset + direct) * magnitude, gates.addcmul(fit_gates, fit), mean_terms)
            log_scale = _add_gated_terms(log_scale, GATE_GAIN * scale_gates + _INITIAL_SCALE_GAIN, scale_terms)
            means.append(reference.add(correction, alpha=GATE_GAIN))
            scales.append(MIN_LAPLACE_SCALE + log_scale.clamp(max=MAX_LOG_SCALE).exp())
            symbols.append(get_symbols(self.channel_slices[index], Laplace(means[-1], scales[-1])))
            if index < len(self.embed_groups):
                change, regressors = symbols[-1] - reference, torch.stack(mean_terms, dim=-2)
                correlation = correlation + (regressors * change.unsqueeze(-2)).sum(-1)
                energy = energy + regressors.square().sum(-1)
                fit, log_change = _solve_least_squares(correlation, energy), compute_log_magnitude(change)
                features = [compute_log_magnitude(symbols[-1]), log_change, log_change * change.sign(), fit]
                hidden = hidden + self.embed_groups[index](torch.cat(features, dim=-1))
        distribution = Laplace(torch.cat(means, dim=-1), torch.cat(scales, dim=-1))
        return Prediction(distribution, torch.cat(symbols, dim=-1), hidden, context)

    def predict_residual(self, prediction: Prediction, symbols: Tensor) -> Tensor:
        outputs = self.correct(F.gelu(prediction.features)).to(symbols.dtype)
        offset, gates = outputs.split([symbols.shape[-1], _RESIDUAL_TERM_COUNT], dim=-1)
        change = prediction.context.reference - symbols
        terms = (symbols, prediction.distribution.mean - symbols, change, change - prediction.context.reference_delta)
        return 0.5 * _add_gated_terms(GATE_GAIN * offset, gates, [term.clamp(-1, 1) for term in terms]).tanh()

    def _compute_terms(self, context: ContextSymbols, magnitude: Tensor) -> list[Tensor]:
        """The mean terms and then the scale terms, each (B, T, C)."""
        reference, reference_delta, previous, previous_delta, _ = context
        gradients = self._compute_gradients(reference).unbind(-2)
        mean_terms = [reference_delta, previous - reference, previous_delta, *gradients, reference / magnitude]
        mean_terms += [reference.clamp(-1, 1), reference_delta.clamp(-1, 1)]
        scale_terms = [values.abs() for values in context[:4]] + [gradients[0].abs() + gradients[1].abs()]
        scale_terms.append(linear(scale_terms[1], self.smoothing_operator).to(reference.dtype))
        return mean_terms + [(term + 1).log_() for term in scale_terms]

    def _compute_gradients(self, symbols: Tensor) -> Tensor:
        """The first K channels of tokens (B, T, K) -> those of their vertical and horizontal gradient, (B, T, 2, K)."""
        count = symbols.shape[-1]
        operator = self.gradient_operator[:, :count, :count].flatten(0, 1)
        return linear(symbols, operator).to(symbols.dtype).unflatten(-1, (2, count))

    def _estimate_motion(self, symbols: Tensor, delta: Tensor) -> list[Tensor]:
        """The shift along each axis that best explains `delta`, and its confidence. Mixers can aggregate both."""
        delta = delta[..., : self.signed_count]
        gradients = self._compute_gradients(symbols[..., : self.signed_count] - delta / 2)
        energy = gradients.square().sum(-1)
        return [2 * _solve_least_squares((gradients * delta.unsqueeze(-2)).sum(-1), energy), energy.log1p() / 2]

    def _compute_features(self, symbols: Tensor, log_step: Tensor) -> list[Tensor]:
        """Normalized signed values, log magnitudes, and the log of the summed magnitude of all later channels."""
        signed = symbols[..., : self.signed_count] / scale_magnitude(self.magnitude[: self.signed_count], log_step)
        leading, trailing = symbols.tensor_split([self.magnitude_count], dim=-1)
        return [signed, compute_log_magnitude(leading), compute_log_magnitude(trailing.abs().sum(-1, keepdim=True))]


def _add_gated_terms(initial: Tensor, gates: Tensor, terms: Sequence[Tensor]) -> Tensor:
    """`initial` (B, T, C) plus K `terms` (B, T, C), weighted by `gates` (B, T, K). Stacking the terms is slower."""
    first_gate, *other_gates = gates.split(1, dim=-1)
    total = initial.addcmul(first_gate, terms[0])
    for gate, term in zip(other_gates, terms[1:], strict=True):
        total.addcmul_(gate, term)
    return total


def _solve_least_squares(correlation: Tensor, energy: Tensor) -> Tensor:
    """The ridge regression coefficient of one regressor."""
    return (correlation / (energy + 2)).clamp(-_MAX_COEFFICIENT, _MAX_COEFFICIENT)


def _create_gradient_operator(config: VCTConfig) -> Tensor:
    if config.transform != DCT or config.patch == 1:
        return torch.zeros(2, config.latent_channels, config.latent_channels)
    analysis, synthesis = create_dct(config).basis
    gradients = torch.gradient(synthesis.unflatten(1, (3, config.patch, config.patch)), dim=(2, 3))
    return torch.stack([analysis @ gradient.flatten(1).T for gradient in gradients]).float()


def _create_smoothing_operator(channels: int) -> Tensor:
    """A weighted sum over channels of similar frequency, which grows as the square root of the channel's index."""
    frequency = (torch.arange(channels) + 4.0).sqrt()
    return 4 * (-1.25 * (frequency[:, None] - frequency).abs()).softmax(dim=1)
