"""Initialisation, loading official shapes, and the two-way token shift."""

import math

import pytest
import torch

from tokenmixers import Context, UsageError, create_mixer, create_stack
from tokenmixers.integrations.rwkv import create_rwkv
from tokenmixers.mixers.rwkv.shift import gather_surrounding_tokens

# Channel 16 of 64, in the middle layer of three.
DEPTH_RATIO, REMAINING_RATIO, CHANNEL_RATIO, CHANNEL_RAMP, ZIGZAG = 0.5, 2 / 3, 0.25, 16 / 63, 1
HEAD_ZIGZAG = (16 / 31.5 - 1) * abs(16 / 31.5 - 1)
INITIAL_VALUES = {
    "rwkv4": {
        "mixer.time_mix_k": CHANNEL_RATIO**REMAINING_RATIO,
        "mixer.time_mix_v": CHANNEL_RATIO**REMAINING_RATIO + 0.3 * DEPTH_RATIO,
        "mixer.time_mix_r": CHANNEL_RATIO ** (REMAINING_RATIO / 2),
        "mixer.time_decay": -5 + 8 * CHANNEL_RAMP**1.35,
        "mixer.time_first": math.log(0.3) + 0.5 * ZIGZAG,
        "channel_mix.time_mix_r": CHANNEL_RATIO**REMAINING_RATIO,
    },
    "eagle": {
        "mixer.time_mix_g": CHANNEL_RATIO ** (REMAINING_RATIO / 2),
        "mixer.time_decay": -6 + 5 * CHANNEL_RAMP**1.35,
        "mixer.time_faaaa": DEPTH_RATIO * (1 - CHANNEL_RAMP) + 0.1 * ZIGZAG,
        "mixer.ln_x.weight": (2 / 3) ** 0.7,
    },
    "finch": {
        "mixer.time_maa_x": 1 - CHANNEL_RATIO**REMAINING_RATIO,
        "mixer.time_maa_v": 1 - CHANNEL_RATIO**REMAINING_RATIO - 0.3 * DEPTH_RATIO,
        "mixer.time_maa_g": 1 - CHANNEL_RATIO ** (REMAINING_RATIO / 2),
        "channel_mix.time_maa_k": 1 - CHANNEL_RATIO ** (REMAINING_RATIO**3),
    },
    "goose": {
        "mixer.x_r": 1 - CHANNEL_RATIO ** (0.2 * REMAINING_RATIO),
        "mixer.x_a": 1 - CHANNEL_RATIO ** (0.9 * REMAINING_RATIO),
        "mixer.x_v": 1 - CHANNEL_RATIO ** (0.7 * REMAINING_RATIO),
        "mixer.w0": -5.5 + 6 * CHANNEL_RAMP ** (1 + DEPTH_RATIO**0.3) + 2.5 * HEAD_ZIGZAG,
        "mixer.a0": -0.19 + 0.3 * HEAD_ZIGZAG + 0.4 * (CHANNEL_RAMP - 0.5),
        "mixer.v0": 0.73 - 0.4 * (CHANNEL_RAMP - 0.5),
        "mixer.k_k": 0.71 - 0.1 * (CHANNEL_RAMP - 0.5),
        "mixer.k_a": 1.02,
        "mixer.r_k": -0.04,
        "channel_mix.x_k": 1 - CHANNEL_RATIO ** (REMAINING_RATIO**4),
    },
}


@pytest.mark.parametrize("name", INITIAL_VALUES)
def test_initialization_matches_official_values(name):
    stack = create_stack(name, dim=64, depth=3, channel_mix=name)
    weights = stack.blocks[1].state_dict()
    assert {key: weights[key][16].item() for key in INITIAL_VALUES[name]} == pytest.approx(INITIAL_VALUES[name])
    value = weights["mixer.value.weight"]
    torch.testing.assert_close(value @ value.T, torch.eye(64))
    assert not any(x.any() for key, x in weights.items() if key.endswith(("w1", "a1", "g1", "v1")))
    x = torch.randn(2, 5, 64)
    assert torch.equal(stack(x), x)


@pytest.mark.parametrize("name", INITIAL_VALUES)
def test_standalone_layer_has_nonzero_initial_gradients(name):
    mixer = create_mixer(name, dim=64)
    mixer(torch.randn(2, 9, 64)).sin().sum().backward()
    assert [key for key, parameter in mixer.named_parameters() if not parameter.grad.any()] == []


@pytest.mark.parametrize("name", INITIAL_VALUES)
def test_load_state_dict_accepts_official_shapes(name):
    options, prefix = {} if name == "rwkv4" else {"head_size": 32}, "blocks.0.att."
    model = create_rwkv(name, vocab_size=4, dim=96, depth=1, **options)
    weights = {key.removeprefix(prefix): x for key, x in model.official_weights().items() if key.startswith(prefix)}
    mixer = create_mixer(name, dim=96, **options)
    mixer.load_state_dict(weights | ({"v0": torch.zeros(1, 1, 96)} if name == "goose" else {}))
    torch.testing.assert_close(mixer.state_dict(), model.stack.blocks[0].mixer.state_dict(), atol=0, rtol=0)
    if name != "rwkv4":
        with pytest.raises(RuntimeError, match="size mismatch"):
            create_mixer(name, dim=96, num_heads=2).load_state_dict(weights)


def test_default_ranks_and_hidden_widths_match_official_values():
    with torch.device("meta"):
        goose = create_stack("goose", dim=768, depth=2, channel_mix="rwkv7").blocks[1]
    ranks = [factor.shape[1] for factor in (goose.mixer.w1, goose.mixer.a1, goose.mixer.v1, goose.mixer.g1)]
    assert ranks == [64, 64, 32, 128]
    assert goose.channel_mix.key.out_features == 3072
    assert create_stack("identity", dim=100, channel_mix="rwkv6").blocks[0].channel_mix.key.out_features == 320


def test_stack_enables_value_residual_after_first_goose_layer():
    stack = create_stack(["attention", "goose"], dim=32, depth=4)
    assert [block.mixer.value_residual for block in stack.blocks[1::2]] == [False, True]
    with pytest.raises(UsageError, match="carry="):
        stack.blocks[3].mixer(torch.randn(1, 4, 32))


def test_grid_shift_gathers_channel_quarters_from_four_neighbors():
    x = torch.arange(13.0)[None, :, None].expand(1, 13, 4)  # A class token, then 1 to 12 in three rows.
    shifted = gather_surrounding_tokens(x, Context(grid=(3, 4), num_prefix=1))[0]
    assert shifted[6].tolist() == [5, 7, 2, 10]
    assert shifted[4].tolist() == [3, 0, 0, 8]
    assert shifted[9].tolist() == [0, 10, 5, 0]
    assert shifted[0].tolist() == [6.5] * 4
