"""The table of supported blocks: where each has its token mixer, and how it calls it."""

from collections import defaultdict
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from torch import nn

from tokenmixers.errors import UsageError, create_unknown_name_error, require_bool

_LAYOUTS = ("BTC", "BCT", "BCHW", "BHWC")


@dataclass(frozen=True)
class Family:
    """How one block class calls one of its token mixers.

    Attributes:
        attribute: The token mixer's path in the block. It may contain wildcards.
        layout: The axes of its input and output. "BTC|BCHW" accepts either.
        arguments: The names of its arguments after the input, in order. "size" is the grid; the others are ignored.
        method: The block's method that partitions the map into windows. The adapter replaces the whole method.
        grid: The block's attribute that contains a constant grid, such as a window size.
        positional: Whether it encodes position, by a relative bias, a convolution or weights along the token axis.
        norm: Whether the adapter must normalise the input, because the block does not.
        residual: Whether it adds its input to its output.
        gate: Whether its output is a multiplicative gate, which must start near 1.
        disables: The block's methods that only modify the replaced module's weights. They become no-ops.
    """

    attribute: str
    layout: str = "BTC"
    arguments: tuple[str, ...] = ()
    method: str | None = None
    grid: str | None = None
    positional: bool = False
    norm: bool = False
    residual: bool = False
    gate: bool = False
    disables: tuple[str, ...] = ()


_ConvolutionFamily = partial(Family, layout="BCHW", positional=True, norm=True)
_WindowFamily = partial(Family, positional=True)

