"""Matches the parameter counts of a study's arms by changing the hidden width of their channel MLPs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from tokenmixers.errors import UsageError

TOLERANCE = 0.01


class ParameterMatch(NamedTuple):
    target: int
    widths: dict[str, int]  # by mixer


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def match_parameter_counts(
    create_model: Callable[[str, int], nn.Module], mixers: Sequence[str], default_width: int, target: int | None = None
) -> ParameterMatch:
    """Find for each mixer the width at which its model's parameter count is closest to `target`.

    Args:
        create_model: Takes a mixer and a width. The parameter count must be an increasing affine function of the
            width, as it is of an MLP's hidden width. It is called on the meta device, so no weights are allocated.
        mixers: The mixers' labels.
        default_width: The width without matching.
        target: By default the largest count at `default_width`, so that no model shrinks.

    Raises:
        UsageError: If a model's closest count differs from `target` by more than 1%.
    """

    def count_at_width(mixer: str, width: int) -> int:
        with torch.random.fork_rng([]), torch.device("meta"):
            return count_parameters(create_model(mixer, width))

    default_counts = {mixer: count_at_width(mixer, default_width) for mixer in mixers}
    target = max(default_counts.values()) if target is None else target
    widths = {}
    for mixer, default_count in default_counts.items():
        slope = (count_at_width(mixer, 2 * default_width) - default_count) / default_width
        widths[mixer] = width = max(1, default_width + round((target - default_count) / slope))
        if abs((count := count_at_width(mixer, width)) - target) > TOLERANCE * target:
            raise UsageError(
                f"Cannot match {mixer} to {target:,} parameters within {TOLERANCE:.0%}: "
                f"the closest count is {count:,}, at an MLP width of {width}."
            )
    return ParameterMatch(target, widths)
