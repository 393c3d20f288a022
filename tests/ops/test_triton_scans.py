"""The Triton kernels of the recurrent baselines against their definitions in float64.

They run on the GPU if there is one, and otherwise in Triton's interpreter, which is slow, so the sizes are small.
"""

import weakref

import pytest
import torch

from tokenmixers.ops import verification
from tokenmixers.ops.diagonal_scan import diagonal_scan, discretize_modes
from tokenmixers.ops.fan_out import replicate_input
from tokenmixers.ops.head_elementwise import (
    add_current_value,
    apply_gated_rms_norm,
    prepare_delta_rule,
    prepare_gated_attention,
)
from tokenmixers.ops.kernel import load_kernel
from tokenmixers.ops.scan_order import merge_directions, split_directions
from tokenmixers.ops.selective_scan import selective_scan
from tokenmixers.ops.short_convolution import short_convolution, update_history
from tokenmixers.ops.tensors import is_floating

pytest.importorskip("triton")
from tokenmixers.ops.gpu import segments

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
"""Relative to a tensor's largest magnitude. For half precision, one unit in the last place."""
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(segments, "MIN_SEGMENT_LENGTH", 8)


def compute_results(function, arguments, convert):
    """The outputs, and then the gradient of each floating-point argument."""
    arguments = [convert(x.detach()) if isinstance(x, torch.Tensor) else x for x in arguments]
    leaves = [x.requires_grad_() for x in arguments if is_floating(x)]
    outputs = function(*arguments)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    weights = [(torch.arange(y.numel()) + i).sin().bfloat16().view(y.shape).to(y) for i, y in enumerate(outputs)]
    return [*outputs, *torch.autograd.grad(outputs, leaves, weights)]


def run_triton(op, arguments):
    return compute_results(lambda *inputs: op(*inputs, backend="triton"), arguments, lambda x: x.to(DEVICE))


def assert_matches_definition(op, *arguments):
    expected = compute_results(
        op.definition, arguments, lambda x: x.to(DEVICE, torch.float64 if is_floating(x) else None)
    )
    for index, (actual, target) in enumerate(zip(run_triton(op, arguments), expected, strict=True)):
        atol = TOLERANCES[actual.dtype] * target.abs().max().item()
        torch.testing.assert_close(actual.double(), target, rtol=0, atol=atol, msg=lambda text, i=index: f"{i}: {text}")


def create_selective_arguments(batch, length, channels, modes, dtype, has_state=True, has_mask=True):
    x, dt, z = torch.randn(3, batch, length, channels)
    B, C = torch.randn(batch, length, 2 * modes).to(dtype).chunk(2, dim=2)  # Strided, as in Mamba.
    state = torch.randn(batch, modes, channels) if has_state else None
    mask = torch.rand(batch, length) > 0.2 if has_mask else None
    A, D = -torch.randn(modes, channels).exp(), torch.randn(channels)
    return [x.to(dtype), (3 * dt - 4).to(dtype), A, B, C, D, z.to(dtype), state, mask, None]


def add_seq_idx(arguments):
    """The arguments with a `seq_idx` that has a boundary after the first token, and then at random."""
    is_start = torch.rand(arguments[0].shape[:2]) < 0.01
    return [*arguments[:-1], is_start.index_fill(1, torch.tensor(1), True).cumsum(1, dtype=torch.int32)]


def create_diagonal_arguments(batch, length, channels, modes, dtype, has_state=True, lengths=None):
    w = torch.polar(1 - 0.5 * torch.rand(modes, channels) ** 2, torch.randn(modes, channels))
    state = torch.randn(batch, 2, modes, channels) if has_state else None
    u, c = torch.randn(batch, length, channels).to(dtype), torch.randn(2, modes, channels)
    return [u, torch.stack([w.real, w.imag]), c, torch.randn(channels), lengths and torch.tensor(lengths), state, None]


