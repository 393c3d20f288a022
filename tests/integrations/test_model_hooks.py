"""Hooks on the stacks, blocks and embeddings inside our models take effect."""

import pytest
import torch

from tokenmixers import create_stack
from tokenmixers.experiments.tasks.groups.model import CodedModel
from tokenmixers.experiments.tasks.recall.model import RecallModel
from tokenmixers.integrations.thinking import ThinkingStates
from tokenmixers.integrations.vct import VCTConfig, VideoModel
from tokenmixers.integrations.vct.cost import count_macs_per_block


def negate_output(module, inputs, output):
    assert output.shape == inputs[0].shape
    return -output


@torch.no_grad()
def perturb_parameters(model):
    """Zero-initialised projections would hide the layers before them."""
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model.double().eval()


@torch.no_grad()
def assert_hook_takes_effect(module, compute_output):
    """A hook that returns nothing keeps the output, and one that negates the module's output changes it."""
    expected = compute_output()
    with module.register_forward_hook(lambda *_: None):
        torch.testing.assert_close(compute_output(), expected)
    with module.register_forward_hook(negate_output):
        assert not torch.allclose(compute_output(), expected)


def create_video_model(**options):
    mixers = ("attention", "attention")
    return perturb_parameters(VideoModel(VCTConfig(mixers, mixers, mixers, dim=16, **options)))


@pytest.mark.parametrize("conditioning", [{}, {"conditioning": "cross-attention"}])
@pytest.mark.parametrize("path", ["sep", "joint", "joint.blocks.0", "joint.blocks.1", "cur", "cur.blocks.1"])
def test_hooks_change_video_model_likelihoods(path, conditioning):
    model, frames = create_video_model(**conditioning), torch.rand(2, 3, 16, 16, dtype=torch.float64)
    assert_hook_takes_effect(model.entropy.get_submodule(path), lambda: model(frames)["likelihoods"]["y"].log())


def test_video_model_with_hooks_round_trips():
    model, frames = create_video_model(), torch.rand(2, 3, 16, 16, dtype=torch.float64)
    for module in (model.entropy.joint.blocks[1], model.entropy.cur):
        module.register_forward_hook(negate_output)
    torch.testing.assert_close(model.decompress(**model.compress(frames))["x_hat"], model(frames)["x_hat"].clamp(0, 1))


def test_mac_count_omits_margin_in_last_joint_mlp():
    entropy = create_video_model().entropy.float()
    config, mac_count = entropy.config, count_macs_per_block(entropy)
    entropy.joint.register_forward_hook(lambda *_: None)
    margin_token_count = config.context_frames * (config.window**2 - config.block**2)
    assert count_macs_per_block(entropy) - mac_count == margin_token_count * 2 * config.mlp_ratio * config.dim**2


@pytest.mark.parametrize("path", ["stack", "stack.blocks.1", "thinker.block", "compressor.block"])
def test_hooks_change_thinking_states_outputs(path):
    model = perturb_parameters(ThinkingStates(create_stack("attention", 16, 2), 5, eos=0, chunk_size=2, max_thought=3))
    x, thoughts = torch.randn(2, 6, 16, dtype=torch.float64), torch.tensor([1, 2, 0]).expand(2, 3, 3)
    module = model.get_submodule(path)
    assert_hook_takes_effect(module, lambda: torch.cat([part.flatten() for part in model(x, thoughts)]))
    assert_hook_takes_effect(module, lambda: model.stream(x).y)


def test_latent_codec_with_context_hook_round_trips():
    pytest.importorskip("compressai")
    from tokenmixers.integrations.compressai import MixerLatentCodec

    codec, y = MixerLatentCodec(4, "attention", dim=16, window=3).eval(), 3 * torch.randn(1, 4, 3, 3)
    codec.context.register_forward_hook(lambda module, inputs, output: output.map(lambda part: part + 1))
    assert torch.equal(codec.decompress(**codec.compress(y))["y_hat"], y.round())


@pytest.mark.parametrize("name", ["recall", "groups"])
def test_tied_embedding_hook_applies_to_input_and_head(name):
    stack, tokens = create_stack("attention", 16, 1), torch.randint(8, (2, 5))
    model = RecallModel(stack, 8, 0.5) if name == "recall" else CodedModel(stack, 4)
    embedding = model.embedding if name == "recall" else model.codes

    def compute_logits():
        return model(tokens, torch.tensor([[4], [3]])) if name == "recall" else model.head(model(tokens))

    with embedding.register_forward_hook(lambda module, inputs, output: 2 * output):
        actual = compute_logits()
    embedding.weight.data.mul_(2)
    torch.testing.assert_close(actual, compute_logits())
