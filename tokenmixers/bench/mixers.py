"""The implementations of a mixer case: the mixer, its bidirectional form, and the peers' layers."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from timm.layers import Attention as TimmAttention
from torch import Tensor, nn

from tokenmixers.bench.case import BIDIRECTIONAL, FLA_LAYER, SEPARATE, UNPACKED, Case, create_pass, import_optional
from tokenmixers.bench.rows import TOKENMIXERS
from tokenmixers.bench.settings import GRIDS, ONE_TOKEN, SEQUENCE_COUNTS, CaseShape
from tokenmixers.bench.timing import Implementation
from tokenmixers.mixers import Attention, Mixer, Site, get_mixer_class
from tokenmixers.mixers.spec import MixerSpec

_MAX_CHECKED_TOKENS = 4096


def create_mixer_for_shape(cls: type[Mixer], shape: CaseShape, causal: bool, **options: Any) -> Mixer:
    if "head_size" in cls.get_option_names() and "num_heads" not in options:
        options.setdefault("head_size", shape.head_size)
    return cls.from_site(Site(shape.heads * shape.head_size, causal, max_len=shape.length), **options)


def create_mixer_implementations(case: Case) -> list[Implementation]:
    (batch, length, heads, size), spec = case.shape, MixerSpec.from_text(case.subject)
    cls, grid = get_mixer_class(spec.name), GRIDS.get(case.shape_name)
    options = spec.options | (cls.get_grid_options(len(grid)) if grid else {})
    layout: dict[str, Any] = {"grid": grid} if grid else {}
    x = case.sample_normal(batch, length, heads * size)
    dy = torch.randn_like(x) if case.is_training else None

    def create_mixer(causal: bool) -> Mixer:
        return create_mixer_for_shape(cls, case.shape, causal, **options).to(case.device, case.dtype)

    def create_run(module: nn.Module, call: Callable[[Tensor], Tensor] | None = None) -> Callable[[], list[Tensor]]:
        return create_pass(
            call or functools.partial(module, **layout), [x], dy, [p for p in module.parameters() if p.requires_grad]
        )

    is_packed = case.shape_name in SEQUENCE_COUNTS
    if case.pass_name == ONE_TOKEN:
        if not (cls.capabilities.causal and cls.capabilities.streams) or length == 1 or is_packed:
            return []
        mixer = create_mixer(True)
        with torch.no_grad():
            _, state = mixer.stream(x[:, :-1], **layout)
        run = create_pass(lambda token: mixer.stream(token, state, **layout)[0], [x[:, -1:].contiguous()], None)
        return [Implementation(TOKENMIXERS, run)]

    mixer, expected = create_mixer(cls.capabilities.causal), None
    if is_packed:
        lengths = _sample_lengths(length, SEQUENCE_COUNTS[case.shape_name])
        seq_idx = torch.repeat_interleave(torch.tensor(lengths)).expand(batch, -1).to(case.device)

        def mix_each_sequence(tokens: Tensor) -> Tensor:
            return torch.cat([mixer(sequence) for sequence in tokens.split(lengths, dim=1)], dim=1)

        run_separately = create_run(mixer, mix_each_sequence)
        expected = [result[:1] for result in run_separately()[:2]]
        return [
            Implementation(
                TOKENMIXERS, create_run(mixer, functools.partial(mixer, seq_idx=seq_idx)), expected=expected
            ),
            Implementation(UNPACKED, create_run(mixer)),
            Implementation(SEPARATE, run_separately),
        ]

    is_plain_attention = cls is Attention and not options
    baseline = TimmAttention(heads * size, heads, qkv_bias=True).to(case.device, case.dtype)
    if case.is_checked and length <= _MAX_CHECKED_TOKENS:
        dy64 = None if dy is None else dy[:1].double()
        expected = create_pass(functools.partial(copy.deepcopy(mixer).double(), **layout), [x[:1].double()], dy64)()
    if is_plain_attention:
        baseline.load_state_dict(mixer.state_dict())
    run_baseline = create_run(baseline, lambda tokens: baseline(tokens, is_causal=mixer.causal))
    implementations = [
        Implementation(TOKENMIXERS, create_run(mixer), expected=expected),
        Implementation("timm Attention", run_baseline, expected=expected if is_plain_attention else None),
    ]
    if cls.capabilities.causal and cls.capabilities.bidirectional:
        implementations.append(Implementation(BIDIRECTIONAL, create_run(create_mixer(False))))
    if case.device.type == "cuda" and case.includes_fla and (layer := _create_fla_layer(case.subject, heads, size)):
        # In evaluation mode, fla's RWKV-7 layer takes its recurrent kernel for short sequences.
        layer.to(case.device, case.dtype).train(case.is_training)
        implementations.append(Implementation(FLA_LAYER, create_run(layer, lambda tokens: layer(tokens)[0])))
    return implementations


def _sample_lengths(token_count: int, sequence_count: int) -> list[int]:
    """Lengths that sum to `token_count`, between uniformly random boundaries. They are the same in every run."""
    boundaries = torch.randperm(token_count - 1, generator=torch.Generator().manual_seed(0))[: sequence_count - 1] + 1
    return torch.tensor([0, *sorted(boundaries.tolist()), token_count]).diff().tolist()


@functools.cache
def _create_fla_layer(name: str, heads: int, head_size: int) -> nn.Module | None:
    """fla's layers differ in detail from the official ones, so their results are not verified."""
    if name not in ("finch", "goose") or not (layers := import_optional("fla.layers")):
        return None
    dim = heads * head_size
    if name == "finch":
        layer = layers.RWKV6Attention(hidden_size=dim, expand_k=1.0, num_heads=heads, layer_idx=0)
    else:
        layer = layers.RWKV7Attention(
            hidden_size=dim, head_dim=head_size, layer_idx=0, num_hidden_layers=2, fuse_norm=True
        )
    # fla initialises RWKV-7's output projection to 0. A GPU runs faster on zeros, which a trained layer does not have.
    layer.o_proj.reset_parameters()
    return layer
