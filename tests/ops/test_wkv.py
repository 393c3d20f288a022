"""Every back end against the float64 reference: outputs, final states and all gradients."""

import pytest
import torch
import torch.nn.functional as F
from wkv_cases import (
    BACKENDS,
    KERNELS,
    OPS,
    TOLERANCE,
    assert_close,
    assert_matches_float64,
    compute_results,
    get_small_sizes,
    get_test_device,
    make_inputs,
    parametrize_backends,
)

each_op = pytest.mark.parametrize("op", OPS)
each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_fast_backend = pytest.mark.parametrize("backend", ["torch", *KERNELS])
each_direction = pytest.mark.parametrize("bidirectional", [False, True], ids=["causal", "bidirectional"])


def select_tokens(inputs, index):
    """`inputs`, with the token axis of the per-token tensors indexed by `index`."""
    return {name: x[:, index] if x.dim() > 2 and name != "state" else x for name, x in inputs.items()}


def move_inputs(inputs, backend):
    return {name: x.to(get_test_device(backend)) for name, x in inputs.items()}


@parametrize_backends(op=OPS, length=[1, 15, 17, 197], bidirectional=[True, False])
def test_sequence_lengths_match_reference(op, backend, bidirectional, length):
    batch = 1 if length > 100 else 2
    inputs = make_inputs(op, batch=batch, length=length, heads=batch, with_state=not bidirectional)
    assert_matches_float64(op, inputs, backend, bidirectional=bidirectional)


@each_op
@each_backend
@pytest.mark.parametrize(
    ("key_size", "value_size"), [(1, 1), (8, 8), (48, 48), (64, 64), (100, 100), (16, 70), (33, 1)]
)
def test_head_sizes_match_reference(op, backend, key_size, value_size):
    sizes = {"batch": 1, "key_size": key_size, "value_size": value_size}
    if key_size >= 48:  # The smaller sizes cover the offsets between heads.
        sizes |= get_small_sizes(backend)
    assert_matches_float64(op, make_inputs(op, **sizes), backend)


@each_op
@each_backend
def test_stateless_call_matches_reference(op, backend):
    options = {} if op == "wkv4" else {"return_state": False}
    assert_matches_float64(op, make_inputs(op, with_state=False), backend, **options)


@parametrize_backends(op=OPS, dtype=[torch.float64, torch.float16, torch.bfloat16], bidirectional=[False, True])
def test_dtypes_match_reference(op, backend, bidirectional, dtype):
    if backend == "triton" and dtype == torch.float64:
        pytest.skip("the Triton kernels do not support float64")
    inputs = make_inputs(op, length=70, with_state=not bidirectional, **get_small_sizes(backend) or {"batch": 1})
    assert_matches_float64(op, inputs, backend, dtype, bidirectional=bidirectional)


@parametrize_backends(op=OPS, log_w=[0.0, -27.0, -400.0, -torch.inf], bidirectional=[False, True])
def test_extreme_decay_matches_reference(op, backend, bidirectional, log_w):
    inputs = make_inputs(op, length=40, with_state=not bidirectional, **get_small_sizes(backend))
    inputs["log_w"] = inputs["log_w"].masked_fill(torch.rand(inputs["log_w"].shape) < 0.3, log_w)
    assert_matches_float64(op, inputs, backend, bidirectional=bidirectional)


@each_backend
@each_direction
@pytest.mark.parametrize("offset", [-200.0, 200.0])
def test_wkv4_handles_keys_that_overflow_exp(backend, bidirectional, offset):
    inputs = make_inputs("wkv4", with_state=False)
    inputs["k"] = 8 * inputs["k"] + offset
    assert_matches_float64("wkv4", inputs, backend, bidirectional=bidirectional)


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_wkv7_with_repeated_keys_matches_reference(backend, dtype):
    inputs = make_inputs("wkv7", batch=1, length=70, heads=1)
    direction = F.normalize(torch.randn(16), dim=0).expand_as(inputs["a"])
    inputs |= {"a": -direction, "b": 0.95 * direction, "k": direction, "log_w": inputs["log_w"] / 100}
    assert_matches_float64("wkv7", inputs, backend, dtype)


