import pytest
import torch
from mixer_cases import perturb_weights

from tokenmixers import MixerBlock, MixerStack, UsageError, create_mixer, create_stack, list_mixers, mixer_factory


@pytest.mark.parametrize(
    ("channel_mix", "layout"), [("mlp", {}), ("rwkv4", {"grid": (3, 4), "num_prefix": 1}), ("rwkv7", {})], ids=str
)
def test_masked_stream_of_hybrid_stack_matches_forward(channel_mix, layout):
    stack = create_stack([*list_mixers(), "goose"], dim=32, max_len=13, channel_mix=channel_mix)
    stack = perturb_weights(stack).double()
    mask = torch.rand(2, 13) < 0.8
    x = torch.randn(2, 13, 32).double().masked_fill(~mask[..., None], torch.nan)
    expected, state, outputs = stack(x, mask=mask, **layout), None, []
    for chunk, chunk_mask in zip(x.split(4, dim=1), mask.split(4, dim=1), strict=True):
        y, state = stack.stream(chunk, state, mask=chunk_mask, **layout)
        outputs.append(y)
    torch.testing.assert_close(torch.cat(outputs, dim=1), expected)
    expected.sin().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in stack.parameters())


def test_block_is_pre_norm_residual():
    block, x = MixerBlock(create_mixer("cnn", 32, causal=False), mlp_ratio=2), torch.randn(2, 6, 32)
    hidden = x + block.mixer(block.norm1(x), grid=(2, 3))
    torch.testing.assert_close(block(x, grid=(2, 3)), hidden + block.channel_mix(block.norm2(hidden)))
    assert block.channel_mix.fc1.out_features == 64


@pytest.mark.parametrize("channel_mix", [None, "none"])
def test_stack_without_channel_mix_has_only_mixers_and_their_norms(channel_mix):
    stack, x = MixerStack(mixer_factory("attention"), 16, 2, channel_mix=channel_mix, norm="rms"), torch.randn(2, 6, 16)
    assert {name.split(".")[2] for name in stack.state_dict()} == {"norm1", "mixer"}
    expected = x
    for block in stack.blocks:
        expected = expected + block.mixer(expected / (expected.square().mean(2, keepdim=True) + 1e-6).sqrt())
    torch.testing.assert_close(stack(x), expected)
    torch.testing.assert_close(stack.stream(x[:, 4:], stack.stream(x[:, :4])[1])[0], expected[:, 4:])


@pytest.mark.filterwarnings("error")
def test_rms_norms_accept_half_precision_under_autocast():
    block = MixerBlock(create_mixer("attention", 16, qk_norm=True), norm="rms")
    with torch.autocast("cpu", torch.bfloat16):
        assert block(torch.randn(2, 6, 16).bfloat16()).dtype == torch.bfloat16


def test_swiglu_is_gated_mlp_with_same_weight_count_as_mlp():
    swiglu, mlp = (create_stack("identity", 48, channel_mix=name).blocks[0].channel_mix for name in ("swiglu", "mlp"))
    assert sum(p.numel() for p in swiglu.parameters() if p.ndim == 2) == 2 * mlp.fc1.weight.numel()
    x = torch.randn(2, 5, 48)
    torch.testing.assert_close(swiglu(x), swiglu.fc2(swiglu.gate(x) * swiglu.gate(x).sigmoid() * swiglu.fc1(x)))


def test_site_fields_and_options_are_passed_to_accepting_mixers():
    stack = create_stack(["finch", "mlp"], dim=32, depth=4, causal=False, max_len=9, num_heads=4)
    mixers = [block.mixer for block in stack.blocks]
    assert [mixer.name for mixer in mixers] == ["finch", "mlp"] * 2
    assert (mixers[2].layer_index, mixers[2].num_layers, mixers[2].num_heads) == (2, 4, 4)
    assert (mixers[1].max_len, mixers[1].causal) == (9, False)


def test_compiled_goose_stack_matches_eager():
    stack, x = perturb_weights(create_stack("goose", dim=32, depth=2)).double(), torch.randn(2, 6, 32).double()
    torch.testing.assert_close(torch.compile(stack, fullgraph=True, backend="eager")(x), stack(x))


def test_dropout_applies_only_in_training():
    stack, x = MixerStack(mixer_factory("attention"), dim=16, dropout=0.5), torch.randn(2, 6, 16)
    assert not torch.equal(stack(x), stack(x))
    assert torch.equal(stack.eval()(x), stack(x))


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: MixerStack("finch"), "create_stack"),
        (lambda: MixerStack([create_mixer("finch", 8)]), "mixer_factory"),
        (lambda: MixerStack(mixer_factory("finch", causal=False), dim=8), "needs dim=8 and causal=True"),
        (lambda: MixerBlock("finch"), "create_mixer"),
        (lambda: MixerBlock(create_mixer("cnn", 8), norm="rmsnorm"), "Unknown norm 'rmsnorm'"),
        (lambda: create_stack(["cnn", "mlp"], depth=3), "multiple"),
        (lambda: create_stack("cnn", channel_mix="rwkv8"), "channel_mix"),
        (lambda: create_stack(["cnn", "mlp"], num_heads=2), "num_heads"),
        (lambda: create_stack("cnn", dim=8)(torch.zeros(1, 2, 4)), "dim=4"),
        (lambda: create_stack("cnn", dim=8, depth=2).stream(torch.zeros(1, 2, 8), [None]), "has 2 blocks"),
    ],
)
def test_stack_rejects_invalid_arguments(invalid_call, message):
    with pytest.raises(UsageError, match=message):
        invalid_call()
