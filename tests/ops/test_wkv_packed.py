"""Packed sequences in the WKV ops, compared with one float64 call for each sequence."""

import functools
import itertools

import pytest
import torch
from wkv_cases import (
    NEEDS_TRITON,
    OPS,
    PER_TOKEN,
    TOLERANCE,
    assert_close,
    compute_results,
    make_inputs,
    split_wkv4_segments,
)

from tokenmixers.errors import UsageError
from tokenmixers.ops import verification
from tokenmixers.ops.matrix_scan import chunked

# Boundaries fall inside chunks and between them, and a sequence covers a whole chunk of 32 tokens.
LENGTHS = [[5, 1, 1, 9, 16, 35, 3], [69, 1]]
each_recurrence = pytest.mark.parametrize("op", ["wkv4", "wkv6", "wkv7"])
each_cpu_backend = pytest.mark.parametrize("backend", ["reference", "torch", "numba"])
each_direction = pytest.mark.parametrize("bidirectional", [False, True], ids=["causal", "bidirectional"])


def make_seq_idx(lengths):
    """Raw ids, which are negative and recur in a row."""
    return torch.stack([(torch.arange(len(row)) % 2 - 5).repeat_interleave(torch.tensor(row)) for row in lengths])


def make_packed_inputs(op, lengths, heads=1, **options):
    """The decay is weak, so that a missing reset changes the results."""
    inputs = make_inputs(op, len(lengths), sum(lengths[0]), heads, **options)
    return inputs | {"log_w": inputs["log_w"] / 10}


def run_separately(op, lengths, backend, mask=None, bidirectional=False, state=None, **inputs):
    rows, final_states = [], []
    for n, row in enumerate(lengths):
        outputs = []
        for start, stop in itertools.pairwise([0, *itertools.accumulate(row)]):
            tokens = (slice(n, n + 1), slice(start, stop))
            y, final_state = OPS[op](
                **{name: x[tokens] if x.dim() > 2 else x for name, x in inputs.items()},
                state=state[n : n + 1] if state is not None and start == 0 else None,
                mask=None if mask is None else mask[tokens],
                bidirectional=bidirectional,
                backend=backend,
            )
            outputs.append(y)
        rows.append(torch.cat(outputs, dim=1))
        final_states.append(final_state)
    return torch.cat(rows), None if bidirectional else torch.cat(final_states)


def assert_matches_separate_calls(op, inputs, lengths, backend, function=None, **options):
    seq_idx = make_seq_idx(lengths)
    if "mask" in options:
        seq_idx = seq_idx.masked_fill(~options["mask"], 99)
    actual = compute_results(function or op, inputs, backend, seq_idx=seq_idx, **options)
    float64_inputs = {name: x.double() for name, x in inputs.items()}
    expected = compute_results(functools.partial(run_separately, op, lengths), float64_inputs, "reference", **options)
    assert_close(actual, expected, TOLERANCE[inputs["v"].dtype])


@each_direction
@pytest.mark.parametrize("op", OPS)
@each_cpu_backend
def test_packed_sequences_match_separate_calls(backend, op, bidirectional):
    inputs = make_packed_inputs(op, LENGTHS, heads=3, with_state=not bidirectional)
    assert_matches_separate_calls(op, inputs, LENGTHS, backend, bidirectional=bidirectional)


@each_direction
@each_recurrence
@each_cpu_backend
def test_ids_on_padding_are_ignored(backend, op, bidirectional):
    lengths, mask = [[9, 3, 4], [4, 12]], torch.ones(2, 16, dtype=torch.bool)
    mask[0, [0, 1, 4, 7, 8, 15]] = mask[1, [3, 10]] = False
    inputs = make_packed_inputs(op, lengths, with_state=not bidirectional)
    assert_matches_separate_calls(op, inputs, lengths, backend, mask=mask, bidirectional=bidirectional)


