"""Attention and blocks against transformers' models, whose own code builds the masks and the rotary angles."""

import pytest
import torch
from mixer_cases import perturb_weights

from tokenmixers import MixerBlock, MixerStack, create_mixer, mixer_factory

transformers = pytest.importorskip("transformers")

DIM, LENGTH, WINDOW = 32, 90, 7
FAMILIES = {
    "Llama": ({}, {}),
    "Mistral": ({"sliding_window": WINDOW}, {"window": WINDOW}),
    "Qwen3": ({}, {"qk_norm": True}),
}
"""The arguments of transformers' config, and the options of our mixer."""


def convert_layer(tensors, prefix):
    """The weights or gradients of transformers' decoder layer, under the names of a `MixerBlock`."""
    names = {
        "norm1": "input_layernorm",
        "mixer.proj": "self_attn.o_proj",
        "mixer.q_norm": "self_attn.q_norm",
        "mixer.k_norm": "self_attn.k_norm",
        "norm2": "post_attention_layernorm",
        "channel_mix.gate": "mlp.gate_proj",
        "channel_mix.fc1": "mlp.up_proj",
        "channel_mix.fc2": "mlp.down_proj",
    }
    converted = {f"{ours}.weight": tensors.get(f"{prefix}{theirs}.weight") for ours, theirs in names.items()}
    converted["mixer.qkv.weight"] = torch.cat([tensors[f"{prefix}self_attn.{role}_proj.weight"] for role in "qkv"])
    return {name: tensor for name, tensor in converted.items() if tensor is not None}


def convert_model(tensors):
    layers = [convert_layer(tensors, f"layers.{index}.") for index in range(2)]
    return {f"blocks.{index}.{name}": tensor for index, layer in enumerate(layers) for name, tensor in layer.items()}


def create_models(family):
    config_options, options = FAMILIES[family]
    config = getattr(transformers, f"{family}Config")(
        vocab_size=4, hidden_size=DIM, intermediate_size=3 * DIM, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, head_dim=8, rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        attn_implementation="eager", **config_options,
    )  # fmt: skip
    reference = perturb_weights(getattr(transformers, f"{family}Model")(config))
    reference.norm = torch.nn.Identity()
    factory = mixer_factory(
        "attention", num_heads=4, num_kv_heads=2, rotary=True, rotary_base=1e6, bias=False, **options
    )
    stack = MixerStack(factory, DIM, 2, channel_mix="swiglu", mlp_ratio=3, norm="rms")
    biases = {name: torch.zeros_like(bias) for name, bias in stack.named_parameters() if name.endswith(".bias")}
    stack.load_state_dict(convert_model(reference.state_dict()) | biases)
    return stack, reference


def assert_close(actual, expected):
    """transformers computes norms, angles and the softmax in float32, whatever the model's dtype."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", ["plain", "left padding", "packed"])
def test_stack_matches_transformers_with_gradients(family, layout):
    (stack, reference), x = create_models(family), torch.randn(2, LENGTH, DIM, requires_grad=True)
    mask, arguments, reference_arguments = torch.ones(2, LENGTH, dtype=torch.bool), {}, {}
    if layout == "left padding":
        mask[0, :11] = False
        arguments, reference_arguments = {"mask": mask}, {"attention_mask": mask}
    elif layout == "packed":
        positions = torch.cat([torch.arange(length) for length in (80, 10, 3, 50, 37)]).view(2, LENGTH)
        arguments, reference_arguments = {"seq_idx": (positions == 0).cumsum(1)}, {"position_ids": positions}
    y = stack(x, **arguments)[mask]
    expected = reference(inputs_embeds=x, use_cache=False, **reference_arguments).last_hidden_state[mask]
    assert_close(y, expected)

    dy, gradients = torch.randn_like(y), []
    for output in (y, expected):
        output.backward(dy)
        gradients.append(x.grad)
        x.grad = None
    assert_close(*gradients)
    for name, gradient in convert_model({name: p.grad for name, p in reference.named_parameters()}).items():
        assert_close(stack.get_parameter(name).grad, gradient)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_stream_matches_transformers(family):
    (stack, reference), x = create_models(family), torch.randn(2, 30, DIM)
    state, outputs = None, []
    for chunk in x.split([10, 1, 1, 17, 1], dim=1):
        y, state = stack.stream(chunk, state)
        outputs.append(y)
    assert_close(torch.cat(outputs, dim=1), reference(inputs_embeds=x).last_hidden_state)


def test_block_without_channel_mix_matches_mamba_block():
    from transformers.models.mamba.modeling_mamba import MambaBlock

    class SharedMixer(torch.nn.Module):
        def forward(self, x, *args, **kwargs):
            return block.mixer(x)

    block = MixerBlock(create_mixer("attention", DIM), channel_mix=None, norm="rms")
    reference = perturb_weights(MambaBlock(transformers.MambaConfig(hidden_size=DIM, layer_norm_epsilon=1e-6), 0))
    reference.mixer, x = SharedMixer(), 0.01 * torch.randn(2, 9, DIM)  # Small, so that eps matters.
    block.norm1.load_state_dict(reference.norm.state_dict())
    assert_close(block(x), reference(x))