@pytest.mark.parametrize(
    "options",
    [
        (1, 37, 5, 2, torch.float32),
        (2, 7, 130, 1, torch.bfloat16, False, False),
        (1, 1, 3, 17, torch.float32, True, False),
    ],
    ids=["three_segments", "two_samples_and_blocks", "one_token_many_modes"],
)
def test_triton_selective_scan_matches_definition(options, short_segments):
    assert_matches_definition(selective_scan, *create_selective_arguments(*options))


def test_triton_selective_scan_handles_extreme_step_sizes_across_chunks():
    arguments = create_selective_arguments(1, 20, 3, 1, torch.float32, has_mask=False)
    arguments[1][0, :4] = torch.tensor([-torch.inf, 500.0, -800.0, -20.0])[:, None]
    assert_matches_definition(selective_scan, *arguments)


@pytest.mark.parametrize(
    "options",
    [
        (3, 37, 3, 3, torch.float32, True, [0, 21, 37]),
        (1, 19, 9, 32, torch.bfloat16, False),
        (2, 1, 2, 300, torch.float32),
    ],
    ids=["segments_and_lengths", "two_blocks", "one_token_many_modes"],
)
def test_triton_diagonal_scan_matches_definition(options, short_segments):
    assert_matches_definition(diagonal_scan, *create_diagonal_arguments(*options))


@pytest.mark.parametrize("log_dt", [-16.0, -3.0, 0.5])
def test_triton_discretization_matches_definition(log_dt):
    dt, (A_log, A_imag) = (log_dt + torch.rand(9)).exp(), torch.randn(2, 17, 9)
    assert_matches_definition(discretize_modes, dt, A_log, 3 * A_imag, torch.randn(2, 17, 9))


@pytest.mark.parametrize(
    ("shape", "size", "dtype", "has_bias_and_history"),
    [
        ((1, 70, 5), 4, torch.float32, True),
        ((2, 5, 130), 2, torch.bfloat16, False),
        ((2, 1, 3), 4, torch.float32, True),
    ],
    ids=["several_ranges", "two_blocks", "one_token"],
)
def test_triton_short_convolution_matches_definition(shape, size, dtype, has_bias_and_history):
    batch, _, channels = shape
    optional_arguments = (
        (torch.randn(channels), torch.randn(batch, size - 1, channels)) if has_bias_and_history else (None, None)
    )
    assert_matches_definition(
        short_convolution, torch.randn(shape).to(dtype), torch.randn(size, channels), *optional_arguments, None
    )


@pytest.mark.parametrize(("length", "lengths"), [(1, None), (5, None), (5, torch.tensor([0, 2, 5]))])
def test_triton_history_update_matches_definition(length, lengths):
    assert_matches_definition(update_history, torch.randn(3, 3, 130), torch.randn(3, length, 130).bfloat16(), lengths)


@each_dtype
@pytest.mark.parametrize("shape", [(2, 19, 3, 40), (1, 1, 1, 3)], ids=str)
def test_triton_head_ops_match_definitions(shape, dtype):
    (x, y, z), (decay, rate) = torch.randn(3, *shape).to(dtype), torch.randn(2, *shape[:3]).to(dtype)
    x[1:, 0, 0] = 0  # Only epsilon keeps its norm's inverse finite.
    assert_matches_definition(apply_gated_rms_norm, x, y, torch.randn(shape[3]))
    assert_matches_definition(prepare_delta_rule, y, x, decay, rate, *torch.randn(2, shape[2]))
    assert_matches_definition(prepare_gated_attention, x, y, 10 * z)
    assert_matches_definition(add_current_value, x, decay[..., None].float(), z)


@pytest.mark.parametrize(("has_mask", "bidirectional"), [(True, False), (True, True), (False, True)])
def test_triton_scan_order_matches_definition(has_mask, bidirectional):
    mask = torch.rand(3, 11) < torch.tensor([[0.0], [0.6], [1.0]]) if has_mask else None
    ranks, (x, y), wide = mask.cumsum(1) if has_mask else None, torch.randn(2, 3, 11, 5), torch.randn(3, 11, 272)
    assert_matches_definition(split_directions, x, mask, ranks, bidirectional, wide.bfloat16())
    assert_matches_definition(merge_directions, x, y if bidirectional else None, mask, ranks)


