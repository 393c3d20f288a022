"""Small timm models that together cover every row of the table of families."""

import warnings
from dataclasses import replace
from functools import partial

import timm
import torch
from timm.models._efficientnet_builder import decode_arch_def

import tokenmixers.integrations.timm.models  # noqa: F401
from tokenmixers import Mixer, swap_mixers
from tokenmixers.integrations.timm import PartialSwapWarning

SIZE = (64, 96)
SIZED = {"img_size": SIZE}
FLAT = SIZED | {"embed_dim": 16, "depth": 2, "num_heads": 2}
ONES, TWOS, WIDTHS, HEADS = (1, 1, 1, 1), (2, 2, 2, 2), (16, 32, 48, 64), (2, 2, 2, 2)
SWIN = SIZED | {"embed_dim": 8, "depths": (2, 1, 1, 1), "num_heads": HEADS, "window_size": 4}
LOWFORMER = {"width_list": [16, 16, 32, 64, 64], "depth_list": [0, 1, 1, 1, 1]}
LEVIT = SIZED | {"embed_dim": (16, 32, 48), "depth": (1, 1, 1), "num_heads": (2, 2, 2), "key_dim": 8}
MAXVIT = SIZED | {"embed_dim": (32, 64, 64, 64), "depths": ONES, "stem_width": (8, 16)}


def create_maxvit_factory(name, **changes):
    cfg = timm.models.maxxvit.model_cfgs[name]
    cfg = replace(cfg, transformer_cfg=replace(cfg.transformer_cfg, **changes))
    return partial(timm.models.MaxxVit, cfg, **MAXVIT)


def create_botnet(**options):
    """Its second site also downsamples the map."""
    blocks = [timm.models.ByoBlockCfg("self_attn", d=1, c=64, s=stride, br=0.5, gs=0) for stride in (1, 2)]
    cfg = timm.models.ByoModelCfg(blocks, stem_chs=16, fixed_input_size=True, self_attn_layer="bottleneck")
    return timm.models.ByobNet(cfg, img_size=SIZE, **options)


def create_mobilenet(**options):
    blocks = decode_arch_def([["cn_r1_k3_s2_c16"], ["cn_r1_k3_s2_c16", "mqa_r1_k3_h2_s1_v2_d8_c16", "cn_r1_k1_s1_c16"]])
    return timm.models.MobileNetV3(blocks, num_features=16, **options)


def create_nextvit(**options):
    """The whole model's widths are fixed and large, so this is one stage of it."""
    blocks = [timm.models.nextvit.NextConvBlock, timm.models.nextvit.NextTransformerBlock]
    stage = timm.models.nextvit.NextStage(16, [32, 128], blocks, head_dim=8, mix_block_ratio=0.75)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 16, 8, 8), stage, timm.layers.ClassifierHead(128, **options))


