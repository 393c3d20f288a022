"""The rules of the contract, in the order in which they are checked. To add one, decorate a function with `_add_rule`.

A rule raises `RuleViolation`, or whatever the mixer raised.
"""

import copy
import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tokenmixers.contract.mixer_under_test import (
    LAYOUTS,
    PREFIXED_GRID,
    PREFIXED_SEQUENCE,
    SEQUENCE,
    SHORT_MAX_LEN,
    MixerUnderTest,
    RuleViolation,
    assert_close,
    assert_true,
    compute_gradients,
    create_seq_idx,
)
from tokenmixers.contract.onnx import check_onnx_export, find_onnx_skip_reason
from tokenmixers.contract.tracing import check_compilation, check_export
from tokenmixers.errors import UsageError
from tokenmixers.mixers import Mixer
from tokenmixers.utils.torch_private import tree_leaves


@dataclass(frozen=True)
class Rule:
    name: str
    check: Callable[[MixerUnderTest], None]
    is_applicable: Callable[[MixerUnderTest], bool] = lambda case: True
    uses_float64: bool = False
    """Also check in float64, which reveals small errors. float32 is always checked, since GPU kernels run in it."""
    find_skip_reason: Callable[[], str | None] = lambda: None


RULES: list[Rule] = []


def _add_rule(name: str, **fields: Any) -> Callable[[Callable[[MixerUnderTest], None]], None]:
    return lambda check: RULES.append(Rule(name, check, **fields))


@_add_rule("initial gradients")
def check_initial_gradients(case: MixerUnderTest) -> None:
    for layout in LAYOUTS:
        mixer, x = case.create_mixer().to(case.device), case.sample_tokens(layout.length)
        y = mixer(x, **layout.kwargs)
        assert_true(y.shape == x.shape, f"the output has shape {tuple(y.shape)}, expected {tuple(x.shape)}")
        assert_true(y.isfinite().all() and y.any(), f"the initial output is all zeros, or not finite ({layout})")
        y.sin().sum().backward()
        for name, parameter in mixer.named_parameters():
            is_finite = parameter.grad is not None and parameter.grad.isfinite().all()
            assert_true(is_finite or not parameter.requires_grad, f"{name} gets no finite gradient ({layout})")

    # In a product, one factor has a zero gradient until the other is nonzero, so the weights take a few steps.
    mixer = case.create_mixer().to(case.device)
    zero_gradient_names = {name for name, parameter in mixer.named_parameters() if parameter.requires_grad}
    for layout in LAYOUTS if zero_gradient_names else ():
        mixer.zero_grad()
        mixer(case.sample_tokens(layout.length), **layout.kwargs).sin().sum().backward()
        for name, parameter in mixer.named_parameters():
            if parameter.grad is not None and parameter.grad.any():
                parameter.detach().sub_(parameter.grad.sign(), alpha=0.01)
                zero_gradient_names.discard(name)
    assert_true(not zero_gradient_names, f"the gradients of {', '.join(sorted(zero_gradient_names))} stay at zero")


@_add_rule("determinism")
def check_determinism(case: MixerUnderTest) -> None:
    mixer, x = case.create_perturbed_mixer(), case.sample_tokens(SEQUENCE.length).detach()
    original = x.clone()
    expected = mixer(x)
    assert_true(torch.equal(x, original), "the input is modified in place")
    mixer(case.sample_tokens(SEQUENCE.length))
    assert_close(mixer(x), expected, "two calls on one input differ; dropout belongs to the block")
    with torch.no_grad():
        assert_close(mixer.eval()(x), expected, "training and inference give different outputs")


@_add_rule("batch independence", uses_float64=True)
def check_batch_independence(case: MixerUnderTest) -> None:
    for mixer, layout in case.iterate_cases():
        x = case.sample_tokens(layout.length, 2)
        expected = torch.cat([mixer(sample, **layout.kwargs) for sample in x.split(1)])
        assert_close(mixer(x, **layout.kwargs), expected, f"samples in a batch affect each other ({layout})")


