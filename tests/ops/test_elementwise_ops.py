"""The kernels of the RWKV layers, cnn, pooling, mlp and attention, against their definitions in float64."""

import pytest
import torch
from wkv_cases import NEEDS_TRITON, TOLERANCE, assert_close, get_test_device

from tokenmixers.mixers.cnn import convolve_with_gelu
from tokenmixers.mixers.layers.window import count_taps
from tokenmixers.mixers.pooling import average_windows
from tokenmixers.mixers.rwkv.shift import ddlerp_tokens, lerp_tokens
from tokenmixers.ops import rwkv_elementwise as ops
from tokenmixers.ops.causal_weight import expand_rows
from tokenmixers.ops.rotary import rotate_pairs
from tokenmixers.ops.sequence_ids import normalize_seq_idx

# Each op's arguments. B, T, H and N are the test's shape, C is H N, R and S are ranks, and 1 is itself.
SIGNATURES = {
    "lerp previous": (ops.lerp_neighbors, "BTC B1C C C C"),
    "lerp previous, per token": (ops.lerp_neighbors, "BTC B1C BTC BTC"),
    "lerp given": (ops.lerp_neighbors, "BTC BTC C"),
    "lerp given, per token": (ops.lerp_neighbors, "BTC BTC BTC BTC"),
    "norm": (ops.normalize_and_gate, "BTHN BTC C C"),
    "update from logits": (ops.compute_update_from_logits, "BTHN BTHN BTC BTC C C C C"),
    "output from gate": (ops.compute_output_from_gate, "BTHN BTC C C BTH1 BTHN"),
    "update": (ops.compute_goose_update, "BTHN BTHN BTR RC BTS SC C C C C C"),
    "output": (ops.compute_goose_output, "BTHN BTH1 BTHN BTR RC C C"),
    "value residual": (ops.add_value_residual, "BTC BTC BTS SC C"),
    "finch decay": (ops.compute_finch_decay, "BTR RC C"),
    "squared relu": (ops.squared_relu, "BTC"),
    "sigmoid gate": (ops.apply_sigmoid_gate, "BTC BTC"),
}
# causal, grid, num_prefix, has_mask. Every sample has 14 tokens.
LAYOUTS = {
    "causal": (True, None, 0, False),
    "causal, mask": (True, None, 2, True),
    "causal grid, prefix, mask": (True, (3, 4), 2, True),
    "sequence": (False, None, 0, False),
    "sequence, prefix, mask": (False, None, 2, True),
    "only prefix": (False, None, 14, False),
    "grid, prefix": (False, (4, 3), 2, False),
    "grid, prefix, mask": (False, (3, 4), 2, True),
    "causal video, prefix": (True, (2, 2, 3), 2, False),
    "video, prefix, mask": (False, (2, 3, 2), 2, True),
    "packed, causal": (True, None, 0, False),
    "packed, mask": (False, None, 0, True),
}
SLOW_LAYOUTS = ("sequence", "grid, prefix")  # Their masked forms run the same code and more.
LAYOUT_CASES = [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_LAYOUTS else []) for name in LAYOUTS]


def list_cases(*backends, names=SIGNATURES):
    return [
        pytest.param(name, backend, marks=[NEEDS_TRITON] if backend == "triton" else [])
        for name in names
        for backend in backends
        if backend in SIGNATURES[name][0].kernels
    ]


def create_inputs(name, shape, dtype=torch.float32, ranks=(64, 40)):
    sizes = dict(zip("BTHNRS", (*shape, *ranks), strict=True)) | {"C": shape[2] * shape[3], "1": 1}
    signature = SIGNATURES[name][1].split()
    scales = [sizes[axes[0]] ** -0.5 if axes in ("RC", "SC") else 1 for axes in signature]
    inputs = (torch.randn([sizes[axis] for axis in axes]) for axes in signature)
    return [(x * scale).to(dtype) for x, scale in zip(inputs, scales, strict=True)]


