import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from tokenmixers import create_stack, list_mixers, register_mixer
from tokenmixers.errors import UsageError
from tokenmixers.integrations.thinking import ThinkingStates, blocks, schedule
from tokenmixers.integrations.thinking import model as thinking_model
from tokenmixers.mixers.attention import Attention
from tokenmixers.mixers.base import Capabilities

DIM, CHUNK, VOCABULARY, EOS, MAX_THOUGHT = 16, 3, 5, 1, 4
TOLERANCES = {"atol": 2e-4, "rtol": 2e-4}
STACKS = {
    "attention": (["attention"], {"rotary": True}),
    "goose": (["goose"], {"channel_mix": "goose"}),
    "hybrid": (["goose", "attention", "goose"], {}),
    "non_streaming": (["goose", "non_streaming", "goose"], {"rotary": True}),
}


@pytest.fixture(autouse=True)
def _non_streaming_mixer(isolated_registry):
    @register_mixer("non_streaming")
    class NonStreamingAttention(Attention):
        capabilities = Capabilities()


def create_inputs(batch=3, length=23):
    return torch.randn(batch, length, DIM)


@torch.no_grad()
def create_model(stack_name="attention", x=None, empty_fraction=0.6, **options):
    """With perturbed weights, and about `empty_fraction` of the thoughts on x empty."""
    names, stack_options = STACKS.get(stack_name, ([stack_name], {}))
    options = {"layer_in": 1, "layer_out": 2} | options
    stack = create_stack(names, DIM, 3, max_len=64, **stack_options)
    model = ThinkingStates(stack, VOCABULARY, EOS, CHUNK, max_thought=MAX_THOUGHT, **options).eval()
    for parameter in model.parameters():
        parameter.add_(0.15 * torch.randn_like(parameter))
    model.thinker.positions.mul_(0.1)
    model.thinker.embedding.weight.mul_(0.1)
    if x is not None:
        for _ in range(2):
            first = model(x, model.stream(x).thoughts).thought_logits[:, :, 0]
            margin = first[..., torch.arange(VOCABULARY) != EOS].amax(-1) - first[..., EOS]
            model.thinker.head.bias[EOS] += margin.quantile(empty_fraction) + 0.01
    return model


def force_thoughts(model, empty):
    with torch.no_grad():
        model.thinker.head.bias[EOS] = 1e3 if empty else -1e3
    return model


def run_reference(model, x):
    """The definition, without a cache: the combined prefix is recomputed for each chunk."""
    states, thoughts = torch.zeros_like(x), []
    for end in range(CHUNK, x.shape[1] + CHUNK, CHUNK):
        y, carry = x[:, :end], {}
        for index, block in enumerate(model.stack.blocks):
            y = block(y + states[:, :end] if index == model.layer_in else y, carry=carry)
            if index + 1 == model.layer_out and end <= x.shape[1]:
                thoughts.append(model.thinker.generate(y[:, -CHUNK:], torch.ones(len(x), dtype=torch.bool)))
        if end < x.shape[1]:
            states[:, end : end + CHUNK] = model.compressor(thoughts[-1])[:, : x.shape[1] - end]
    return y, torch.stack(thoughts, dim=1)


def record_pass_lengths(model):
    """Returns a list that receives the length of each pass through the first block."""
    lengths = []
    model.stack.blocks[0].norm1.register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    return lengths


@pytest.mark.parametrize("stack_name", dict.fromkeys([*list_mixers(), *STACKS]))
@torch.no_grad()
def test_forward_and_prefill_match_stream(stack_name):
    x = create_inputs()
    model = create_model(stack_name, x)
    streamed, prefilled = model.stream(x), model.prefill(x)
    assert 0.1 < (streamed.thoughts[..., 0] == EOS).float().mean() < 0.9
    assert_close(model(x, streamed.thoughts).y, streamed.y, **TOLERANCES)
    assert_close(prefilled, streamed, **TOLERANCES)


@pytest.mark.parametrize("layers", [(0, 3), (0, 1), (1, 2), (2, 3)])
@torch.no_grad()
def test_stream_matches_reference(layers):
    x = create_inputs()
    model = create_model("hybrid", x, layer_in=layers[0], layer_out=layers[1])
    streamed = model.stream(x)
    assert_close((streamed.y, streamed.thoughts), run_reference(model, x), **TOLERANCES)
    assert streamed.counts.tolist() == [7] * 3


@pytest.mark.parametrize("stack_name", STACKS)
@torch.no_grad()
def test_zero_state_matches_unwrapped_stack(stack_name):
    model, x = create_model(stack_name), create_inputs()
    stack_output = model.stack(x)
    y = model.stream(x).y
    assert_close(y[:, :CHUNK], stack_output[:, :CHUNK], **TOLERANCES)
    assert (y - stack_output)[:, CHUNK:].abs().amax(2).min() > 0.01

    untrained = ThinkingStates(model.stack, VOCABULARY, EOS, CHUNK, layer_in=1)
    streamed = untrained.prefill(x)
    assert_close(streamed.y, stack_output, **TOLERANCES)
    assert torch.equal(untrained(x, streamed.thoughts).y, stack_output)


