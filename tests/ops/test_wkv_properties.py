"""Seeded property tests over shapes, strides, decays and chunkings."""

import pytest
import torch
from wkv_cases import (
    KERNELS,
    OPS,
    TOLERANCE,
    assert_close,
    assert_matches_float64,
    get_test_device,
    is_interpreted,
    make_inputs,
)

hypothesis = pytest.importorskip("hypothesis")
given, settings, st = hypothesis.given, hypothesis.settings, hypothesis.strategies
pytestmark = [pytest.mark.parametrize("op", OPS), pytest.mark.parametrize("backend", ["torch", *KERNELS])]
STRENGTHS = st.sampled_from([0.01, 1.0, 30.0])


def create_size_strategy(backend):
    """(batch, length, heads, key_size, value_size)."""
    max_sizes = (1, 40, 1, 24, 24) if is_interpreted(backend) else (3, 70, 3, 70, 70)
    return st.tuples(*(st.integers(1, max_size) for max_size in max_sizes))


def create_settings(backend):
    return settings(max_examples=2 if is_interpreted(backend) else 25, deadline=None, derandomize=True, database=None)


def test_random_shapes_strides_and_decays_match_reference(op, backend):
    @create_settings(backend)
    @given(create_size_strategy(backend), STRENGTHS, st.booleans(), st.integers(0, 3))
    def check_example(sizes, strength, bidirectional, axis):
        torch.manual_seed(sum(sizes))
        inputs = make_inputs(op, *sizes, with_state=not bidirectional)
        inputs["log_w"] *= strength
        for name, x in inputs.items():
            inputs[name] = x.transpose(axis % x.dim(), -1).contiguous().transpose(axis % x.dim(), -1)
        assert_matches_float64(op, inputs, backend, bidirectional=bidirectional)

    check_example()


def test_random_chunk_boundaries_match_single_call(op, backend):
    @create_settings(backend)
    @given(create_size_strategy(backend), STRENGTHS, st.lists(st.integers(0, 70), max_size=4))
    def check_example(sizes, strength, boundaries):
        torch.manual_seed(sum(sizes))
        inputs = make_inputs(op, *sizes, with_state=False)
        inputs["log_w"] *= strength
        expected = OPS[op](**{name: x.double() for name, x in inputs.items()}, backend="reference")
        inputs, state, outputs = {name: x.to(get_test_device(backend)) for name, x in inputs.items()}, None, []
        for start, stop in zip([0, *sorted(boundaries)], [*sorted(boundaries), None], strict=True):
            chunk = {name: x[:, start:stop] if x.dim() > 2 else x for name, x in inputs.items()}
            y, state = OPS[op](**chunk, state=state, backend=backend)
            outputs.append(y)
        actual = {"y": torch.cat(outputs, dim=1).cpu(), "state": state.cpu()}
        assert_close(actual, dict(zip(actual, expected, strict=True)), TOLERANCE[torch.float32])

    check_example()
