"""Small models and clips for the codec's tests."""

import torch

from tokenmixers.integrations.vct import Codec, VCTConfig, VideoModel, save_model
from tokenmixers.utils.video import merge_planes, split_planes, to_levels

VARIANTS = {
    "default": {},
    "no context": {"context_frames": 0},
    "one frame": {"context_frames": 1},
    "cross-attention": {"conditioning": "cross-attention", "heads": 2},
    "cross-attention, one frame": {"conditioning": "cross-attention", "context_frames": 1},
    "plain": {"ends": "plain", "conditioning": "cross-attention", "dropout": 0.1},
    "plain, no context": {"ends": "plain", "context_frames": 0, "residual_prediction": False},
    "several rates": {"quant_step": (8.0, 20.0, 50.0)},
    "grouped": {"ends": "grouped"},
}


def create_config(mixer, **options):
    return VCTConfig((mixer,), (mixer,), (mixer, mixer), **{"dim": 16} | options)


@torch.no_grad()
def create_random_model(config):
    """Every weight is perturbed, since zero-initialized output layers would mask the mixers."""
    model = VideoModel(config)
    for parameter in model.entropy.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def create_codec(model, path):
    save_model(model, path)
    return Codec(path)


def create_clip(length=3, height=20, width=36):
    """uint8 (length, height, width, 3), a moving pattern computed in integers. The fixtures depend on it."""
    time, row, column, color = torch.meshgrid(*map(torch.arange, (length, height, width, 3)), indexing="ij")
    return (90 + ((column + time) ** 2 // 7 + 3 * row + 11 * color) % 61).to(torch.uint8)


def create_yuv_clip(length=3, height=20, width=36, bit_depth=8):
    """`create_clip`'s channels as Y, U and V. With 10 bits, the two low bits vary. The fixtures depend on it."""
    clip = create_clip(length, height, width)
    return merge_planes(*split_planes(clip if bit_depth == 8 else 4 * clip.short() + clip % 3))


def to_float_frames(frames):
    """(T, 3, H, W) from 0 to 1, CompressAI's frame format."""
    return frames.movedim(-1, 1) / 255


def assert_decodes(codec, data, frames, quant_step=None):
    step = codec.model.config.resolve_quant_step(quant_step)
    for frame, decoded in zip(frames, codec.decode(data), strict=True):
        assert torch.equal(decoded.symbols, codec.symbols(frame, step))
        assert decoded.pixels.shape == frame.shape
        if codec.model.config.transform == "dct":
            assert (to_levels(decoded.pixels) - to_levels(frame)).square().mean().sqrt() < step