# Rows are keyed by class, since an attribute's name is ambiguous: in byobnet, `attn` is a squeeze-and-excitation layer.
_TIMM_ROWS = [
    # Flat tokens, whose grid is that of the last convolution
    ("vision_transformer.Block", Family("attn")),
    ("vision_transformer.ResPostBlock", Family("attn")),
    ("vision_transformer.ParallelThingsBlock", Family("attns.*.attn")),
    ("vision_transformer_relpos.RelPosBlock", Family("attn", arguments=("shared_rel_pos",), positional=True)),
    ("vision_transformer_relpos.ResPostRelPosBlock", Family("attn", arguments=("shared_rel_pos",), positional=True)),
    ("eva.EvaBlock", Family("attn", arguments=("rope",))),
    ("eva.EvaBlockPostNorm", Family("attn", arguments=("rope",))),
    ("deepseek_vit.DeepseekVitBlock", Family("attn", arguments=("rope",))),
    ("beit.Block", Family("attn", arguments=("shared_rel_pos_bias",), positional=True)),
    ("cait.LayerScaleBlock", Family("attn")),
    ("convit.Block", Family("attn", positional=True)),
    ("xcit.XCABlock", Family("attn")),
    ("csatv2.TransformerBlock", Family("attn")),
    ("davit.ChannelBlock", Family("attn")),
    ("edgenext.SplitTransposeBlock", Family("xca")),
    ("efficientformer.MetaBlock1d", Family("token_mixer", positional=True)),
    ("nextvit.NextTransformerBlock", Family("e_mhsa", disables=("reparameterize",))),
    # Flat tokens in stages, whose blocks pass the grid as an argument
    ("pvt_v2.Block", Family("attn", arguments=("size",))),
    ("twins.Block", Family("attn", arguments=("size",))),
    ("coat.SerialBlock", Family("factoratt_crpe", arguments=("size",))),
    ("coat.ParallelBlock", Family("factoratt_crpe?", arguments=("size",))),
    ("levit.LevitBlock", Family("attn", "BTC|BCHW", grid="attn.resolution", positional=True, norm=True)),
    ("levit.LevitDownsample", Family("attn_downsample", "BTC|BCHW")),
    # Feature maps
    ("metaformer.MetaFormerBlock", Family("token_mixer", "BTC|BCHW")),
    ("maxxvit.TransformerBlock2d", Family("attn", "BCHW", arguments=("shared_rel_pos",), positional=True)),
    ("byobnet.SelfAttnBlock", Family("self_attn", "BCHW", positional=True)),
    ("_efficientnet_blocks.MobileAttention", Family("attn", "BCHW")),
    ("cpubone.CPUBoneBlock", Family("total.0.0.main.1", "BCHW")),
    ("efficientformer_v2.EfficientFormerV2Block", Family("token_mixer", "BCHW", positional=True, norm=True)),
    ("efficientformer_v2.Downsample", Family("attn", "BCHW")),
    ("efficientvit_mit.EfficientVitBlock", Family("context_module.main", "BCHW", norm=True)),
    ("efficientvit_msra.EfficientVitBlock", Family("mixer.m", "BCHW", positional=True, norm=True)),
    ("fastvit.AttentionBlock", Family("token_mixer", "BCHW")),
    ("focalnet.FocalNetBlock", Family("modulation", "BCHW", positional=True)),
    ("iformer.SHMABlock", Family("mixer.module", "BCHW", norm=True)),
    ("lowformer.LowFormerBlock", Family("attn.main.1", "BCHW")),
    ("lowformer.LowFormerBlock", Family("attn.main", "BCHW", norm=True)),
    ("sequencer.Sequencer2dBlock", Family("rnn_tokens", "BHWC", positional=True)),
    ("shvit.BasicBlock", Family("mixer.m", "BCHW", norm=True)),
    ("swiftformer.Block", Family("attn", "BCHW", norm=True)),
    ("tinynext.FormerBlock", Family("attention.1", "BCHW")),
    ("visformer.Block", Family("attn", "BCHW")),
    ("volo.Outlooker", Family("attn", "BHWC")),
    ("volo.Transformer", Family("attn", "BHWC")),
    # Windows partitioned by a method. A scan or convolution cannot apply Swin's mask, so the mixer gets the whole map.
    ("swin_transformer.SwinTransformerBlock", _WindowFamily("attn", "BHWC", method="_attn")),
    ("swin_transformer_v2.SwinTransformerV2Block", _WindowFamily("attn", "BHWC", method="_attn")),
    ("swin_transformer_v2_cr.SwinTransformerV2CrBlock", _WindowFamily("attn", "BHWC", method="_shifted_window_attn")),
    ("gcvit.GlobalContextVitBlock", _WindowFamily("attn", "BHWC", method="_window_attn", arguments=("q_global",))),
    ("maxxvit.PartitionAttentionCl", _WindowFamily("attn", "BHWC", method="_partition_attn")),
    ("maxxvit.PartitionAttention2d", _WindowFamily("attn", "BCHW", method="_partition_attn")),
    ("maxxvit.ParallelPartitionAttention", _WindowFamily("attn_block", "BHWC", method="_partition_attn")),
    # Windows partitioned in `forward`, with no shift or mask. The mixer runs within each window.
    ("davit.SpatialBlock", Family("attn", grid="window_size")),
    ("tiny_vit.TinyVitBlock", Family("attn", grid="window_size", positional=True, norm=True)),
    ("vision_transformer_sam.Block", Family("attn", "BHWC", positional=True)),
    ("hieradet_sam2.MultiScaleBlock", Family("attn", "BHWC")),
    # Layers along the token axis
    ("mlp_mixer.MixerBlock", Family("mlp_tokens", "BCT", positional=True)),
    ("mlp_mixer.ResBlock", Family("linear_tokens", "BCT", positional=True)),
    ("mlp_mixer.SpatialGatingUnit", Family("proj", "BCT", positional=True, gate=True, disables=("init_weights",))),
    # Convolutions and pooling
    ("convnext.ConvNeXtBlock", _ConvolutionFamily("conv_dw")),
    ("convmixer.Residual", _ConvolutionFamily("fn.0")),
    ("csatv2.Block", _ConvolutionFamily("dwconv")),
    ("edgenext.ConvBlock", _ConvolutionFamily("conv_dw")),
    ("efficientformer.MetaBlock2d", _ConvolutionFamily("token_mixer")),
    ("fasternet.MLPBlock", _ConvolutionFamily("spatial_mixing")),
    ("fastvit.RepMixerBlock", _ConvolutionFamily("token_mixer", residual=True)),
    ("iformer.ConvBlock", _ConvolutionFamily("mixer.module.0")),
    ("inception_next.MetaNeXtBlock", _ConvolutionFamily("token_mixer")),
    ("mambaout.GatedConvBlock", _ConvolutionFamily("conv")),
    ("nextvit.NextConvBlock", _ConvolutionFamily("mhca")),
    ("nextvit.NextTransformerBlock", _ConvolutionFamily("mhca")),
    ("rdnet.Block", _ConvolutionFamily("layers.0")),
    ("rdnet.BlockESE", _ConvolutionFamily("layers.0")),
    ("repvit.RepViTBlock", _ConvolutionFamily("token_mixer", residual=True)),
    ("starnet.Block", _ConvolutionFamily("dwconv")),
    ("swiftformer.ConvEncoder", _ConvolutionFamily("dwconv")),
    ("tinynext.SeBlock", _ConvolutionFamily("local")),
]