@torch.no_grad()
def test_thoughts_do_not_extend_kv_cache():
    model, x = force_thoughts(create_model(), empty=False), create_inputs()
    for streamed in (model.stream(x), model.prefill(x)):
        assert (streamed.thoughts[..., :-1] != EOS).all() and (streamed.thoughts[..., -1] == EOS).all()
        assert [mixer["keys"].shape[2] for mixer, _ in streamed.cache.blocks] == [x.shape[1]] * 3


@pytest.mark.parametrize(
    ("stack_name", "method"),
    [("attention", "stream"), ("goose", "prefill"), ("hybrid", "prefill"), ("non_streaming", "stream"),
     ("non_streaming", "prefill")],
)  # fmt: skip
@torch.no_grad()
def test_padded_segments_match_unpadded_samples(stack_name, method):
    x, mask = create_inputs(4), torch.rand(4, 23) < 0.7
    mask[0], mask[1, :9], mask[2] = True, False, False
    model = create_model(stack_name, x)
    padded, results, cache = x.masked_fill(~mask[..., None], torch.nan), [], None
    for segment, segment_mask in zip(
        *(combined.split([1, 1, 9, 2, 10], dim=1) for combined in (padded, mask)), strict=True
    ):
        before = copy.deepcopy(cache)
        results.append(getattr(model, method)(segment, cache, segment_mask))
        assert_close(cache, before, atol=0, rtol=0)
        cache = results[-1].cache
    combined = getattr(model, method)(padded, mask=mask)
    outputs = [
        torch.cat([streamed.y for streamed in results], dim=1),
        combined.y,
        model(padded, combined.thoughts, mask).y,
    ]
    assert combined.counts.tolist() == (mask.sum(1) // CHUNK).tolist()
    assert all(y.isfinite().all() for y in outputs)
    for row in (0, 1, 3):
        unpadded = model.stream(x[row, mask[row]][None])
        for y in outputs:
            assert_close(y[row, mask[row]], unpadded.y[0], **TOLERANCES)
        for parts in (results, [combined]):
            assert torch.equal(
                torch.cat([streamed.thoughts[row, : streamed.counts[row]] for streamed in parts]), unpadded.thoughts[0]
            )


@pytest.mark.parametrize("stack_name", ["attention", "non_streaming"])
def test_static_shape_paths_match_dynamic_paths(stack_name, monkeypatch):
    x, mask = create_inputs(3, 14), torch.rand(3, 14) < 0.7
    model = create_model(stack_name, x)

    def run_all_calls():
        first = model.stream(x[:, :8], None, mask[:, :8])
        second = model.prefill(x[:, 8:], first.cache, mask[:, 8:])
        forced = model(x[:, :8], first.thoughts, mask[:, :8])
        loss = forced.thought_loss + forced.y.square().mean()
        thoughts = [row[:count] for row, count in zip(second.thoughts, second.counts, strict=True)]
        return first, second.y[mask[:, 8:]], thoughts, forced, torch.autograd.grad(loss, list(model.parameters()))

    expected = run_all_calls()
    for module in (blocks, schedule):
        monkeypatch.setattr(module, "needs_static_shapes", lambda x: True)
    for module in (blocks, thinking_model):
        monkeypatch.setattr(module, "can_read_values", lambda x: False)
    assert_close(run_all_calls(), expected, **TOLERANCES)
    for thought in ([2, 3], [7, EOS], [-1, EOS]):
        with pytest.raises(RuntimeError, match="lacks EOS or has a token id out of range"):
            model(x[:1, :CHUNK], torch.tensor([[thought]]))


@torch.no_grad()
def test_thought_affects_only_later_chunks():
    model, x = create_model(), create_inputs()
    thoughts = torch.full((3, 7, 2), EOS)
    before = model(x, thoughts)
    thoughts[:, 2, 0] = 3
    after = model(x, thoughts)
    # The compressor has one more distinct thought in its batch, which changes its rounding.
    assert_close(after.y[:, : 3 * CHUNK], before.y[:, : 3 * CHUNK])
    assert_close(after.thought_logits[:, :3, 0], before.thought_logits[:, :3, 0])
    assert (after.y - before.y)[:, 3 * CHUNK : 4 * CHUNK].abs().amax(2).min() > 1e-3


def test_loss_averages_samples_and_ignores_tokens_after_eos():
    model, x = create_model(), create_inputs(2, 7)
    mask = torch.arange(7) < torch.tensor([[7], [5]])
    thoughts = torch.tensor([[[3, 4, EOS], [EOS, -100, 9]], [[2, EOS, 0], [-100, -100, -100]]])
    forced = model(x, thoughts, mask)
    log_probs = forced.thought_logits.log_softmax(-1)
    first = (log_probs[0, 0, 0, 3] + log_probs[0, 0, 1, 4] + log_probs[0, 0, 2, EOS] + log_probs[0, 1, 0, EOS]) / 4
    assert_close(forced.thought_loss, -(first + (log_probs[1, 0, 0, 2] + log_probs[1, 0, 1, EOS]) / 2) / 2)
    assert_close(model(x[1:, :5], torch.tensor([[[2, EOS]]])).y[0], forced.y[1, :5], **TOLERANCES)
    (forced.thought_loss + forced.y.square().mean()).backward()
    assert [name for name, value in model.named_parameters() if value.grad is None or not value.grad.any()] == []


def test_forward_gradients_match_stream():
    x = create_inputs(2, 11).requires_grad_()
    model = create_model("hybrid", x)
    streamed, inputs = model.stream(x), [x, *model.stack.parameters(), *model.compressor.parameters()]
    gradients = [torch.autograd.grad(y.square().mean(), inputs) for y in (streamed.y, model(x, streamed.thoughts).y)]
    assert_close(*gradients, **TOLERANCES)


@torch.no_grad()
def test_input_shorter_than_a_chunk_has_no_thought():
    model, x = create_model(), create_inputs(length=CHUNK - 1)
    streamed = model.prefill(x)
    forced = model(x, streamed.thoughts)
    assert streamed.thoughts.shape == (3, 0, MAX_THOUGHT) and forced.thought_loss == 0
    assert_close((forced.y, streamed.y), (model.stack(x),) * 2, **TOLERANCES)


@torch.no_grad()
def test_prefill_pass_count_for_empty_and_nonempty_thoughts():
    model, x = create_model(), create_inputs(length=20 * CHUNK)
    lengths = record_pass_lengths(model)
    force_thoughts(model, empty=True).prefill(x)
    assert lengths == [20 * CHUNK]
    lengths.clear()
    force_thoughts(model, empty=False).prefill(x)
    assert lengths == [20 * CHUNK, *[CHUNK] * 20]


@torch.no_grad()
def test_prefill_work_is_linear_with_sparse_thoughts():
    x = create_inputs(1, 100 * CHUNK)
    model = create_model("goose", x, empty_fraction=0.9)
    lengths = record_pass_lengths(model)
    assert (model.prefill(x).thoughts[..., 0] != EOS).sum() >= 4
    assert len(lengths) < 60 and sum(lengths) <= 4 * x.shape[1]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, "autocast"])
