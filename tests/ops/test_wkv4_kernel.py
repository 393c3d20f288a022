"""The Triton kernel of wkv4: segments, the one-token configuration, and the number of binaries."""

from unittest import mock

import pytest
import torch
from wkv_cases import assert_matches_float64, compute_results, make_inputs, split_wkv4_segments

pytest.importorskip("triton")

from tokenmixers.ops.gpu import launch
from tokenmixers.ops.wkv4 import gpu


@pytest.fixture
def short_segments():
    with split_wkv4_segments():
        yield


@pytest.mark.parametrize("bidirectional", [False, True], ids=["causal", "bidirectional"])
def test_triton_segments_match_reference(bidirectional, short_segments):
    inputs = make_inputs("wkv4", batch=1, length=51, heads=1, key_size=8, with_state=not bidirectional)
    inputs["log_w"] /= 10  # Weak decay, so that the first segment affects the last.
    assert_matches_float64("wkv4", inputs, "triton", bidirectional=bidirectional)


@pytest.mark.parametrize("with_state", [pytest.param(False, marks=pytest.mark.slow), True])
def test_triton_masked_segments_handle_zero_decay_factor_and_equal_keys(with_state, short_segments):
    inputs = make_inputs("wkv4", batch=3, length=48, heads=1, with_state=with_state)
    inputs["log_w"][:2] = torch.tensor([-torch.inf, 0.0])
    inputs["k"][:, :, 1] = 1.0
    mask = torch.ones(3, 48, dtype=torch.bool)
    mask[0, :20] = mask[1, 14:35] = mask[2] = False
    assert_matches_float64("wkv4", inputs, "triton", mask=mask)


def test_triton_propagates_nan_key():
    inputs = make_inputs("wkv4", batch=1, length=3, heads=1)
    inputs["k"][0, 2, 5] = torch.nan
    assert compute_results("wkv4", inputs, "triton")["y"].isnan().nonzero().tolist() == [[0, 2, 5]]


@pytest.mark.parametrize("log_w", [-400.0, -torch.inf])
def test_triton_zero_decay_factor_has_zero_gradient(log_w):
    inputs = make_inputs("wkv4", batch=1, length=11, heads=1)
    inputs["log_w"][:4] = log_w
    assert compute_results("wkv4", inputs, "triton")["d log_w"].eq(0).tolist() == [True] * 4 + [False] * 12


def test_triton_single_masked_token_matches_reference():
    assert_matches_float64("wkv4", make_inputs("wkv4", length=1), "triton", mask=torch.tensor([[True], [False]]))


def record_launches(batch, length, channels):
    """The scan's launches in a training step on meta tensors."""
    with torch.device("meta"), mock.patch.object(launch, "launch") as spy:
        inputs = make_inputs("wkv4", batch, length, 1, channels, with_state=False)
        arguments = (*inputs.values(), None, None, False, True, None)
        config = gpu.get_config(*arguments)
        _, saved = gpu.forward(*arguments, save=True, config=config)
        gpu.backward(*arguments, saved=saved, d_outputs=[inputs["v"], None], config=config)
        assert saved.shape == gpu.allocate_saved(*arguments).shape
    return [call for call in spy.call_args_list if "SUMMARIZE" in call.kwargs]


def test_binary_count_is_bounded_over_shapes():
    shapes = [(1 + length % 17, length) for length in range(1, 50)] + [(1, 70_000), (70_000, 16)]
    calls = [call for shape in shapes for call in record_launches(*shape, 192)]
    variants = {(call.args[0], *call.kwargs.items()) for call in calls}
    assert len(variants) == 2 * 4  # For each pass: one token, one segment, and the two launches for several.


def test_long_sequence_launches_enough_programs_for_full_occupancy():
    program_counts = [call.args[1] for call in record_launches(1, 65_536, 256)]
    assert len(program_counts) == 4 and min(program_counts) >= 3 * 132