def compute_results(function, arguments, device, mask=None):
    """The outputs and the gradients of the floating-point arguments. Outputs on padding are ignored."""
    arguments = [x.detach().to(device) if torch.is_tensor(x) else x for x in arguments]
    leaves = [x.requires_grad_() for x in arguments if torch.is_tensor(x) and x.is_floating_point()]
    outputs = function(*arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    outputs = outputs if mask is None else [y * mask[..., None].to(device) for y in outputs]
    generator = torch.Generator().manual_seed(1)
    d_outputs = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    gradients = torch.autograd.grad(outputs, leaves, d_outputs, materialize_grads=True)
    return dict(enumerate(x.detach().cpu() for x in (*outputs, *gradients)))


def assert_matches_definition(op, arguments, backend="triton", mask=None):
    def zero_padding(x):
        return x if mask is None else x * mask[..., None].to(x.device)

    def run_kernel(x, *others):
        return op(zero_padding(x), *others, backend=backend)

    actual = compute_results(run_kernel, arguments, get_test_device(backend), mask)
    arguments64 = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
    expected = compute_results(lambda x, *others: op.definition(zero_padding(x), *others), arguments64, "cpu", mask)
    assert_close(actual, expected, TOLERANCE[arguments[0].dtype])


def create_layout(name, width, dtype):
    """x (3, 14, width), mask, seq_idx, causal, grid, num_prefix. One sample is all padding, and one starts with it."""
    causal, grid, num_prefix, has_mask = LAYOUTS[name]
    mask = torch.tensor([[1, 1, 0, 1, 1, 1, 0, 0, 1, 1, 1, 0, 1, 1], [0] * 14, [0, 0, 1, 0, *[1] * 8, 0, 0]]).bool()
    x, mask = torch.randn(3, 14, width).to(dtype), mask if has_mask else None
    ids = torch.tensor([0, 0, 0, 0, 0, 1, 2, 2, 2, 2, 2, 2, 2, 3]).expand(3, -1) if "packed" in name else None
    return x, mask, normalize_seq_idx(ids, mask, x), causal, grid, num_prefix


@pytest.fixture
def several_tiles_per_program(monkeypatch):
    monkeypatch.setattr("tokenmixers.ops.gpu.tiles._MIN_PROGRAM_COUNT", 1)


@pytest.mark.parametrize(("name", "backend"), list_cases("numba", "triton"))
@pytest.mark.parametrize("shape", [(2, 1, 3, 7), pytest.param((2, 5, 1, 100), marks=pytest.mark.slow)], ids=str)
def test_kernel_matches_definition_with_irregular_head_size(name, backend, shape):
    assert_matches_definition(SIGNATURES[name][0], create_inputs(name, shape), backend)


@pytest.mark.parametrize(("name", "backend"), list_cases("numba"))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_numba_kernel_matches_definition_with_two_threads(name, backend, dtype, two_threads):
    assert_matches_definition(SIGNATURES[name][0], create_inputs(name, (3, 101, 2, 64), dtype), backend)


@pytest.mark.parametrize(("name", "backend"), list_cases("triton"))
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
def test_triton_kernel_matches_definition_in_half_precision(name, backend, dtype, several_tiles_per_program):
    shape = (3, 23, 2, 64) if dtype == torch.bfloat16 else (2, 9, 3, 24)
    assert_matches_definition(SIGNATURES[name][0], create_inputs(name, shape, dtype), backend)


@pytest.mark.parametrize(
    ("name", "backend"), list_cases("numba", "triton", names=["norm", "update from logits", "update"])
)
def test_kernel_matches_definition_with_zero_heads_and_saturated_gates(name, backend):
    inputs = create_inputs(name, (2, 5, 1, 100))
    inputs[0 if name == "norm" else 1][:, 3] = 0
    inputs[1 if name == "norm" else -4 if name == "update from logits" else -5] *= 200
    assert_matches_definition(SIGNATURES[name][0], inputs, backend)


@NEEDS_TRITON
@pytest.mark.parametrize("layout", LAYOUT_CASES)
def test_triton_token_shift_matches_definition(layout):
    x, mask, seq_idx, causal, grid, num_prefix = create_layout(layout, 22, torch.float32)  # Its quarters are unequal.
    last = torch.randn(3, 1, 22) if causal and grid is None and seq_idx is None else None
    shift = [last, mask, seq_idx, causal, grid, num_prefix]
    assert_matches_definition(lerp_tokens, [x, *shift, *torch.rand(2, 22)], mask=mask)


@NEEDS_TRITON
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [("causal", torch.bfloat16), ("causal, mask", torch.float32), ("grid, prefix, mask", torch.float16)],
    ids=str,
)
def test_triton_data_dependent_shift_matches_definition(layout, dtype, several_tiles_per_program):
    x, mask, seq_idx, causal, grid, num_prefix = create_layout(layout, 96, dtype)
    parameters = [torch.rand(96), torch.randn(96, 3 * 24) / 10, torch.randn(3, 24, 96) / 10, *torch.rand(3, 96)]
    shift = [torch.randn(3, 1, 96).to(dtype) if causal else None, mask, seq_idx, causal, grid, num_prefix]
    assert_matches_definition(ddlerp_tokens, [x, *shift, *(p.to(dtype) for p in parameters)], mask=mask)


@NEEDS_TRITON
@pytest.mark.parametrize("layout", LAYOUT_CASES)
def test_triton_window_ops_match_definitions(layout):
    x, mask, seq_idx, causal, grid, num_prefix = create_layout(layout, 20, torch.float32)
    grid_rank = 3 if "video" in layout or "packed" in layout else 2
    size = 3 if grid is not None and (grid_rank == 3 or not causal) else 5
    window, taps = (mask, seq_idx, grid, num_prefix, size, causal), torch.randn(20, count_taps(size, causal, grid_rank))
    assert_matches_definition(average_windows, [x, *window], mask=mask)
    assert_matches_definition(convolve_with_gelu, [x, taps, torch.randn(20), *window], mask=mask)


@NEEDS_TRITON
@pytest.mark.parametrize("rows", [(0, 7, 0), (3, 5, 0), (2, 6, 3)], ids=str)
def test_triton_causal_weight_matches_definition(rows):
    assert_matches_definition(expand_rows, [torch.randn(2, 28), *rows])


@NEEDS_TRITON
@pytest.mark.parametrize(("angle_rows", "pairs"), [(1, 11), (2, 2)])
def test_triton_rotary_matches_definition_on_strided_inputs(angle_rows, pairs):
    angles = 100 * torch.randn(angle_rows, 19, pairs)

    def rotate_slices(qkv, backend="reference"):
        return rotate_pairs(qkv[:, :, 0], qkv[:, :, 1], angles.to(qkv), backend=backend)

    qkv = torch.randn(2, 19, 3, 2, 22)
    actual = compute_results(rotate_slices, [qkv, "triton"], get_test_device("triton"))
    assert_close(actual, compute_results(rotate_slices, [qkv.double()], "cpu"), TOLERANCE[torch.float32])


def test_eager_call_uses_kernel_and_func_grad_uses_definition():
    inputs = [x.requires_grad_() for x in create_inputs("norm", (2, 3, 2, 64))]
    y = ops.normalize_and_gate(*inputs)
    assert y.grad_fn.name() == "KernelFunctionBackward"
    gradient = torch.func.grad(lambda *xs: ops.normalize_and_gate(*xs).sum())(*inputs)
    torch.testing.assert_close(gradient, torch.autograd.grad(y.sum(), inputs[0])[0])