@torch.no_grad()
def test_outputs_keep_input_dtype(dtype):
    autocast = dtype == "autocast"
    dtype = torch.float32 if autocast else dtype
    model, x = (
        ThinkingStates(create_stack("attention", DIM, 2).to(dtype), VOCABULARY, EOS, CHUNK),
        create_inputs().to(dtype),
    )
    with torch.autocast("cpu", enabled=autocast):
        streamed = model.prefill(x[:, 5:], model.stream(x[:, :5]).cache)
        forced = model(x, model.stream(x).thoughts)
    assert streamed.y.dtype == forced.y.dtype == dtype and forced.thought_loss.isfinite()
    assert_close(streamed.y, forced.y[:, 5:], atol=0.1, rtol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stack": torch.nn.Linear(2, 2)}, "must be a MixerStack"),
        ({"stack": create_stack("attention", DIM, 2, causal=False)}, "causal stack"),
        ({"eos": VOCABULARY}, "not in a vocabulary"),
        ({"chunk_size": 0}, "chunk_size must be"),
        ({"max_thought": 1}, "max_thought must be"),
        ({"layer_in": 2}, "layer_in < layer_out <= 2"),
        ({"layer_out": 3}, "layer_in < layer_out <= 2"),
    ],
)
def test_constructor_rejects_invalid_options(options, message):
    with pytest.raises(UsageError, match=message):
        ThinkingStates(**{"stack": create_stack("attention", DIM, 2), "vocabulary": VOCABULARY, "eos": EOS} | options)


def test_calls_reject_invalid_thoughts_and_caches():
    model, x = create_model(), create_inputs(1, 4)
    streamed = model.stream(x)
    for thoughts, message in [
        (torch.tensor([[[EOS], [EOS]]]), r"shape \(1, 1, L\)"),
        (torch.ones(1, 1, 2), "must be integers"),
        (torch.tensor([[[2, 3]]]), "must end in eos"),
        (torch.tensor([[[7, EOS]]]), "token 7"),
    ]:
        with pytest.raises(UsageError, match=message):
            model(x, thoughts)
    for cache, message in [
        (streamed, "must be the .cache"),
        (tree_map_only(torch.Tensor, lambda part: torch.cat([part, part]), streamed.cache), r"\(2, 3, 16\)"),
        (streamed.cache._replace(blocks=streamed.cache.blocks[:2]), "for 2 blocks"),
    ]:
        with pytest.raises(UsageError, match=message):
            model.stream(x, cache)
