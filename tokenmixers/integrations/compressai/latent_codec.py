"""An autoregressive latent codec whose context model is a stack of causal mixers."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from compressai.latent_codecs import LatentCodec
from compressai.ops import quantize_ste
from compressai.registry import register_module
from torch import Tensor

from tokenmixers.errors import UsageError, require_int
from tokenmixers.integrations.coding import Gaussian, SymbolReader, SymbolWriter
from tokenmixers.integrations.coding.weights import copy_as_float64
from tokenmixers.integrations.compressai.context import RasterContext
from tokenmixers.integrations.compressai.float64_model import validate_latent
from tokenmixers.integrations.compressai.stack_config import RecordedModule, StackConfig
from tokenmixers.integrations.compressai.windows import Windows
from tokenmixers.mixers.spec import split_specs
from tokenmixers.ops.validation import describe_value

_MAX_BITS = -math.log2(1e-9)  # CompressAI's bound on a likelihood


@register_module("MixerLatentCodec")
class MixerLatentCodec(RecordedModule, LatentCodec):
    """Codes round(y) token by token, each with a Gaussian predicted from the tokens before it.

    The symbols do not depend on the predictions, so training and encoding take one parallel pass. Decoding streams the
    mixers' states, in all windows at once. Coding is in float64 on the CPU, and needs no `update()`.

    Args:
        channels: The number of channels of y.
        mixer: The spec of a causal mixer, such as "cnn:kernel_size=5", or a list of specs for a hybrid stack.
        side_channels: The number of channels of the side information, such as a hyperprior's output, or 0.
        dim: The width of the mixers.
        depth: The number of blocks. The default is 2, or one for each spec in a list.
        window: The size in tokens of square windows that share no context. 16 matches a 256-pixel training crop, so
            that no sequence is longer than in training. None makes the whole latent one sequence.
        **options: The mixer's options, and `channel_mix`, `mlp_ratio` and `dropout` for its block.
    """

    def __init__(
        self,
        channels: int,
        mixer: str | Sequence[str] = "finch",
        side_channels: int = 0,
        dim: int = 192,
        depth: int | None = None,
        window: int | None = 16,
        **options: Any,
    ) -> None:
        super().__init__()
        require_int(1, channels=channels, dim=dim)
        require_int(0, side_channels=side_channels)
        if depth is None and isinstance(mixer, str) and len(split_specs(mixer)) == 1:
            depth = 2
        config = StackConfig.from_arguments(mixer, depth, window, options)
        self.channels, self.side_channels, self.window = channels, side_channels, config.window
        self.record = {"recipe": asdict(config), "dim": int(dim)}
        self.context = RasterContext(channels, side_channels, dim, config)

    def predict(self, y_hat: Tensor, side_params: Tensor | None = None) -> Gaussian:
        """The mean and scale, each (B, C, H, W), of every symbol in y_hat, given the tokens before it."""
        windows, side = self._prepare_windows(y_hat.shape, side_params)
        return self.context(windows.to_tokens(y_hat), side.to(y_hat), windows.grid).map(windows.to_feature_map)

    def forward(self, y: Tensor, side_params: Tensor | None = None) -> dict[str, Any]:
        y_hat = quantize_ste(y) if y.requires_grad else y.round()
        predicted = self.predict(y_hat, side_params)
        noisy_or_rounded_y = y + torch.rand_like(predicted.mean) - 0.5 if self.training else y_hat
        return {"likelihoods": {"y": predicted.compute_likelihoods(noisy_or_rounded_y, _MAX_BITS)}, "y_hat": y_hat}

    @torch.no_grad()
    def compress(self, y: Tensor, side_params: Tensor | None = None) -> dict[str, Any]:
        windows, side = self._prepare_windows(y.shape, side_params)
        validate_latent(y)
        context, y_hat, strings = copy_as_float64(self.context), y.round(), []
        is_valid = _create_token_mask(windows)

        def to_coding_order(tokens: Tensor) -> Tensor:
            return tokens.transpose(0, 1)[is_valid]

        for latent, image_side in zip(
            y_hat.to("cpu", torch.float64).split(1), _split_by_image(side, windows), strict=True
        ):
            symbols, writer = windows.to_tokens(latent), SymbolWriter()
            predicted = context(symbols, image_side, windows.grid)
            writer.write(to_coding_order(symbols), predicted.map(to_coding_order))
            strings.append(writer.finish())
        return {"strings": [strings], "shape": tuple(y.shape[1:]), "y_hat": y_hat}

    @torch.no_grad()
    def decompress(
        self, strings: list[list[bytes]], shape: Sequence[int], side_params: Tensor | None = None, **_: Any
    ) -> dict[str, Any]:
        if len(strings) != 1 or not isinstance(strings[0], list | tuple):
            raise UsageError("strings must be as compress returned them: a list that holds one list of bytes.")
        windows, side = self._prepare_windows((len(strings[0]), *shape), side_params)
        context = copy_as_float64(self.context)
        tokens = [
            self._decode_image(context, SymbolReader(string), image_side, windows)
            for string, image_side in zip(strings[0], _split_by_image(side, windows), strict=True)
        ]
        return {"y_hat": windows.to_feature_map(torch.cat(tokens)).to(self.context.embed.weight)}

    def _decode_image(self, context: RasterContext, reader: SymbolReader, side: Tensor, windows: Windows) -> Tensor:
        symbols, state = side.new_zeros(*side.shape[:2], self.channels), None
        for index, is_valid in enumerate(_create_token_mask(windows)):
            predicted, state = context.predict_token(symbols, side, windows.grid, index, state)
            symbols[is_valid, index] = reader.read(
                Gaussian(predicted.mean[is_valid], predicted.scale[is_valid])
            ).double()
        reader.finish()
        return symbols

    def _prepare_windows(self, shape: Sequence[int], side: Tensor | None) -> tuple[Windows, Tensor]:
        """The windows of a latent of `shape`, and its side information as (B * windows, tokens, side_channels)."""
        if len(shape) != 4 or shape[1] != self.channels or min(shape) < 1:
            raise UsageError(f"The latent must have the shape (B, {self.channels}, H, W), got {tuple(shape)}.")
        batch, _, height, width = shape
        expected_shape = (batch, self.side_channels, height, width)
        cropped_side = torch.empty(batch, 0, height, width) if side is None else side
        # A hyperprior rounds the size up to a multiple of its stride.
        if cropped_side.dim() != 4 or (cropped_side := cropped_side[:, :, :height, :width]).shape != expected_shape:
            raise UsageError(
                f"side_params must have the shape {expected_shape}, got {describe_value(side)}. Check side_channels."
            )
        windows = Windows(height, width, self.window)
        return windows, windows.to_tokens(cropped_side)


def _split_by_image(side: Tensor, windows: Windows) -> Sequence[Tensor]:
    return side.to("cpu", torch.float64).split(windows.rows * windows.columns)


def _create_token_mask(windows: Windows) -> Tensor:
    """bool (tokens, windows), in coding order: False for the padding of the last windows."""
    return windows.to_tokens(torch.ones(1, 1, windows.height, windows.width, dtype=torch.bool))[..., 0].T