_FUSED_WITH_MLP = "its attention and its MLP share one projection"
_STRIDED_SAMPLE = "its tokens are a strided sample of the image"
_UNSUPPORTED_BLOCKS = {
    "efficientvim.EfficientViMBlock": "its head reads the old mixer's hidden state",
    "emo.iRMB": _FUSED_WITH_MLP,
    "gemma4_vit.Gemma4Block": "its samples can each have their own grid and padding",
    "hiera.HieraBlock": "its tokens are not in raster order",
    "mobilevit.MobileVitBlock": _STRIDED_SAMPLE,
    "mobilevit.MobileVitV2Block": _STRIDED_SAMPLE,
    "mvitv2.MultiScaleBlock": "its attention also pools the tokens and returns their new grid",
    "nest.NestLevel": "its tokens are grouped in blocks along an axis of their own",
    "tnt.Block": "it nests a transformer over pixels in one over patches",
    "vision_transformer.DiffParallelScalingBlock": _FUSED_WITH_MLP,
    "vision_transformer.ParallelScalingBlock": _FUSED_WITH_MLP,
}

# timm's classes are keyed by name, so that importing this module does not import timm.
_families: dict[type | str, list[Family]] = defaultdict(list)
for _name, _family in _TIMM_ROWS:
    _families[f"timm.models.{_name}"].append(_family)
_unsupported_reasons = {f"timm.models.{name}": reason for name, reason in _UNSUPPORTED_BLOCKS.items()}


def register_block(block: type[nn.Module], attribute: str, layout: str = "BTC", **options: Any) -> None:
    """Let `swap_mixers` replace a token mixer in all instances of a block class and its subclasses.

    Args:
        block: The block's class.
        attribute: The token mixer's path in the block. It may contain dots and wildcards.
        layout: The axes of the token mixer's input and output: "BTC", "BCT", "BCHW" or "BHWC".
        **options: The other fields of `Family`.
    """
    if not (isinstance(block, type) and issubclass(block, nn.Module)):
        raise UsageError(f"block must be a subclass of nn.Module, got {block!r}.")
    if not isinstance(attribute, str) or not attribute:
        raise UsageError(f"attribute must be the token mixer's name in the block, got {attribute!r}.")
    for part in str(layout).split("|"):
        if part not in _LAYOUTS:
            raise create_unknown_name_error("layout", part, _LAYOUTS)
    defaults = {field.name: field.default for field in fields(Family)}
    for name, value in options.items():
        if name not in defaults:
            raise create_unknown_name_error("block option", name, defaults)
        if isinstance(defaults[name], bool):
            require_bool(**{name: value})
        elif isinstance(defaults[name], tuple):
            options[name] = (value,) if isinstance(value, str) else tuple(value)
    if any(family.attribute == attribute for family in _get_direct_families(block)):
        raise UsageError(f"{block.__qualname__}.{attribute} is already registered.")
    _families[block].append(Family(attribute, layout, **options))


def get_families(cls: type) -> list[Family]:
    """The rows of `cls`, or of its nearest base class that has any."""
    return next(filter(None, map(_get_direct_families, cls.__mro__)), [])


def get_unsupported_reason(module: nn.Module) -> str | None:
    """Why a model that contains `module` cannot be swapped, or None."""
    if type(module).__name__.startswith("PatchDropout") and getattr(module, "prob", None):
        return "patch dropout removes tokens from the grid; create it with patch_drop_rate=0"
    reason = next(filter(None, map(_unsupported_reasons.get, map(get_qualified_name, type(module).__mro__))), None)
    return None if reason is None or get_families(type(module)) else reason


def _get_direct_families(cls: type) -> list[Family]:
    return _families.get(get_qualified_name(cls), []) + _families.get(cls, [])


def get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