@each_op
@each_backend
def test_chunked_calls_match_single_call(op, backend):
    inputs = move_inputs(make_inputs(op, length=37, **get_small_sizes(backend)), backend)
    inputs = {name: x.requires_grad_() for name, x in inputs.items()}

    def collect_results(y):
        gradients = torch.autograd.grad(y[:, 20:].square().sum(), list(inputs.values()))
        return dict(zip(inputs, gradients, strict=True)) | {"y": y}

    first, state = OPS[op](**select_tokens(inputs, slice(20)), backend=backend)
    second, _ = OPS[op](**select_tokens(inputs, slice(20, None)) | {"state": state}, backend=backend)
    expected = collect_results(OPS[op](**inputs, backend=backend)[0])
    assert_close(collect_results(torch.cat([first, second], dim=1)), expected, TOLERANCE[torch.float32])


@each_op
@each_backend
@each_direction
def test_masked_tokens_are_skipped(op, backend, bidirectional):
    inputs = make_inputs(op, batch=1, length=24, heads=1 if backend == "triton" else 2, with_state=not bidirectional)
    is_valid = torch.tensor([0] * 3 + [1] * 7 + [0] * 2 + [1] * 8 + [0] * 4).bool()
    expected_y, expected_state = OPS[op](
        **select_tokens(inputs, is_valid), backend="reference", bidirectional=bidirectional
    )
    for x in inputs.values():
        if x.dim() > 2 and x.shape[1] == 24:
            x[:, ~is_valid] = float("nan")
    results = assert_matches_float64(op, inputs, backend, mask=is_valid[None], bidirectional=bidirectional)
    torch.testing.assert_close(results["y"][:, is_valid], expected_y, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(results.get("final state"), expected_state, atol=1e-4, rtol=1e-4)
    assert not results["y"][:, ~is_valid].any()


@each_op
@each_fast_backend
def test_strided_inputs_match_reference(op, backend):
    inputs = move_inputs(make_inputs(op), backend)
    strided = {name: x.transpose(0, -1).contiguous().transpose(0, -1) for name, x in inputs.items()}
    gradients = []
    for leaves, leaf_backend in ((inputs, "reference"), (strided, backend)):
        y, state = OPS[op](**{name: x.requires_grad_() for name, x in leaves.items()}, backend=leaf_backend)
        (y.sum() + state.sum()).backward()
        gradients.append({name: x.grad for name, x in leaves.items()})
    assert_close(gradients[1], gradients[0], TOLERANCE[torch.float32])


@each_op
@each_fast_backend
@each_direction
def test_op_is_deterministic_and_does_not_mutate_inputs(op, backend, bidirectional):
    inputs = make_inputs(op, with_state=not bidirectional, **get_small_sizes(backend) or {"batch": 3})
    copies = {name: x.clone() for name, x in inputs.items()}
    first, second = (compute_results(op, inputs, backend, bidirectional=bidirectional) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert all(torch.equal(inputs[name], copies[name]) for name in inputs)


@each_op
@each_fast_backend
def test_compiled_equals_eager(op, backend):
    torch.compiler.reset()
    inputs = move_inputs(make_inputs(op, **get_small_sizes(backend)), backend)
    inputs = {name: x.requires_grad_() for name, x in inputs.items()}
    results = []
    for function in (OPS[op], torch.compile(OPS[op], fullgraph=True, dynamic=True, backend="aot_eager")):
        y, state = function(**inputs, backend=backend)
        results.append((y, state, *torch.autograd.grad(y.square().sum() + state.sum(), list(inputs.values()))))
    torch.testing.assert_close(results[1], results[0], atol=0, rtol=0)


@each_op
@each_backend
def test_empty_sequence_returns_initial_state(op, backend):
    inputs = move_inputs(make_inputs(op, length=0), backend)
    y, state = OPS[op](**inputs, backend=backend)
    assert y.shape == inputs["v"].shape
    assert torch.equal(state, inputs["state"])
