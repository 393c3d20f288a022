"""Splits the input of `stream` and `prefill` into passes at the samples' chunk boundaries."""

import torch
from torch import Tensor

from tokenmixers.integrations.value_checks import needs_static_shapes


class PassSchedule:
    """Tracks each sample's position in its chunk on the host, from a single read of the device's counts.

    During CUDA graph capture nothing can be read, so the schedule is one that holds for any counts.

    Args:
        filled: (B,), the token count of each sample's open chunk before the call.
        token_counts: (B,), each sample's valid tokens in the call. They are packed at the front of its `length`.
        starts_sequence: whether `filled` is known to be zero.
    """

    def __init__(
        self, filled: Tensor, token_counts: Tensor, length: int, chunk_size: int, starts_sequence: bool
    ) -> None:
        self.length, self.chunk_size, self.starts_sequence = length, chunk_size, starts_sequence
        self.is_static = needs_static_shapes(filled)
        if not self.is_static:
            self._filled, self._token_counts = torch.stack([filled, token_counts]).cpu()

    def count_chunks(self, start: int, stop: int) -> int:
        """An upper bound on the chunks that a sample completes between these positions."""
        if self.is_static:
            max_filled = 0 if self.starts_sequence and start == 0 else self.chunk_size - 1
        else:
            max_filled = int(self._get_filled(start).max())
        return (max_filled + stop - start) // self.chunk_size

    def get_safe_length(self, start: int) -> int:
        """The number of positions from `start` that depend on no pending thought. It may exceed `length`."""
        if self.is_static:
            return self.chunk_size if self.starts_sequence else 1
        remaining = self.chunk_size - self._get_filled(start)
        return int(torch.where(remaining < self._token_counts - start, remaining, self.length).min())

    def _get_filled(self, position: int) -> Tensor:
        return (self._filled + self._token_counts.clamp(max=position)) % self.chunk_size
