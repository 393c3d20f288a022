"""The Triton kernels of wkv6 and wkv7: chunks, levels of decay, tiles and reduced-precision operands."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from wkv_cases import (
    OPS,
    TOLERANCE,
    assert_close,
    assert_matches_float64,
    compute_results,
    get_test_device,
    make_inputs,
)

pytest.importorskip("triton")

from tokenmixers.ops.gpu import launch
from tokenmixers.ops.matrix_scan import gpu

ARGUMENT_NAMES = ("r", "k", "v", "log_w", "u", "a", "b", "state")
each_op = pytest.mark.parametrize("op", ["eagle", "wkv6", "wkv7"])
each_recurrence = pytest.mark.parametrize("op", ["wkv6", "wkv7"])


def make_weak_decay_inputs(op, *sizes, **options):
    """Inputs whose chunks all take the path for weak decay, and whose first token still affects the last."""
    inputs = make_inputs(op, *sizes, **options)
    return inputs | {"log_w": -0.05 * torch.rand_like(inputs["log_w"])}


def get_arguments(inputs, bidirectional=False, return_state=False):
    return (*map(inputs.get, ARGUMENT_NAMES), None, bidirectional, return_state, None)


def record_launches(op, batch, length, heads=3, dtype=torch.bfloat16):
    """The launches of a training step on meta tensors."""
    with torch.device("meta"), mock.patch.object(launch, "launch") as spy:
        inputs = {name: x.to(dtype) for name, x in make_inputs(op, batch, length, heads, 64, with_state=False).items()}
        arguments = get_arguments(inputs)
        config = gpu.get_config(*arguments)
        _, saved = gpu.forward(*arguments, save=True, config=config)
        gpu.backward(*arguments, saved=saved, d_outputs=[inputs["v"]], config=config)
    return spy.call_args_list


@each_op
@pytest.mark.parametrize("bidirectional", [False, True], ids=["causal", "bidirectional"])
def test_weak_decay_across_padded_chunks_matches_reference(op, bidirectional):
    inputs = make_weak_decay_inputs(op, 2, 70, 2, with_state=not bidirectional)
    assert_matches_float64(op, inputs, "triton", mask=torch.rand(2, 70) > 0.2, bidirectional=bidirectional)


@each_recurrence
@pytest.mark.parametrize(("key_size", "value_size"), [(128, 130), (256, 20)])
def test_large_heads_with_mixed_decay_match_reference(op, key_size, value_size):
    inputs = make_weak_decay_inputs(op, 1, 66, 1, key_size, value_size)
    inputs["log_w"][:, 65, :, -1] = -60.0
    assert_matches_float64(op, inputs, "triton", torch.bfloat16)


def test_key_size_above_256_is_rejected():
    with pytest.raises(ValueError, match="at most 256, got 257"):
        compute_results("wkv6", make_inputs("wkv6", key_size=257), "triton")


@each_recurrence
@pytest.mark.parametrize(("with_state", "return_state"), list(itertools.product([False, True], repeat=2)))
def test_single_chunk_omits_unused_state_terms(op, with_state, return_state):
    inputs = make_weak_decay_inputs(op, 2, 9, 1, with_state=with_state)
    assert_matches_float64(op, inputs, "triton", return_state=return_state)


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [1, 70])
def test_inference_matches_reference_in_at_most_two_launches(op, dtype, length):
    inputs = make_weak_decay_inputs(op, 2, length, 2 if length == 1 else 1, 24, 40)
    inputs = {name: x.to(dtype) if x.dim() == 4 and name != "state" else x for name, x in inputs.items()}
    mask, device = torch.tensor([[True], [False]]).expand(2, length), get_test_device("triton")
    expected = OPS[op](**{name: x.double() for name, x in inputs.items()}, backend="reference", mask=mask)
    inputs = {name: x.to(device) for name, x in inputs.items()}
    if device == "cuda":  # The first call on a GPU also launches the probe.
        OPS[op](**inputs, backend="triton", mask=mask.to(device))
    with mock.patch.object(launch, "launch", wraps=launch.launch) as spy:
        y, state = OPS[op](**inputs, backend="triton", mask=mask.to(device))
    assert_close({"y": y.cpu(), "state": state.cpu()}, {"y": expected[0], "state": expected[1]}, TOLERANCE[dtype])
    assert spy.call_count == (1 if length == 1 else 2)


@each_op
@pytest.mark.parametrize("strength", [0.1, 30.0])
def test_bfloat16_decay_matches_reference(op, strength):
    """The interpreter gets operands rounded to bfloat16 and held in float32, so these are a GPU's errors."""
    inputs = make_inputs(op, batch=1, length=70, heads=1, key_size=64 if strength < 1 else 16)
    inputs["log_w"] = (strength * inputs["log_w"]).bfloat16()
    assert_matches_float64(op, inputs, "triton", torch.bfloat16)


@pytest.mark.parametrize(("op", "rounding_count"), [("wkv6", 2.6), ("wkv7", 6.5)])
def test_bfloat16_error_is_bounded_under_weak_decay(op, rounding_count):
    """Independent roundings add in variance. Uncorrected operands would cost 3.9 of them in wkv6, and 8.5 in wkv7."""
    inputs = make_inputs(op, batch=1, length=192, heads=1, key_size=64, with_state=False)
    inputs["log_w"] = -0.6 * torch.sigmoid(torch.randn_like(inputs["log_w"]) - 2)
    inputs = {name: x if name == "u" else x.bfloat16() for name, x in inputs.items()}
    actual = compute_results(op, inputs, "triton", return_state=False)
    expected = compute_results(op, {name: x.double() for name, x in inputs.items()}, "torch", return_state=False)
    rounding_error = (expected["y"].bfloat16() - expected["y"]).norm() / expected["y"].norm()
    for name, value in expected.items():
        assert (actual[name] - value).norm() / value.norm() <= rounding_count**0.5 * rounding_error, name


