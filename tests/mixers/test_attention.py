"""Attention's options, packed sequences and video grids, against a definition that takes one sequence at a time."""

import itertools

import pytest
import torch
from mixer_cases import DEVICE, for_each_direction, perturb_weights

from tokenmixers import UsageError, create_mixer
from tokenmixers.mixers import attention
from tokenmixers.mixers.layers import cache, packed_attention, sliding_window
from tokenmixers.ops.rotary import rotate_pairs
from tokenmixers.utils.torch_private import TorchDispatchMode, tree_leaves

DIM, HEAD_SIZE, BASE = 32, 8, 50.0
OPTIONS = {"head_size": HEAD_SIZE, "num_kv_heads": 2, "qk_norm": True, "rotary": True, "rotary_base": BASE}


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    monkeypatch.setattr(sliding_window, "BLOCK_SIZE_MULTIPLE", 3)
    monkeypatch.setattr(cache, "MIN_SHARED_ELEMENTS", 1)
    monkeypatch.setattr(attention, "MIN_PACKED_TOKENS", 16)
    monkeypatch.setattr(packed_attention, "CPU_CALL_COST", 100 * DIM)


def create_attention(causal=True, window=None):
    return perturb_weights(create_mixer("attention", DIM, causal, window=window, **OPTIONS)).double()


def sample_tokens(batch, length):
    return torch.randn(batch, length, DIM, dtype=torch.float64, requires_grad=True)


