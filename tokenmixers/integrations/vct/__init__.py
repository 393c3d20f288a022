"""A video codec after VCT (Mentzer et al. 2022, arXiv 2206.07307) whose entropy model takes any token mixer.

It requires the `experiments` or the `compressai` extra. Learned transforms require the `compressai` extra.
"""

from tokenmixers.integrations.coding import DecodeError
from tokenmixers.integrations.vct.checkpoint import load_model, save_model
from tokenmixers.integrations.vct.codec import Codec, DecodedFrame
from tokenmixers.integrations.vct.config import VCTConfig
from tokenmixers.integrations.vct.estimate import FrameEstimate, estimate_frames
from tokenmixers.integrations.vct.video_model import VideoModel
from tokenmixers.utils.video import ColorTags, Playback

__all__ = [
    "Codec",
    "ColorTags",
    "DecodeError",
    "DecodedFrame",
    "FrameEstimate",
    "Playback",
    "VCTConfig",
    "VideoModel",
    "estimate_frames",
    "load_model",
    "save_model",
]
