import pytest
import torch
from vct_cases import VARIANTS, create_clip, create_codec, create_config, create_random_model, to_float_frames

from tokenmixers import create_mixer, list_mixers
from tokenmixers.errors import UsageError
from tokenmixers.integrations.vct import VCTConfig, VideoModel
from tokenmixers.integrations.vct.blocks import cut_windows
from tokenmixers.integrations.vct.cost import count_macs, count_macs_per_block
from tokenmixers.integrations.vct.model import EntropyModel


def create_windows():
    return torch.randn(2, 3, 64, 48).mul(3).round(), torch.ones(2, 2, 64, 1)


def compute_bits(model, symbols, mask):
    step = symbols.new_full((len(symbols),), model.config.resolve_quant_step(None))
    return model(symbols, mask, step).distribution.compute_bits(model.crop_block(symbols[:, 2]))


def compute_receptive_field(mixer, token=6, **options):
    """bool (3, 8, 8): the positions in the three frames on which the bits of one token depend."""
    symbols, mask = create_windows()
    symbols.requires_grad_()
    compute_bits(create_random_model(create_config(mixer, **options)).entropy, symbols, mask)[0, token].sum().backward()
    assert not symbols.grad[1].any()
    return symbols.grad[0].ne(0).any(dim=-1).view(3, 8, 8)


@pytest.mark.parametrize(
    ("mixer", "variant"), [*((mixer, "default") for mixer in list_mixers()), ("attention", "plain"), ("cnn", "plain")]
)
def test_prediction_is_causal_within_block(mixer, variant):
    allowed = torch.zeros(8, 8, dtype=torch.bool)
    allowed[2:6, 2:6] = (torch.arange(16) <= 6).view(4, 4)
    assert not (compute_receptive_field(mixer, **VARIANTS[variant])[2] & ~allowed).any()


@pytest.mark.parametrize("ends", ["guided", "grouped"])
def test_identity_depends_only_on_colocated_and_previous_tokens(ends):
    expected = torch.zeros(3, 8, 8, dtype=torch.bool)
    expected[:, 3, 4] = expected[1:, 3, 3] = True
    assert torch.equal(compute_receptive_field("identity", ends=ends), expected)


def test_channel_group_depends_on_all_earlier_groups_and_no_other():
    model, (symbols, mask) = create_random_model(create_config("cnn", ends="grouped")).entropy, create_windows()
    assert [channel for channels in model.channel_slices for channel in range(48)[channels]] == list(range(48))
    distribution = model(symbols.requires_grad_(), mask, torch.tensor([16.0, 16.0])).distribution
    for channels in model.channel_slices:
        outputs = (distribution.mean + distribution.scale)[:, 6, channels].sum()
        (gradient,) = torch.autograd.grad(outputs, symbols, retain_graph=True)
        assert model.crop_block(gradient[:, 2])[:, 6].any(dim=0).tolist() == [i < channels.start for i in range(48)]


def test_motion_features_recover_subpixel_shift():
    model = VideoModel(VCTConfig.preset("small", "identity", dim=8))
    column = torch.arange(8.0).expand(8, 8)
    frames = [128 + 100 * torch.sin(0.4 * (column + shift)) for shift in (0, 0.5)]
    older, newer = model.transform.analyze_frames(torch.stack(frames)[..., None].expand(-1, -1, -1, 3)).float()
    shifts, _ = model.entropy.ends._estimate_motion(newer, newer - older)
    assert (shifts / 2).flatten().tolist() == pytest.approx([0, 0.5], abs=0.03)


@pytest.mark.parametrize("count", [0, 1, 2])
def test_cross_attention_covers_all_context_frames(count):
    receptive_field = compute_receptive_field("identity", conditioning="cross-attention", context_frames=count)
    assert receptive_field[2 - count : 2].all() and not receptive_field[: 2 - count].any()


def test_cnn_in_t_joint_mixes_colocated_tokens_across_frames():
    model = create_random_model(VCTConfig(("identity",), ("cnn",), ("identity",))).entropy
    symbols, mask = create_windows()
    log_step = torch.zeros(2, 1, 1)
    older, newer = (model.encode_window(symbols[:, i], mask[:, i], log_step) for i in range(2))
    outputs = []
    model.joint.blocks[0].mixer.register_forward_hook(lambda _, inputs, output: outputs.append(output))
    model.compute_context([older, newer], log_step)
    newer_token = outputs[0].view(2, 8, 8, 2, -1)[0, 3, 4, 1]
    (gradient,) = torch.autograd.grad(newer_token.sum(), older.features)
    assert gradient[0].ne(0).any(dim=-1).view(8, 8).nonzero().tolist() == [[r, c] for r in (2, 3, 4) for c in (4, 5)]


