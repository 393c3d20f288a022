"""Creation of mixers and stacks from specs."""

import functools
from collections.abc import Sequence
from typing import Any

from tokenmixers.mixers.base import Mixer, MixerFactory
from tokenmixers.mixers.spec import MixerSpec, parse_mixer_specs, validate_option_names
from tokenmixers.mixers.stack import MixerStack


def create_mixer(name: str, dim: int = 512, causal: bool = True, **options: Any) -> Mixer:
    """Create a mixer from a spec, which is a registered name with optional options, such as "cnn:kernel_size=5".

    The spec's options and `options` are passed to the constructor of its class.
    """
    spec = MixerSpec.from_text(name).merge_options(options)
    return spec.mixer_class(dim=dim, causal=causal, **spec.options)


def mixer_factory(name: str, **options: Any) -> MixerFactory:
    """Return a function from a `Site` to the mixer of the spec `name`. A backbone calls it once for each layer."""
    spec = MixerSpec.from_text(name).merge_options(options)
    return functools.partial(spec.mixer_class.from_site, **spec.options)


def create_stack(
    mixers: str | Sequence[str],
    dim: int = 512,
    depth: int | None = None,
    causal: bool = True,
    max_len: int | None = None,
    channel_mix: str | None = "mlp",
    mlp_ratio: float | None = None,
    dropout: float = 0.0,
    norm: str = "layer",
    **options: Any,
) -> MixerStack:
    """Create a `MixerStack` from a spec or a list of specs. Each of `options` goes to the mixers that accept it.

    `MixerStack` and `MixerBlock` describe the other arguments.
    """
    specs = parse_mixer_specs(mixers)
    validate_option_names(options, [spec.mixer_class for spec in specs])
    options |= {} if max_len is None else {"max_len": max_len}
    factories = [mixer_factory(spec.label, **spec.select_options(options)) for spec in specs]
    block_options = {"channel_mix": channel_mix, "mlp_ratio": mlp_ratio, "dropout": dropout, "norm": norm}
    return MixerStack(factories, dim, depth, causal, max_len, **block_options)
