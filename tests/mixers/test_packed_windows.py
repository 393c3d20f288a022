"""Packed sequences in the windows, the token shift and the RWKV language model."""

import pytest
import torch
from mixer_cases import RWKV_NAMES, create_perturbed_layer, for_each_direction, perturb_weights
from torch.testing import assert_close

from tokenmixers import UsageError
from tokenmixers.integrations.rwkv import create_rwkv
from tokenmixers.mixers.layers.window import sum_packed_windows
from tokenmixers.ops.sequence_ids import normalize_seq_idx

NAMES = ["pooling", "cnn", "channel_mix", *RWKV_NAMES]
SEQ_IDX = torch.tensor([[7, 7, 7, 7, 7, 7, 2, 7, 7, 3, 3, 3, 3, 3], [3] * 14, [0, 0, 0, 0, *[1] * 8, 2, 2]])
MASK = torch.tensor([[1, 1, 0, 0, 1, 1, 1, 1, 0, 0, 1, 1, 0, 1], [0, *[1] * 11, 0, 0], [0] * 14]).bool()
for_each_mask = pytest.mark.parametrize("mask", [None, MASK], ids=["unmasked", "masked"])


def apply_to_each_sequence(function, x, mask):
    """The outputs of all valid tokens, from one call for each sequence."""
    outputs = []
    for row, ids, is_valid in zip(x, SEQ_IDX, torch.ones_like(MASK) if mask is None else mask, strict=True):
        lengths = ids[is_valid].unique_consecutive(return_counts=True)[1].tolist()
        outputs += [function(sequence[None])[0] for sequence in row[is_valid].split(lengths)]
    return torch.cat(outputs)


def select_valid_tokens(y, mask):
    return y.flatten(0, 1) if mask is None else y[mask]


@for_each_mask
@for_each_direction
@pytest.mark.parametrize("name", NAMES)
def test_packed_layer_matches_separate_sequences(name, causal, mask):
    dim = 32 if name in RWKV_NAMES else 31  # 31 has unequal halves, and does not fill a vector.
    layer = create_perturbed_layer(name, dim, causal, **({"kernel_size": 5} if name in ("pooling", "cnn") else {}))
    assert layer.capabilities.packs
    x = torch.randn(3, 14, dim, requires_grad=True)
    y, expected = select_valid_tokens(layer(x, mask, seq_idx=SEQ_IDX), mask), apply_to_each_sequence(layer, x, mask)
    assert_close(y, expected, rtol=1e-4, atol=1e-4)
    dy, leaves = torch.randn_like(y), [x, *layer.parameters()]
    gradients = zip(torch.autograd.grad(y, leaves, dy), torch.autograd.grad(expected, leaves, dy), strict=True)
    for gradient, expected_gradient in gradients:
        assert (gradient - expected_gradient).norm() <= 1e-4 * expected_gradient.norm()


@for_each_direction
@pytest.mark.parametrize("name", NAMES)
def test_nan_stays_in_its_sequence(name, causal):
    layer, is_finite = create_perturbed_layer(name, 32, causal), (SEQ_IDX == 7) | (SEQ_IDX == 0)
    x = torch.randn(3, 14, 32).masked_fill(~is_finite[..., None], torch.nan).requires_grad_()
    y = layer(x, seq_idx=SEQ_IDX)[is_finite]
    assert y.isfinite().all() and torch.autograd.grad(y.sum(), x)[0][is_finite].isfinite().all()


@for_each_mask
@pytest.mark.parametrize(("center", "dtype"), [(2, torch.float32), (4, torch.bfloat16)], ids=str)
def test_numba_packed_window_matches_definition(center, dtype, mask, two_threads):
    """The rows are repeated until each thread has work."""
    x, dy = torch.randn(2, 30, 14, 70).to(dtype)
    inputs, mask = (
        (x.requires_grad_(), torch.randn(5, 70, requires_grad=True)),
        None if mask is None else mask.repeat(10, 1),
    )
    results = []
    for backend in ("numba", "reference"):
        y = sum_packed_windows(
            *inputs, mask, normalize_seq_idx(SEQ_IDX.repeat(10, 1), mask, x), center, backend=backend
        )
        results.append([y, *torch.autograd.grad(y, inputs, dy)])
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - expected).norm() <= 8 * torch.finfo(actual.dtype).eps * expected.norm()


@for_each_direction
@pytest.mark.parametrize("name", NAMES)
def test_packed_layer_reads_no_value_on_the_host(name, causal):
    """Reading a value of a meta tensor raises."""
    layer, x = create_perturbed_layer(name, 32, causal).to("meta"), torch.empty(3, 14, 32, device="meta")
    layer(x, MASK.to("meta"), seq_idx=SEQ_IDX.to("meta")).sum().backward()


@pytest.mark.parametrize(("version", "mask"), [(4, None), (6, None), (7, MASK)], ids=["rwkv4", "finch", "goose-masked"])
def test_language_model_gives_each_text_its_own_logits(version, mask):
    model, tokens = perturb_weights(create_rwkv(version, vocab_size=20, dim=32, depth=2)), torch.randint(20, (3, 14))
    logits = select_valid_tokens(model(tokens, mask, seq_idx=SEQ_IDX), mask)
    assert_close(logits, apply_to_each_sequence(model, tokens, mask), rtol=1e-4, atol=1e-4)
    with pytest.raises(UsageError, match=r"seq_idx.*\(3, 13\)"):
        model(tokens, seq_idx=SEQ_IDX[:, 1:])
