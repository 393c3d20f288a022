"""Conversion between feature maps and windows of tokens."""

import math

import torch.nn.functional as F
from torch import Tensor


class Windows:
    """Splits a (height, width) map into windows of at most `size` x `size` tokens, or one window if `size` is None."""

    def __init__(self, height: int, width: int, size: int | None) -> None:
        self.height, self.width = height, width
        self.grid = (height, width) if size is None else (min(size, height), min(size, width))
        self.rows, self.columns = math.ceil(height / self.grid[0]), math.ceil(width / self.grid[1])

    def to_tokens(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B * windows, tokens, C) in raster order. The last windows are padded with zeros."""
        window_height, window_width = self.grid
        x = F.pad(x, (0, self.columns * window_width - self.width, 0, self.rows * window_height - self.height))
        x = x.unflatten(3, (self.columns, window_width)).unflatten(2, (self.rows, window_height))
        return x.permute(0, 2, 4, 3, 5, 1).flatten(3, 4).flatten(0, 2).contiguous()

    def to_feature_map(self, tokens: Tensor) -> Tensor:
        """The inverse of `to_tokens`."""
        x = tokens.unflatten(1, self.grid).unflatten(0, (-1, self.rows, self.columns))
        x = x.permute(0, 5, 1, 3, 2, 4).flatten(4, 5).flatten(2, 3)
        # CompressAI's encoders inherit a latent's memory layout and its decoders do not. Convolutions round
        # differently in another layout, which would make the decoder's probabilities differ from the encoder's.
        return x[:, :, : self.height, : self.width].contiguous()