def sample_mask(length):
    """Scattered padding, long left padding with a masked prefix, and a sample that is all padding."""
    mask = torch.rand(3, length) < 0.7
    mask[1, : length // 2], mask[2] = False, False
    return mask


def rotate_by_definition(x, coordinates):
    """x (T, H, N) as complex numbers, times the phases of coordinates (T, axes)."""
    pair_count = HEAD_SIZE // (2 * coordinates.shape[1])
    angles = (coordinates[..., None] / BASE ** (torch.arange(pair_count).double() / pair_count)).flatten(1)
    real, imag, rest = x.tensor_split([angles.shape[1], 2 * angles.shape[1]], dim=2)
    rotated = torch.complex(real, imag) * (1j * angles[:, None]).exp()
    return torch.cat([rotated.real, rotated.imag, rest], dim=2)


def attend_by_definition(mixer, x, is_valid, grid=None, num_prefix=0):
    """The outputs of the valid tokens of one sequence x (T, C)."""
    coordinates = torch.arange(int(is_valid.sum()))[:, None]
    if grid is not None:
        cells = [(0,) * len(grid)] * num_prefix + list(itertools.product(*map(range, grid)))
        coordinates, num_prefix = torch.tensor(cells)[is_valid], int(is_valid[:num_prefix].sum())
    q, k, v = mixer.qkv(x[is_valid]).unflatten(1, (8, HEAD_SIZE)).split([4, 2, 2], dim=1)
    q, k = (
        rotate_by_definition(y * norm.weight / (y.square().mean(2, keepdim=True) + 1e-6).sqrt(), coordinates)
        for y, norm in ((q, mixer.q_norm), (k, mixer.k_norm))
    )
    is_visible = torch.tensor([
        [(j <= i or not mixer.causal) and (abs(i - j) < (mixer.window or len(q)) or min(i, j) < num_prefix)
         for j in range(len(q))]
        for i in range(len(q))
    ])  # fmt: skip
    scores = torch.einsum("ihn,jhn->hij", q, k[:, [0, 0, 1, 1]]) / HEAD_SIZE**0.5
    weights = scores.masked_fill(~is_visible, -torch.inf).softmax(2)
    return mixer.proj(torch.einsum("hij,jhn->ihn", weights, v[:, [0, 0, 1, 1]]).flatten(1))


def compute_expected(mixer, x, mask, lengths=None, **layout):
    """The outputs of all valid tokens. `lengths` divides the flattened batch into sequences, by default its rows."""
    lengths = lengths or x.shape[1]
    sequences = zip(x.flatten(0, 1).split(lengths), mask.flatten().split(lengths), strict=True)
    return torch.cat([attend_by_definition(mixer, part, valid, **layout) for part, valid in sequences if valid.any()])


def assert_same_with_gradients(actual, expected, x, mixer):
    results = [
        (y, torch.autograd.grad(y.sin().sum(), [x, *mixer.parameters()], retain_graph=True)) for y in (actual, expected)
    ]
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


LAYOUTS = {
    "sequence": {},
    "prefixed sequence": {"num_prefix": 4},
    "image": {"grid": (5, 8), "num_prefix": 2},
    "video": {"grid": (3, 2, 7)},
    "prefixed video": {"grid": (5, 4, 2), "num_prefix": 2},
}
for_each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@for_each_direction
@for_each_layout
@pytest.mark.parametrize("window", [None, 1, 5, 35])
def test_forward_matches_definition(causal, layout, window):
    mixer, x, mask = create_attention(causal, window), sample_tokens(3, 42), sample_mask(42)
    assert_same_with_gradients(mixer(x, mask, **layout)[mask], compute_expected(mixer, x, mask, **layout), x, mixer)
    expected = compute_expected(mixer, x, torch.ones_like(mask), **layout)
    assert_same_with_gradients(mixer(x, **layout).flatten(0, 1), expected, x, mixer)


@for_each_layout
@pytest.mark.parametrize("window", [None, 1, 5])
@pytest.mark.parametrize("masked_chunks", [(), range(9), (2, 5)], ids=["no mask", "mask", "mask on some chunks"])
def test_stream_matches_definition(layout, window, masked_chunks):
    mixer, x, mask = create_attention(True, window), sample_tokens(3, 42), sample_mask(42)
    sizes = [1, 2, 6, 1, 1, 17, 1, 12, 1]
    chunk_masks = [part if i in masked_chunks else part.fill_(True) for i, part in enumerate(mask.split(sizes, dim=1))]

    def stream_in_chunks():
        state, outputs = None, []
        for index, chunk in enumerate(x.split(sizes, dim=1)):
            y, state = mixer.stream(chunk, state, mask=chunk_masks[index] if index in masked_chunks else None, **layout)
            assert window is None or state["keys"].shape[2] < window + layout.get("num_prefix", 0)
            outputs.append(y)
        return torch.cat(outputs, dim=1)[mask]

    expected = compute_expected(mixer, x, mask, **layout)
    assert_same_with_gradients(stream_in_chunks(), expected, x, mixer)
    with torch.no_grad():
        torch.testing.assert_close(stream_in_chunks(), expected)


@pytest.mark.parametrize("past_length", [3, 9])
def test_traced_step_returns_the_eager_state(past_length):
    mixer, x, mask = create_attention(window=5), sample_tokens(3, 1), sample_mask(past_length)
    state = mixer.stream(sample_tokens(3, past_length), mask=mask, num_prefix=1)[1]
    with ElementCounter():  # A dispatch mode selects the code path of tracing.
        actual = mixer.stream(x, state, num_prefix=1)
    torch.testing.assert_close(actual, mixer.stream(x, state, num_prefix=1))


@torch.no_grad()
def test_window_cache_has_bounded_memory_and_is_rarely_copied():
    mixer, x = create_attention(window=41), sample_tokens(2, 260)
    state, outputs, addresses = mixer.stream(x[:, :200])[1], [], []
    for token in x[:, 200:].split(1, dim=1):
        assert all(leaf.untyped_storage().nbytes() <= 2 * leaf.nbytes for leaf in state.values())
        y, state = mixer.stream(token, state)
        outputs.append(y)
        addresses.append(torch._C._data_address(state["keys"]))
    assert state["keys"].shape == (2, 2, 40, HEAD_SIZE)
    assert len(list(itertools.groupby(addresses))) == 6  # A buffer of 51 tokens serves 11 steps.
    torch.testing.assert_close(torch.cat(outputs, dim=1), mixer(x)[:, 200:])


@torch.no_grad()
def test_window_outputs_are_accurate_at_large_positions():
    mixer, x = create_attention(window=4).float(), sample_tokens(1, 12).float()
    state = mixer.stream(x[:, :1])[1]
    y = mixer.stream(x, state | {"position": state["position"] + 10**8})[0]
    torch.testing.assert_close(y[:, 3:], mixer(x)[:, 3:])


class ElementCounter(TorchDispatchMode):
    """Adds up the element counts of all ops' inputs and outputs."""

    element_count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            leaves = tree_leaves((args, kwargs, result))
            self.element_count += sum(x.numel() for x in leaves if isinstance(x, torch.Tensor))
        return result


@for_each_direction
@pytest.mark.parametrize("is_masked", [False, True])
def test_window_work_is_linear_in_length(causal, is_masked):
    def count_elements(length):
        with torch.device("meta"), ElementCounter() as counter:
            mask = torch.ones(1, length, dtype=torch.bool) if is_masked else None
            create_attention(causal, 64)(sample_tokens(1, length), mask, num_prefix=2).sum().backward()
        return counter.element_count

    assert count_elements(40_000) < 10.1 * count_elements(4_000)


PACKINGS = {
    "few long": [25, 1, 14, 40, 19, 21],
    "many short": [3, 1, 2, 5, 1, 4, 2, 2] * 4 + [4, 31, 5],
    "equal": [8] * 15,
}


@for_each_direction
@pytest.mark.parametrize("lengths", PACKINGS.values(), ids=PACKINGS)
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("reads_lengths", [True, False])
def test_packed_sequences_match_definition(causal, lengths, window, reads_lengths, monkeypatch):
    monkeypatch.setattr(packed_attention, "is_capturing", lambda x: not reads_lengths)
    mixer, x, mask = create_attention(causal, window), sample_tokens(3, 40), sample_mask(40)
    seq_idx = torch.repeat_interleave(torch.tensor(lengths)).view(3, 40)
    expected = compute_expected(mixer, x, mask, lengths)
    assert_same_with_gradients(mixer(x, mask, seq_idx=seq_idx)[mask], expected, x, mixer)
    expected = compute_expected(mixer, x, torch.ones_like(mask), lengths)
    assert_same_with_gradients(mixer(x, seq_idx=seq_idx).flatten(0, 1), expected, x, mixer)
    assert not mixer(x, torch.zeros_like(mask), seq_idx=seq_idx).any()


@for_each_direction
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("reads_lengths", [True, False])
def test_nan_stays_in_its_sequence(causal, window, reads_lengths, monkeypatch):
    monkeypatch.setattr(packed_attention, "is_capturing", lambda x: not reads_lengths)
    mixer, x = create_attention(causal, window), sample_tokens(3, 40)
    seq_idx = torch.repeat_interleave(torch.tensor(PACKINGS["many short"])).view(3, 40)
    is_clean = (seq_idx != 0) & (seq_idx != 5)
    y = mixer(x + torch.where(is_clean, 0.0, torch.nan)[..., None], seq_idx=seq_idx)
    assert y[~is_clean].isnan().all()
    actual, expected = (
        (z[is_clean], torch.autograd.grad(z[is_clean].sin().sum(), x)[0][is_clean])
        for z in (y, mixer(x, seq_idx=seq_idx))
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("lengths", "max_call_count"), [([300, 20, 200, 80], 4), (list(range(1, 25)) * 20, 24)])
def test_packed_sequences_compute_few_extra_scores_in_few_calls(lengths, max_call_count, monkeypatch):
    score_counts, original = [], torch.nn.functional.scaled_dot_product_attention

    def count_scores(q, k, *args, **kwargs):
        score_counts.append(q.shape[:3].numel() * k.shape[2] // 4)
        return original(q, k, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", count_scores)
    create_attention()(sample_tokens(1, sum(lengths)), seq_idx=torch.repeat_interleave(torch.tensor(lengths))[None])
    assert len(score_counts) <= max_call_count
    assert sum(score_counts) <= 1.05 * sum(length**2 for length in lengths)


def test_exported_program_accepts_other_lengths_and_boundaries():
    def sample_arguments(length):
        seq_idx = (torch.rand(3, length) < 0.1).cumsum(1)
        return {"x": sample_tokens(3, length).detach(), "mask": sample_mask(length), "seq_idx": seq_idx}

    mixer, example, length = create_attention(True, 3), sample_arguments(20), torch.export.Dim("length", min=3)
    program = torch.export.export(mixer, (), example, dynamic_shapes={name: {1: length} for name in example}).module()
    for arguments in map(sample_arguments, (3, 50)):
        torch.testing.assert_close(program(**arguments), mixer(**arguments))


def test_compiled_packed_window_matches_eager():
    mixer, x, mask = create_attention(False, 3), sample_tokens(3, 40), sample_mask(40)
    seq_idx = (torch.rand(3, 40) < 0.1).cumsum(1)
    y = torch.compile(mixer, fullgraph=True, backend="eager")(x, mask, seq_idx=seq_idx)
    assert_same_with_gradients(y, mixer(x, mask, seq_idx=seq_idx), x, mixer)


def test_triton_rotary_matches_definition_with_grouped_heads():
    pytest.importorskip("triton")
    qk, angles = torch.randn(2, 5, 3, 10, device=DEVICE, requires_grad=True), torch.randn(2, 5, 4, device=DEVICE)
    results = []
    for backend in ("triton", "reference"):
        y = torch.cat(rotate_pairs(qk[:, :, :2], qk[:, :, 2:], angles, backend=backend), dim=2)
        results.append((y, torch.autograd.grad(y.sin().sum(), qk)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 4, "num_kv_heads": 3}, "num_kv_heads=3 does not divide num_heads=4"),
        ({"num_kv_heads": 0}, "num_kv_heads .* got 0"),
        ({"window": 0}, "window .* got 0"),
        ({"window": (3, 3)}, r"window .* got \(3, 3\)"),
        ({"qk_norm": "False"}, "qk_norm"),
        ({"rotary": True, "rotary_base": -1}, "rotary_base .* got -1"),
        ({"rotary_base": 100}, "rotary_base=100 has no effect without rotary=True"),
        ({"rotary": True, "head_size": 4}, r"grid=\(2, 2, 2\) needs a head size of at least 6, got 4"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        create_mixer("attention", DIM, **options)(torch.zeros(1, 8, DIM), grid=(2, 2, 2))