@pytest.mark.parametrize(("rate", "strong_channel_count"), [(0.3, 0), (0.7, 1), (0.9, 0), (0.9, 1)])
def test_bfloat16_error_is_bounded_for_identical_tokens(rate, strong_channel_count):
    """Every diagonal of the inverse then has the same rounding error. A bfloat16 inverse is too coarse for that."""
    r, k, v, noise = torch.randn(4, 1, 1, 1, 16).expand(4, 1, 128, 1, 16)
    key, log_w = F.normalize(k, dim=-1), -0.06 * torch.sigmoid(noise - 2)
    log_w[..., :strong_channel_count] = -1.0
    r = key + 0.5 * F.normalize(r, dim=-1)  # y is proportional to r . key, so that must not be near 0.
    inputs = {"r": r, "k": key, "v": v, "log_w": log_w, "a": -key, "b": rate * key}
    inputs = {name: x.bfloat16() for name, x in inputs.items()}
    actual = compute_results("wkv7", inputs, "triton")
    for name, expected in compute_results("wkv7", {name: x.double() for name, x in inputs.items()}, "torch").items():
        tolerance = {"y": 0.015, "d v": 0.015, "final state": 0.03}.get(name, 0.15)  # The other sums cancel more.
        assert (actual[name] - expected).norm() <= tolerance * expected.norm(), name


def test_bfloat16_with_repeated_keys_matches_reference():
    inputs = make_inputs("wkv7", batch=1, length=70, heads=1)
    direction = F.normalize(torch.randn(16), dim=0).expand_as(inputs["a"])
    inputs |= {"a": -direction, "b": 0.95 * direction, "k": direction, "log_w": inputs["log_w"] / 100}
    assert_matches_float64("wkv7", inputs, "triton", torch.bfloat16)


@each_recurrence
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_decay_near_weak_decay_threshold_matches_reference(op, dtype):
    limit = 24 if dtype == torch.float32 else 48
    inputs = make_inputs(op, batch=1, length=64, heads=1)
    inputs["log_w"] = torch.zeros_like(inputs["log_w"])
    inputs["log_w"][:, 3], inputs["log_w"][:, 35] = 0.1 - limit, -0.1 - limit
    inputs["v"] *= 100  # With a factor of exp(48), far outside the range of float16.
    assert_matches_float64(op, inputs, "triton", dtype)


@each_recurrence
def test_each_recursion_depth_matches_reference(op):
    inputs = make_inputs(op, batch=1, length=32, heads=5)
    inputs["log_w"][..., 0] = -torch.tensor([1.4, 2.9, 5.9, 11.9, 23.9])  # 16, 8, 4, 2 and 1 tokens stay above -24.
    assert_matches_float64(op, inputs, "triton")


@each_op
def test_zero_decay_factor_has_zero_gradient(op):
    """Rounding noise here would be multiplied by log_w on its way through a layer's -exp."""
    inputs = make_inputs(op, batch=1, length=40, heads=1)
    is_reset = torch.rand(inputs["log_w"].shape) < 0.3
    inputs["log_w"][is_reset] = -400.0
    assert not compute_results(op, inputs, "triton")["d log_w"][is_reset].any()


def test_float32_follows_the_tf32_setting(request):
    inputs = make_weak_decay_inputs("wkv7", 1, 40, 1)
    expected = compute_results("wkv7", {name: x.double() for name, x in inputs.items()}, "reference")
    assert_close(compute_results("wkv7", inputs, "triton"), expected, TOLERANCE[torch.float32])
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    actual = compute_results("wkv7", inputs, "triton")
    assert_close(actual, expected, TOLERANCE[torch.float16])
    assert (actual["y"] - expected["y"]).abs().max() > TOLERANCE[torch.float32] * expected["y"].abs().max()


@each_op
def test_multi_chunk_lengths_share_binaries(op):
    shapes = [(1 + length % 17, length) for length in range(65, 100)] + [(1, 70_000), (70_000, 128)]
    launches = [call for shape in shapes for call in record_launches(op, *shape)]
    constants = {(call.args[0], *call.kwargs.items()) for call in launches if call.args[0] is not gpu.scan_kernel}
    assert len(constants) == 2


@each_op
def test_long_sequence_launches_one_program_per_chunk(op):
    program_counts = [call.args[1] for call in record_launches(op, 1, 65_536, heads=4)]
    assert program_counts == [4096, 16, 16, 4096]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_allocate_saved_predicts_the_saved_tensor(dtype):
    for length, with_state, return_state in itertools.product([1, 16, 17, 32, 33, 64, 65, 200], *[[False, True]] * 2):
        with torch.device("meta"), mock.patch.object(launch, "launch"):
            inputs = make_inputs("wkv7", 3, length, 2, 48, 200, with_state)
            arguments = get_arguments({name: x.to(dtype) for name, x in inputs.items()}, length == 33, return_state)
            _, saved = gpu.forward(*arguments, save=True, config=gpu.get_config(*arguments))
            predicted = gpu.allocate_saved(*arguments)
        assert (predicted.shape, predicted.dtype) == (saved.shape, saved.dtype)


def test_allocate_saved_adds_no_guard_on_symbolic_sizes():
    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes):
        batch, length = shapes.create_unbacked_symint(), shapes.create_unbacked_symint()
        torch._check(length >= 1)
        x = torch.empty(batch, length, 2, 64)
        saved = gpu.allocate_saved(x, x, x, x, None, x, x, None, None, True, False, None)
    assert saved.shape[1].node.expr.free_symbols == {batch.node.expr, length.node.expr}
