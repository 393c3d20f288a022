"""transformers' layers for `mamba`, `mamba2` and `kda`, with a causal mixer's weights in their names and layouts."""

from typing import Any

import torch
from torch import Tensor, nn

from tokenmixers.mixers import KDA, Mamba, Mamba2

LayerAndWeights = tuple[nn.Module, dict[str, Tensor]]
"""A new layer, and its state dict as a differentiable function of the mixer's parameters."""


def _join_taps(*convolutions: Any) -> Tensor:
    return torch.cat([convolution.taps for convolution in convolutions], dim=1).T[:, None]


def convert_mamba(mixer: Mamba, **options: Any) -> LayerAndWeights:
    from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

    scan: Any = mixer.scans.rightward
    weights = {name: weight for name, weight in scan.named_parameters() if not name.startswith("conv")} | {
        "in_proj.weight": torch.cat([mixer.input.weight, mixer.gate.weight]),
        "conv1d.weight": _join_taps(scan.conv),
        "conv1d.bias": scan.conv.bias,
        "A_log": scan.A_log.T,
        "out_proj.weight": mixer.output.weight,
    }
    return MambaMixer(MambaConfig(hidden_size=mixer.dim, **options), 0), weights


def convert_mamba2(mixer: Mamba2, **options: Any) -> LayerAndWeights:
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    scan: Any = mixer.scans.rightward
    num_heads, state_size, head_size = scan.state_shapes["ssm"]
    config = Mamba2Config(
        hidden_size=mixer.dim, num_hidden_layers=1, num_heads=num_heads, head_dim=head_size, state_size=state_size,
        expand=mixer.input.out_features // mixer.dim, n_groups=mixer.num_groups, conv_kernel=len(scan.convs["u"].taps),
        **options,
    )  # fmt: skip
    projections = (mixer.gate, mixer.input, mixer.B_proj, mixer.C_proj, mixer.dt_proj)
    weights = dict(scan.named_parameters(recurse=False)) | {
        "in_proj.weight": torch.cat([projection.weight for projection in projections]),
        "conv1d.weight": _join_taps(*scan.convs.values()),
        "conv1d.bias": torch.cat([convolution.bias for convolution in scan.convs.values()]),
        "norm.weight": mixer.norm_weight,
        "out_proj.weight": mixer.output.weight,
    }
    return Mamba2Mixer(config, 0), weights


def convert_kda(mixer: KDA) -> LayerAndWeights:
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearConfig, KimiLinearDeltaAttention

    scan: Any = mixer.scans.rightward
    config = KimiLinearConfig(
        hidden_size=mixer.dim, num_attention_heads=1, num_key_value_heads=1, linear_num_heads=mixer.num_heads,
        linear_head_dim=mixer.dim // mixer.num_heads, linear_conv_kernel_dim=len(scan.convs["q"].taps),
    )  # fmt: skip
    layers: dict[str, Any] = {
        "q_proj": mixer.query,
        "k_proj": mixer.key,
        "v_proj": mixer.value,
        "b_proj": mixer.rate,
        "forget_gate.f_a_proj": mixer.decay[0],
        "forget_gate.f_b_proj": mixer.decay[1],
        "g_a_proj": mixer.gate[0],
        "g_b_proj": mixer.gate[1],
        "o_norm": mixer.norm,
        "o_proj": mixer.output,
    }
    weights = {f"{name}.weight": layer.weight for name, layer in layers.items()} | {
        "conv1d.weight": _join_taps(*scan.convs.values()),
        "forget_gate.A_log": scan.A_log.view(1, 1, -1, 1),
        "forget_gate.dt_bias": scan.dt_bias,
    }
    return KimiLinearDeltaAttention(config, 0), weights