def test_masked_context_does_not_affect_bits():
    model = create_random_model(create_config("attention")).entropy
    symbols, mask = create_windows()
    mask[0], mask[1, 0], mask[1, :, :16] = 0, 0, 0
    changed = symbols.clone()
    changed[:, :2] += 9 * (1 - mask)
    assert torch.equal(compute_bits(model, symbols, mask), compute_bits(model, changed, mask))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_parameter_has_gradient(variant):
    model, (symbols, mask) = create_random_model(create_config("cnn", **VARIANTS[variant])).entropy, create_windows()
    prediction, block = model(symbols, mask, torch.tensor([8.0, 50.0])), model.crop_block(symbols[:, 2])
    (
        prediction.distribution.compute_bits(block).sum() + model.refine_symbols(prediction, block).square().sum()
    ).backward()
    assert [name for name, value in model.named_parameters() if value.grad is None or not value.grad.any()] == []


@pytest.mark.parametrize("variant", VARIANTS)
def test_training_and_frame_inference_give_equal_bits(tmp_path, variant):
    codec = create_codec(create_random_model(create_config("cnn", **VARIANTS[variant])), tmp_path / "model")
    frames = create_clip(length=4)
    latents = [codec.symbols(frame).double()[None] for frame in frames]
    inside = torch.ones_like(latents[0][..., :1])

    def stack_windows(planes):
        cut = [cut_windows(plane, 4, 2).flatten(0, 2).flatten(1, 2) for plane in [0 * planes[0]] * 2 + planes]
        return torch.cat([torch.stack(cut[i : i + 3], dim=1) for i in range(len(planes))])

    bits = (
        compute_bits(codec.model.entropy, stack_windows(latents), stack_windows([inside] * 4)[:, :2])
        .clamp(max=24)
        .sum()
        .item()
    )
    assert -codec.model(to_float_frames(frames.double()))["likelihoods"]["y"].log2().sum().item() == pytest.approx(bits)


def test_paper_preset_matches_vct_size_and_streaming_reduces_macs():
    with torch.device("meta"):
        model = EntropyModel(VCTConfig.preset("paper", "attention"), torch.ones(192))
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(144.9e6, rel=0.01)
    assert [len(model.sep.blocks), len(model.joint.blocks), len(model.cur.blocks) + len(model.cross)] == [6, 4, 10]
    assert model.sep.blocks[0].mixer.num_heads == model.cross[0].heads == 16
    assert count_macs_per_block(model, recompute=True) >= 8 * count_macs_per_block(model)


def test_mac_count_matches_formula():
    x, attention = torch.randn(1, 10, 16), create_mixer("attention", 16, causal=False)
    assert count_macs(lambda: attention(x)) == 10 * 4 * 16**2 + 2 * 10**2 * 16
    eagle, rwkv4 = create_mixer("eagle", 16, head_size=8), create_mixer("rwkv4", 16)
    assert count_macs(lambda: eagle(x)) == 10 * (5 * 16**2 + 2 * 16 * 8)
    assert count_macs(lambda: rwkv4(x)) == 10 * (4 * 16**2 + 4 * 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_frames": 3}, "at most 2"),
        ({"conditioning": "cross"}, "Did you mean 'cross-attention'"),
        ({"quant_step": (8, 8)}, "distinct numbers"),
        ({"quant_step": float("nan")}, "quant_step"),
        ({"channels": 7}, "DCT has 48"),
        ({"color": "yuv"}, "Did you mean 'yuv420'"),
        ({"color": "yuv420", "patch": 3}, "even patch, got 3"),
        ({"color": "yuv420", "transform": "mbt2018-mean"}, "pretrained on RGB"),
        ({"rdoq": True, "transform": "learned"}, "requires transform='dct'"),
        ({"dim": 10**6}, "at most"),
        ({"dropout": 1.0}, "dropout"),
    ],
)
def test_invalid_config_is_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        create_config("cnn", **options)


@pytest.mark.parametrize(
    ("name", "macs_per_token"),
    [
        ("rnn", 3 * 16**2),
        ("gru", 7 * 16**2),
        ("s4d", 2 * 16**2 + 6 * 32 * 16),
        ("mamba", 32 * (3 * 16 + 4 + (1 + 2 * 16) + 1 + 2 * 16)),  # projections, convolution, dt B C, dt again, scan
        ("gla", 4 * 16**2 + 16 * (16 + 8) + 2 * 8 * 16),
        ("gated_deltanet", 5 * 16**2 + 3 * 4 * 16 + 2 * 16 + 4 * 16**2),
    ],
)
def test_mac_count_includes_recurrent_scans(name, macs_per_token):
    mixer = create_mixer(name, 16)
    assert count_macs(lambda: mixer(torch.randn(2, 5, 16))) == 10 * macs_per_token