def test_triton_replicated_input_matches_definition():
    assert_matches_definition(replicate_input, torch.randn(2, 5, 300), 3)


def test_triton_replicated_input_is_cast_once_and_its_gradients_are_summed_in_float32():
    x = torch.ones(1, 1, 2, device=DEVICE, requires_grad=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        first, second = replicate_input(x, 2, backend="triton")
    assert (first.dtype, first.data_ptr()) == (torch.bfloat16, second.data_ptr())
    (first + second * 2**-12).sum().backward()
    assert x.grad.tolist() == [[[1 + 2**-12] * 2]]


def test_triton_reordering_frees_its_inputs_and_has_second_derivatives():
    leaf, mask = torch.randn(1, 3, 2, device=DEVICE, requires_grad=True), torch.tensor([[False, True, True]]).to(DEVICE)
    x = 2 * leaf
    outputs, reference = split_directions(x, mask, mask.cumsum(1), True, backend="triton"), weakref.ref(x)
    del x
    assert reference() is None
    (gradient,) = torch.autograd.grad(sum(y.square().sum() for y in outputs), leaf, create_graph=True)
    assert torch.autograd.grad(gradient.sum(), leaf)[0].tolist() == [[[0, 0], [16, 16], [16, 16]]]


@pytest.mark.parametrize(
    ("op", "create_arguments"),
    [
        (selective_scan, lambda: create_selective_arguments(1, 1, 2, 1, torch.float32)),
        (diagonal_scan, lambda: create_diagonal_arguments(1, 1, 2, 1, torch.float32, lengths=[1])),
        (short_convolution, lambda: [*map(torch.randn, [(1, 1, 2), (2, 2), (2,), (1, 1, 2)]), None]),
        (selective_scan, lambda: add_seq_idx(create_selective_arguments(1, 2, 2, 1, torch.float32, False))),
        (diagonal_scan, lambda: add_seq_idx(create_diagonal_arguments(1, 2, 2, 1, torch.float32, False))),
        (short_convolution, lambda: add_seq_idx([torch.randn(1, 2, 2), torch.randn(2, 2), None, None, None])),
    ],
    ids=["selective", "diagonal", "convolution", "packed_selective", "packed_diagonal", "packed_convolution"],
)
def test_triton_scans_pass_verification(op, create_arguments, monkeypatch):
    monkeypatch.setattr(verification, "is_verifiable", lambda _: True)
    verifier = load_kernel(op, "triton").verifier
    monkeypatch.setattr(verifier, "results", {})
    assert_matches_definition(op, *create_arguments())
    assert list(verifier.results.values()) == [True, True]


@needs_cuda
@each_dtype
def test_cuda_scans_of_many_segments_are_correct_and_deterministic(dtype):
    x, taps = torch.randn(3, 1000, 272).to(dtype), torch.randn(4, 272)
    for op, arguments in (
        (selective_scan, create_selective_arguments(3, 1000, 272, 16, dtype)),
        (diagonal_scan, create_diagonal_arguments(3, 300, 272, 32, dtype, lengths=[300, 0, 170])),
        (short_convolution, [x, taps, torch.randn(272), torch.randn(3, 3, 272), None]),
        (selective_scan, add_seq_idx(create_selective_arguments(3, 1000, 272, 16, dtype, False))),
        (diagonal_scan, add_seq_idx(create_diagonal_arguments(3, 300, 272, 32, dtype, False))),
        (short_convolution, add_seq_idx([x, taps, torch.randn(272), None, None])),
    ):
        assert_matches_definition(op, *arguments)
        assert all(map(torch.equal, run_triton(op, arguments), run_triton(op, arguments)))