# A dict is the arguments of a named model. Families whose named models have fixed sizes need a constructor.
MODELS = {
    "vit_tiny_patch16_224": FLAT,
    "vit_base_patch16_rpn_224": FLAT,
    "vit_small_patch16_18x2_224": FLAT,
    "vit_srelpos_small_patch16_224": FLAT | {"rel_pos_dim": 8},
    "vit_relpos_base_patch16_rpn_224": FLAT | {"rel_pos_dim": 8},
    "vit_small_patch16_rope_mixed_224": FLAT,
    "eva02_enormous_patch14_clip_224": FLAT | {"patch_size": 16},
    "deepseek_vit_412m": FLAT | {"patch_size": 16},
    "beit_base_patch16_224": FLAT | {"use_shared_rel_pos_bias": True},
    "cait_xxs24_224": FLAT,
    "convit_tiny": FLAT | {"img_size": 64, "embed_dim": 4, "num_heads": 4, "local_up_to_layer": 1},
    "xcit_nano_12_p16_224": FLAT,
    "csatv2": {"dims": (32, 32, 32, 64), "depths": (1, 1, 2, 2), "transformer_depths": (0, 0, 1, 1)},
    "davit_tiny": {"depths": ONES, "embed_dims": WIDTHS, "num_heads": HEADS, "window_size": 4},
    "edgenext_xx_small": {"depths": (1, 2, 1, 1), "dims": WIDTHS},
    "efficientformer_l1": {"depths": (1, 1, 1, 2), "embed_dims": WIDTHS},
    "nextvit": create_nextvit,
    "pvt_v2_b0": {"depths": ONES, "embed_dims": WIDTHS, "num_heads": HEADS},
    "twins_svt_small": SIZED | {"depths": (2, 1, 1, 1), "embed_dims": WIDTHS, "num_heads": HEADS},
    "coat_tiny": SIZED | {"embed_dims": [16] * 4, "serial_depths": ONES, "parallel_depth": 1},
    "levit_128s": LEVIT,
    "levit_conv_128s": LEVIT,
    "poolformer": partial(timm.models.MetaFormer, depths=list(ONES), dims=list(WIDTHS)),
    "test_coatnet": SIZED,
    "botnet": create_botnet,
    "mobilenet": create_mobilenet,
    "cpubone_b0_bfrobust": LOWFORMER,
    "efficientformerv2_s0": SIZED | {"depths": ONES, "embed_dims": WIDTHS, "mlp_ratios": 2, "num_vit": 1},
    "efficientvit_b0": {"depths": (1, 1, 1, 1, 1), "head_widths": (16, 16)},
    "efficientvit_m0": {"embed_dim": [32, 32, 64], "depth": [1, 1, 1], "num_heads": [2, 2, 2]},
    "fastvit_sa12": {"layers": ONES, "embed_dims": (16, 32, 32, 64)},
    "focalnet": partial(timm.models.FocalNet, embed_dim=8, depths=ONES),
    "iformer_t": {"dims": WIDTHS, "depths": (1, 1, 4, 3), "attn_groups": (0, 0, 1, 1)},
    "lowformer_b0": LOWFORMER,
    "lowformer_e3": LOWFORMER,
    "sequencer2d_s": {"layers": ONES, "patch_sizes": (8, 2, 1, 1), "embed_dims": (8, 16, 16, 16)},
    "shvit_s1": {"embed_dim": (16, 32, 48), "depth": (1, 1, 1), "partial_dim": (8, 8, 8)},
    "swiftformer_xs": {"layers": (2, 1, 1, 1), "embed_dims": WIDTHS},
    "tinynext_t": {"dims": WIDTHS, "depths": ONES},
    "visformer_tiny": SIZED | {"embed_dim": 48, "depth": (1, 1, 1)},
    "volo": partial(timm.models.VOLO, ONES, img_size=SIZE, embed_dims=(16, 32, 32, 32), num_heads=HEADS),
    "swin_tiny_patch4_window7_224": SWIN,
    "swinv2_tiny_window8_256": SWIN,
    "swinv2_cr_tiny_224": SWIN,
    "gcvit": partial(
        timm.models.GlobalContextVit, img_size=SIZE, embed_dim=16, depths=TWOS, num_heads=HEADS, window_ratio=(32,) * 4
    ),
    "maxvit": create_maxvit_factory("maxvit_pico_rw"),
    "maxvit channels first": create_maxvit_factory("maxvit_pico_rw", use_nchw_attn=True),
    "maxvit parallel": create_maxvit_factory("maxvit_tiny_pm"),
    "tiny_vit_5m_224": {"embed_dims": WIDTHS, "depths": ONES, "num_heads": HEADS, "window_sizes": (4, 4, 4, 4)},
    "samvit_base_patch16": FLAT | {"global_attn_indexes": [1], "window_size": 4, "neck_chans": 16},
    "hieradet_small": {"embed_dim": 8, "stages": (1, 2, 2, 1), "global_att_blocks": (4,), "window_spec": (8, 4, 4, 2)},
    "mixer": partial(timm.models.MlpMixer, img_size=SIZE, num_blocks=1, embed_dim=16),
    "resmlp": partial(
        timm.models.MlpMixer, img_size=SIZE, num_blocks=1, embed_dim=16, block_layer=timm.models.mlp_mixer.ResBlock,
        mlp_ratio=2,
    ),
    "gmlp": partial(
        timm.models.MlpMixer, img_size=SIZE, num_blocks=1, embed_dim=16, mlp_ratio=2,
        block_layer=timm.models.mlp_mixer.SpatialGatingBlock, mlp_layer=timm.layers.GatedMlp,
    ),
    "test_convnext": {"depths": ONES},
    "convmixer": partial(timm.models.ConvMixer, dim=16, depth=1, patch_size=8),
    "fasternet_t0": {"embed_dim": 16, "depths": ONES},
    "inception_next_atto": {"depths": ONES, "dims": WIDTHS},
    "test_mambaout": {"depths": ONES},
    "rdnet_tiny": {"num_init_features": 16, "growth_rates": [8] * 7, "num_blocks_list": [1] * 7},
    "repvit_m0_9": {"embed_dim": WIDTHS, "depth": ONES},
    "starnet_s050": {},
}  # fmt: skip


def create_base_model(name="vit_tiny_patch16_224", **options):
    case, options = MODELS[name], {"num_classes": 5} | options
    return case(**options) if callable(case) else timm.create_model(name, **case | options)


def create_swapped_model(name="vit_tiny_patch16_224", mixer="cnn", **options):
    with warnings.catch_warnings(action="ignore", category=PartialSwapWarning):
        return swap_mixers(create_base_model(name, **options), mixer, input_size=(3, *get_image_size(name)))


def get_image_size(name):
    return {"efficientformer_l1": (224, 224), "csatv2": (256, 384), "convit_tiny": (64, 64)}.get(name, SIZE)


def create_images(size=SIZE, batch=2):
    return torch.randn(batch, 3, *size)


def find_mixers(model):
    return [module for module in model.modules() if isinstance(module, Mixer)]


def find_parameters_without_gradient(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad and parameter.grad is None}


@torch.no_grad()
def randomize_zero_parameters(model):
    """Near-zero weights would mask errors in the layers before them."""
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-3:
            parameter.normal_(std=0.1)
    return model
