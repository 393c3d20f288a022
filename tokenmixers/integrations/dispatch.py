"""The top-level entry points, which select the timm or the transformers integration from the model's type."""

import sys
from typing import Any

from torch import nn

from tokenmixers.errors import UsageError
from tokenmixers.integrations import timm
from tokenmixers.integrations.swapping.selection import Indices, MixerAssignment, Patterns
from tokenmixers.integrations.timm.families import get_families
from tokenmixers.integrations.timm.swap import Model


def swap_mixers(
    model: Model,
    mixer: MixerAssignment,
    input_size: tuple[int, int, int] | None = None,
    *,
    stages: Indices = None,
    depths: Indices = None,
    names: Patterns = None,
    dry_run: bool = False,
    **options: Any,
) -> Model:
    """Replace the token mixers of a timm or transformers model with untrained ones, in place, and return the model.

    `tokenmixers.integrations.timm.swap_mixers` and `tokenmixers.integrations.transformers.swap_mixers` describe the
    arguments. `input_size` is only for timm models.
    """
    options |= {"stages": stages, "depths": depths, "names": names, "dry_run": dry_run}
    if not is_transformers_model(model):
        return timm.swap_mixers(model, mixer, input_size, **options)
    if input_size is not None:
        raise UsageError(f"input_size is only for timm models, got {input_size!r} for a {type(model).__name__}.")
    from tokenmixers.integrations import transformers

    return transformers.swap_mixers(model, mixer, **options)  # type: ignore[type-var]


def convert_mixers(model: Model, mixer: MixerAssignment, *args: Any, **kwargs: Any) -> Model:
    """Return a swapped copy of a pretrained timm or transformers model, with the original distilled into its mixers.

    The third argument is the unlabelled data: images or token ids. See `tokenmixers.integrations.timm.convert_mixers`
    and `tokenmixers.integrations.transformers.convert_mixers`.
    """
    if not is_transformers_model(model):
        return timm.convert_mixers(model, mixer, *args, **kwargs)
    from tokenmixers.integrations import transformers

    return transformers.convert_mixers(model, mixer, *args, **kwargs)  # type: ignore[type-var]


def is_transformers_model(model: object) -> bool:
    """Whether `model` is or contains a `PreTrainedModel`, and has no timm block. It does not import transformers."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(model, nn.Module):
        return False
    classes = {type(module) for module in model.modules()}
    return any(issubclass(cls, modeling.PreTrainedModel) for cls in classes) and not any(map(get_families, classes))
