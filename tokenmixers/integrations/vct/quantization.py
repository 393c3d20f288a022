"""The encoder's choice of symbols: plain rounding, or rate-distortion optimized quantization (RDOQ).

The decoder does not depend on this choice. Shapes: B blocks, T tokens, C latent channels.
"""

from functools import partial

import torch
from torch import Tensor

from tokenmixers.integrations.coding import Distribution
from tokenmixers.integrations.vct.model import EntropyModel, TemporalContext
from tokenmixers.integrations.vct.transform import Transform

# In bits per squared step. It exceeds the training loss's weight, since later frames inherit a symbol's error.
DISTORTION_WEIGHT = 12.0
# A symbol is at most 0.5 + MAX_THRESHOLD_SHIFT steps from its coefficient, however confident the model is.
MAX_THRESHOLD_SHIFT = 0.4


def quantize_blocks(entropy: EntropyModel, transform: Transform, context: TemporalContext, latent: Tensor) -> Tensor:
    """The symbols for `latent` (B, b * b, C), which is divided by the step, in the dtype and device of `context`.

    RDOQ takes one parallel pass of T_cur, whose input is the plain rounding of the preceding tokens.
    """
    rounded = transform.quantize_latent(latent).to(context.reference)
    if not entropy.config.rdoq:
        return rounded
    with torch.no_grad():
        return entropy.predict_block(context, rounded, partial(choose_symbols, latent.to(rounded))).symbols


@torch.no_grad()
def choose_symbols(latent: Tensor, channels: slice, distribution: Distribution) -> Tensor:
    """Round `channels` of `latent` (B, T, C) up or down, to minimize bits + DISTORTION_WEIGHT * squared error."""
    latent = latent[..., channels]
    lower = latent.floor()
    extra_bits = distribution.compute_bits(lower + 1) - distribution.compute_bits(lower)
    shift = (extra_bits / (2 * DISTORTION_WEIGHT)).clamp(-MAX_THRESHOLD_SHIFT, MAX_THRESHOLD_SHIFT)
    return lower + (latent - lower > 0.5 + shift)