def _list_split_points(length: int) -> list[int]:
    """Every index of a short input. In a long one, the usual chunk and window sizes, the middle and the last two.

    A leak within chunks of one size crosses every split point that is not a multiple of that size.
    """
    if length <= SHORT_MAX_LEN:
        return list(range(1, length))
    sizes = {base << shift for base in (64, 96, 100) for shift in range(length.bit_length())}
    return sorted(index for index in (*sizes, 67, length // 2, length - 2, length - 1) if index < length)


@_add_rule("causality", is_applicable=lambda case: case.causal, uses_float64=True)
@torch.no_grad()
def check_causality(case: MixerUnderTest) -> None:
    for mixer, layout in case.iterate_cases():
        x, splits = case.sample_tokens(layout.length, 1), _list_split_points(layout.length)
        is_short = layout.length <= SHORT_MAX_LEN
        if "grid" not in layout.kwargs:
            y = mixer(x, **layout.kwargs)
            for split in splits[::4] if is_short else splits:
                message = f"future tokens or the sequence length leak into the first {split} outputs ({layout})"
                assert_close(mixer(x[:, :split], **layout.kwargs), y[:, :split], message)
        # Each sample differs from x from its split point on. Long inputs use three, to bound time and memory.
        splits = splits if is_short else [splits[0], splits[len(splits) // 2], splits[-1]]
        is_past = (torch.arange(layout.length) < torch.tensor([layout.length, *splits])[:, None]).to(x.device)
        variants = torch.where(is_past[..., None], x, 3 * case.sample_tokens(layout.length, len(is_past)))
        for mask in (None, torch.ones_like(is_past)):
            y, *outputs = mixer(variants, mask=mask, **layout.kwargs)
            for split, output in zip(splits, outputs, strict=True):
                assert_close(output[:split], y[:split], f"tokens from {split} on leak into earlier outputs ({layout})")


def _mix_without_padding(mixer: Mixer, x: Tensor, mask: Tensor) -> Tensor:
    """The outputs (valid token count, C) of one call for each sample, on its valid tokens only."""
    return torch.cat([mixer(x[i, is_valid][None])[0] for i, is_valid in enumerate(mask) if is_valid.any()])


@_add_rule("padding", uses_float64=True)
def check_padding(case: MixerUnderTest) -> None:
    mixer, (x, mask) = case.create_perturbed_mixer(), case.sample_padded_tokens(SEQUENCE.length)
    y, expected = mixer(x, mask=mask)[mask], _mix_without_padding(mixer, x, mask)
    assert_close(y, expected, "masked padding changes the outputs of valid tokens")
    assert_close(compute_gradients(y, x, mixer), compute_gradients(expected, x, mixer), "padding changes the gradients")

    x, mask = case.sample_padded_tokens(PREFIXED_SEQUENCE.length)
    y, expected = mixer(x, mask=mask, num_prefix=1)[:1, 7:], mixer(x[:1, 7:], num_prefix=1)
    assert_close(y, expected, "left padding is treated as the prefix")

    x, valid_count = case.sample_tokens(PREFIXED_GRID.length), 2 + 3 * 7
    mask = (torch.arange(PREFIXED_GRID.length, device=case.device) < valid_count).expand(len(x), -1)
    y = mixer(x.masked_fill(~mask[..., None], torch.nan), mask=mask, **PREFIXED_GRID.kwargs)[:, :valid_count]
    assert_close(y, mixer(x[:, :valid_count], grid=(3, 7), num_prefix=2), "masked rows of a grid change valid tokens")

    mixer, layout, _ = case.create_long_case()
    x, position = case.sample_tokens(layout.length, 2), torch.arange(layout.length, device=case.device)
    mask = torch.stack([position >= layout.length // 3, position < layout.length // 2])
    y = mixer(x.masked_fill(~mask[..., None], torch.nan), mask=mask)[mask]
    assert_close(y, _mix_without_padding(mixer, x, mask), f"long padding changes valid tokens ({layout})")


def _compare_packed(
    mixer: Mixer, x: Tensor, lengths_by_row: list[list[int]], mask: Tensor | None = None, **kwargs: Any
) -> None:
    seq_idx, is_valid = create_seq_idx(lengths_by_row, x.device), torch.ones_like(x[..., 0], dtype=torch.bool)
    if mask is not None:
        seq_idx, is_valid = seq_idx.masked_fill(~mask, -1), mask
    y, outputs = mixer(x, mask=mask, seq_idx=seq_idx, **kwargs)[is_valid], []
    for row, row_is_valid, lengths in zip(x, is_valid, lengths_by_row, strict=True):
        parts = zip(row.split(lengths), row_is_valid.split(lengths), strict=True)
        outputs += [mixer(tokens[valid][None], **kwargs)[0] for tokens, valid in parts if valid.any()]
    expected = torch.cat(outputs)
    message = f"differ between packed and separate sequences (lengths {lengths_by_row}, mask={mask is not None})"
    assert_close(y, expected, f"the outputs {message}")
    assert_close(compute_gradients(y, x, mixer), compute_gradients(expected, x, mixer), f"the gradients {message}")


@_add_rule("packed sequences", uses_float64=True)
def check_packed_sequences(case: MixerUnderTest) -> None:
    mixer, lengths_by_row = case.create_perturbed_mixer(), [[1, 2, 13, 48, 6, 1], [63, 8]]
    _compare_packed(mixer, case.sample_tokens(SEQUENCE.length, 2), lengths_by_row)
    mask = torch.ones(2, SEQUENCE.length, dtype=torch.bool, device=case.device)
    mask[0, 1:4] = mask[0, 60:64] = mask[1, :5] = mask[1, -3:] = False
    x = case.sample_tokens(SEQUENCE.length, 2).detach().masked_fill(~mask[..., None], torch.nan)
    _compare_packed(mixer, x.requires_grad_(), lengths_by_row, mask)
    _compare_packed(mixer, case.sample_tokens(12, 1), [[5, 7]], num_prefix=1)
    _compare_packed(mixer, case.sample_tokens(12, 1), [[6, 6]], grid=(2, 3))
    mixer, layout, _ = case.create_long_case()
    first, second = 1 << (layout.length // 3).bit_length() - 1, layout.length // 3  # The first ends with a chunk.
    _compare_packed(mixer, case.sample_tokens(layout.length, 1), [[first, second, layout.length - first - second]])


def _stream_in_chunks(mixer: Mixer, x: Tensor, chunk_size: int, mask: Tensor | None = None, **kwargs: Any) -> Tensor:
    state, outputs = None, []
    for start in range(0, x.shape[1], chunk_size):
        chunk = slice(start, start + chunk_size)
        y, state = mixer.stream(x[:, chunk], state, mask=None if mask is None else mask[:, chunk], **kwargs)
        outputs.append(y)
    return torch.cat(outputs, dim=1)


@_add_rule("streaming", is_applicable=lambda case: case.can_stream, uses_float64=True)
def check_streaming(case: MixerUnderTest) -> None:
    for mixer, layout in case.iterate_cases():
        is_short = layout.length <= SHORT_MAX_LEN
        x = case.sample_tokens(layout.length, 3 if is_short else 1)
        expected = mixer(x, **layout.kwargs)
        expected_gradients = compute_gradients(expected, x, mixer)
        chunk_sizes = (1, 2, 5, layout.length) if is_short else (layout.length // 4 + 1,)
        for chunk_size in (*chunk_sizes, layout.length - 1):
            y = _stream_in_chunks(mixer, x, chunk_size, **layout.kwargs)
            message = f"differ between streaming in chunks of {chunk_size} and one pass ({layout})"
            assert_close(y, expected, f"the outputs {message}")
            assert_close(compute_gradients(y, x, mixer), expected_gradients, f"the gradients {message}")


@_add_rule("streaming with padding", is_applicable=lambda case: case.can_stream, uses_float64=True)
def check_streaming_with_padding(case: MixerUnderTest) -> None:
    mixer = case.create_perturbed_mixer()
    for layout in (SEQUENCE, PREFIXED_GRID):
        x, mask = case.sample_padded_tokens(layout.length)
        y, expected = _stream_in_chunks(mixer, x, 5, mask, **layout.kwargs), mixer(x, mask=mask, **layout.kwargs)
        assert_close(y[mask], expected[mask], f"streaming with a mask differs from one pass ({layout})")
    x, mask = case.sample_padded_tokens(20)
    suffix = case.sample_tokens(6, len(x))
    y, _ = mixer.stream(suffix, mixer.stream(x, mask=mask)[1])
    expected = [mixer(torch.cat([x[i, is_valid], suffix[i]])[None])[:, -6:] for i, is_valid in enumerate(mask)]
    assert_close(y, torch.cat(expected), "padding changes the streaming state")


@_add_rule("video grids", is_applicable=lambda case: case.accepts_video, uses_float64=True)
@torch.no_grad()
def check_video_grids(case: MixerUnderTest) -> None:
    """The rules that call `iterate_cases` also cover a video."""
    mixer, video = case.create_video_mixer(), case.sample_tokens(4 * 3 * 5, 2).unflatten(1, (4, 3, 5))
    x = video.flatten(1, 3)
    if not case.cls.capabilities.uses_grid:
        assert_close(mixer(x, grid=(4, 3, 5)), mixer(x), "capabilities.uses_grid should be True")
    mask = torch.zeros_like(video[..., 0], dtype=torch.bool)
    mask[:, :3, :2, :4] = True
    mask = mask.flatten(1)
    y = mixer(x.masked_fill(~mask[..., None], torch.nan), mask=mask, grid=(4, 3, 5))[mask]
    expected = mixer(video[:, :3, :2, :4].flatten(1, 3), grid=(3, 2, 4)).flatten(0, 1)
    assert_close(y, expected, "masked frames, rows and columns of a video change valid tokens")
    if case.can_stream:
        y = _stream_in_chunks(mixer, x, 3 * 5, grid=(4, 3, 5))
        assert_close(y, mixer(x, grid=(4, 3, 5)), "streaming a video frame by frame differs from one pass")


@_add_rule("state isolation", is_applicable=lambda case: case.can_stream)
@torch.no_grad()
def check_state_isolation(case: MixerUnderTest) -> None:
    mixer = case.create_perturbed_mixer()
    for layout in (SEQUENCE, PREFIXED_GRID):
        x = case.sample_tokens(layout.length).detach()
        _, state = mixer.stream(x[:, :9], **layout.kwargs)
        leaves = [leaf for leaf in tree_leaves(state) if leaf is not None]
        assert_true(all(isinstance(leaf, Tensor) for leaf in leaves), "the state has a leaf that is not a tensor")
        copies = [leaf.clone() for leaf in leaves]
        x[:, :9] = 0
        assert_true(all(map(torch.equal, leaves, copies)), "the state shares memory with the input")
        first, second = (mixer.stream(x[:, 9:], state, **layout.kwargs)[0] for _ in range(2))
        assert_true(all(map(torch.equal, leaves, copies)), "stream modifies its state argument in place")
        assert_close(second, first, "two calls of stream with one state differ")

    # A cache may share memory only once it is long, and has been extended.
    mixer, layout, _ = case.create_long_case()
    prompt, first_token, last_token = case.sample_tokens(layout.length, 2).split([layout.length - 2, 1, 1], dim=1)
    _, state = mixer.stream(first_token, mixer.stream(prompt)[1])
    expected, next_state = mixer.stream(last_token, state)
    expected = expected.clone()
    for leaf in tree_leaves(next_state):
        if leaf is not None:
            leaf.zero_()
    assert_close(mixer.stream(last_token, state)[0], expected, "modifying a state in place changes the previous state")


@_add_rule("prefix receptive field", is_applicable=lambda case: not case.causal and case.cls.capabilities.mixes_tokens)
def check_prefix_receptive_field(case: MixerUnderTest) -> None:
    for mixer, layout in case.iterate_cases((PREFIXED_GRID, PREFIXED_SEQUENCE)):
        x, num_prefix = case.sample_tokens(layout.length, 1), layout.kwargs.get("num_prefix", 0)
        for index in range(num_prefix):
            dx = compute_gradients(mixer(x, **layout.kwargs)[:, index], x, mixer)[0][:, num_prefix:]
            assert_true(dx.any(-1).all(), f"prefix token {index} does not depend on every later token ({layout})")


@_add_rule("capabilities")
def check_capabilities(case: MixerUnderTest) -> None:
    mixer, x, declared = case.create_perturbed_mixer(), case.sample_tokens(PREFIXED_GRID.length), case.cls.capabilities
    has_gradient = compute_gradients(mixer(x)[:, 20], x, mixer)[0].any(-1).any(0)
    mixes_tokens, has_max_len = bool(has_gradient[:20].any()), mixer.max_len is not None
    assert_true(declared.mixes_tokens == mixes_tokens, f"capabilities.mixes_tokens should be {mixes_tokens}")
    assert_true(declared.has_max_len == has_max_len, f"capabilities.has_max_len should be {has_max_len}")
    if not case.causal and declared.mixes_tokens:
        assert_true(has_gradient[21:].any(), "with causal=False, outputs do not depend on later tokens")
    if not declared.uses_grid:
        assert_close(mixer(x, **PREFIXED_GRID.kwargs), mixer(x, num_prefix=2), "capabilities.uses_grid should be True")
    if declared.causal:
        assert_true(case.cls(dim=case.dim, **case.options).causal, "the constructor's default is not causal=True")


def _assert_rejected(call: Callable[[], object], description: str, expected_text: str = "") -> None:
    try:
        call()
    except (ValueError, TypeError) as error:
        assert_true(expected_text in str(error), f"the error for {description} lacks {expected_text!r}: {error}")
    else:
        raise RuleViolation(f"{description} raises no error")


@_add_rule("input validation")
def check_input_validation(case: MixerUnderTest) -> None:
    mixer, x = case.create_perturbed_mixer(), case.sample_tokens(5)
    _assert_rejected(lambda: mixer(torch.cat([x, x], dim=2)), "a wrong channel count", f"dim={2 * case.dim}")
    _assert_rejected(lambda: mixer(x, mask=x[..., 0]), "a mask that is not bool")
    _assert_rejected(lambda: mixer(x, grid=(2, 2)), "a grid of the wrong size")
    _assert_rejected(lambda: mixer(x, seq_idx=x[0, :, 0].long()), "a seq_idx of the wrong shape")
    _assert_rejected(replace(case, options=case.options | {"no_such_option": 1}).create_mixer, "an unknown option")
    if not case.can_stream:
        _assert_rejected(lambda: mixer.stream(x), "an unsupported call of stream")
    if (max_len := mixer.max_len) is not None:
        _assert_rejected(lambda: mixer(case.sample_tokens(max_len + 1)), "an input longer than max_len")


@_add_rule("dtype consistency")
def check_dtype_consistency(case: MixerUnderTest) -> None:
    mixer = case.create_perturbed_mixer().bfloat16().float()
    for layout in (SEQUENCE, PREFIXED_GRID):
        x = case.sample_tokens(layout.length).detach().bfloat16().float().requires_grad_()
        expected = copy.deepcopy(mixer).to("cpu", torch.float64)(x.cpu().double(), **layout.kwargs)
        assert_true(expected.dtype == torch.float64, f"float64 input gives {expected.dtype}")
        for dtype, autocast in ((torch.float32, False), (torch.bfloat16, False), (torch.float32, True)):
            mode, cast_mixer = "autocast" if autocast else str(dtype), copy.deepcopy(mixer).to(dtype)
            with torch.autocast(case.device.type, torch.bfloat16, enabled=autocast):
                outputs = [cast_mixer(x.to(dtype), **layout.kwargs)]
                outputs += [_stream_in_chunks(cast_mixer, x.to(dtype), 16, **layout.kwargs)] if case.can_stream else []
            for y in outputs:
                assert_true(autocast or y.dtype == dtype, f"{mode} input gives {y.dtype}")
                assert_close(y.cpu(), expected, f"{mode} differs from float64", torch.bfloat16 if autocast else dtype)
                gradients = compute_gradients(y, x, cast_mixer)
                assert_true(all(g.isfinite().all() for g in gradients), f"{mode} gradients are not finite")


@_add_rule("shapes and strides")
def check_shapes(case: MixerUnderTest) -> None:
    mixer, x = case.create_perturbed_mixer(), case.sample_tokens(9)
    for kwargs in ({}, {"grid": (1, 1)}, {"num_prefix": 1}):
        y = mixer(x[:, :1], **kwargs)
        assert_true(y.shape == x[:, :1].shape and y.isfinite().all(), f"T=1 with {kwargs} gives an invalid output")
    strided = x.transpose(0, 2).contiguous().transpose(0, 2)
    assert_close(mixer(strided), mixer(x), "a non-contiguous input gives a different output")
    for dim in (7, 40, 152):
        resized_case = replace(case, dim=dim)
        try:
            mixer = resized_case.create_perturbed_mixer()
        except UsageError:
            if case.options:  # Such as a num_heads that does not divide this dim.
                continue
            raise
        y = mixer(resized_case.sample_tokens(9))
        assert_true(y.shape == (3, 9, dim) and y.isfinite().all(), f"dim={dim} gives an invalid output")


@_add_rule("serialization")
def check_serialization(case: MixerUnderTest) -> None:
    mixer, x, file = case.create_perturbed_mixer(), case.sample_tokens(9), io.BytesIO()
    expected = mixer(x)
    assert_close(copy.deepcopy(mixer)(x), expected, "a deep copy gives a different output")
    torch.save(mixer, file)
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), expected, "a pickled copy differs")
    reloaded = case.create_mixer().to(case.device)
    reloaded.load_state_dict(mixer.state_dict())
    assert_close(reloaded(x), expected, "the output depends on a tensor that is not in the state_dict")


@_add_rule("meta device")
def check_meta_device(case: MixerUnderTest) -> None:
    with torch.device("meta"):
        mixer, x = case.create_mixer(), torch.empty(2, PREFIXED_GRID.length, case.dim)
    assert_true(all(p.is_meta for p in mixer.parameters()), "parameters are not created on the meta device")
    assert_true(mixer(x).shape == mixer(x, **PREFIXED_GRID.kwargs).shape == x.shape, "the output has the wrong shape")
    if case.cls.capabilities.packs:  # Reading the lengths on the host raises here, as it would in a CUDA graph.
        assert_true(mixer(x, seq_idx=x[..., 0].long()).shape == x.shape, "the packed output has the wrong shape")


RULES += [
    Rule("torch.compile", check_compilation),
    Rule("torch.export", check_export),
    Rule(
        "ONNX",
        check_onnx_export,
        lambda case: case.cls.capabilities.exports_onnx,
        find_skip_reason=find_onnx_skip_reason,
    ),
]