@NEEDS_TRITON
@pytest.mark.parametrize(
    ("op", "bidirectional", "dtype"),
    [
        ("wkv6", True, torch.float32),
        ("wkv7", False, torch.float32),
        pytest.param("wkv7", True, torch.float32, marks=pytest.mark.slow),
        pytest.param("wkv7", False, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("eagle", False, torch.bfloat16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_triton_resets_under_weak_and_strong_decay(op, bidirectional, dtype):
    lengths, mask = [[5, 1, 26, 8, 27, 3]], torch.ones(1, 70, dtype=torch.bool)
    mask[0, [0, 12, 30, 31, 69]] = False
    inputs = make_inputs(op, 1, 70, 1, with_state=not bidirectional)
    inputs["log_w"] = -0.05 * torch.rand_like(inputs["log_w"])
    if op != "eagle":
        inputs["log_w"][:, 66, :, 0] = -60.0
    inputs = {name: x.to(dtype) if name in PER_TOKEN else x for name, x in inputs.items()}
    assert_matches_separate_calls(op, inputs, lengths, "triton", mask=mask, bidirectional=bidirectional)


@NEEDS_TRITON
@pytest.mark.parametrize("bidirectional", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_triton_wkv4_resets_within_and_between_segments(bidirectional):
    lengths, mask = [[3, 13, 21, 1, 10]], torch.ones(1, 48, dtype=torch.bool)
    mask[0, 6:16] = False
    inputs = make_packed_inputs("wkv4", lengths, with_state=not bidirectional)
    with split_wkv4_segments():
        assert_matches_separate_calls("wkv4", inputs, lengths, "triton", mask=mask, bidirectional=bidirectional)


@pytest.mark.parametrize("op", ["wkv6", "wkv7"])
def test_portable_form_resets_across_recomputed_segments(op, monkeypatch):
    monkeypatch.setattr(chunked, "MAX_SEGMENT_VALUES", 1)
    monkeypatch.setattr(chunked, "MIN_RECOMPUTED_VALUES", 1)
    assert_matches_separate_calls(op, make_packed_inputs(op, LENGTHS), LENGTHS, "torch")


@pytest.mark.parametrize(
    ("backend", "op", "bidirectional"),
    [
        *itertools.product(["reference", "numba"], ["wkv4", "wkv6", "wkv7"], [False, True]),
        pytest.param("triton", "wkv4", True, marks=[NEEDS_TRITON, pytest.mark.slow]),
    ],
)
def test_nan_does_not_reach_other_sequences(backend, op, bidirectional):
    lengths, is_middle = [[2, 3, 3]], torch.tensor([0, 0, 1, 1, 1, 0, 0, 0]).bool()
    inputs, seq_idx = make_packed_inputs(op, lengths, with_state=False), make_seq_idx(lengths)
    expected = compute_results(op, inputs, backend, seq_idx=seq_idx, bidirectional=bidirectional)
    per_token_names = [name for name, x in inputs.items() if x.dim() > 2]
    for name in per_token_names:
        inputs[name][:, is_middle] = torch.nan
    actual = compute_results(op, inputs, backend, seq_idx=seq_idx, bidirectional=bidirectional)
    assert actual["y"][:, is_middle].isnan().all()
    for name in ["y", *(f"d {name}" for name in per_token_names)]:
        torch.testing.assert_close(actual[name][:, ~is_middle], expected[name][:, ~is_middle])


@pytest.mark.parametrize("op", ["wkv4", "wkv7"])
def test_compiled_op_resets_state(op):
    torch.compiler.reset()
    function = torch.compile(OPS[op], fullgraph=True, backend="aot_eager")
    assert_matches_separate_calls(op, make_packed_inputs(op, LENGTHS), LENGTHS, "numba", function)


@pytest.mark.parametrize("op", ["wkv4", "wkv6"])
def test_exported_op_takes_seq_idx_as_an_input(op):
    class Layer(torch.nn.Module):
        def forward(self, inputs, seq_idx):
            return OPS[op](**inputs, seq_idx=seq_idx)

    inputs = make_packed_inputs(op, LENGTHS)
    program = torch.export.export(Layer(), (inputs, make_seq_idx([[70], [70]]))).module()
    assert_matches_separate_calls(
        op, inputs, LENGTHS, "numba", lambda backend, seq_idx, **leaves: program(leaves, seq_idx)
    )


@each_recurrence
def test_wrong_seq_idx_shape_is_rejected(op):
    with pytest.raises(UsageError, match=r"seq_idx must be .* \(2, 19\), got torch.int64 of shape \(19,\)"):
        OPS[op](**make_inputs(op), seq_idx=torch.arange(19))


def test_probe_has_short_sequences_and_one_longer_than_two_chunks():
    for row in verification.ProbeSampler(4096).sample_seq_idx(2):
        lengths = row.unique_consecutive(return_counts=True)[1]
        assert lengths.min() < 8 and lengths.max() > 128
