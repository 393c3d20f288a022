"""Frame transforms with weights: one built from CompressAI's layers, and one from a pretrained image model."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tokenmixers.errors import UsageError, create_unknown_name_error
from tokenmixers.integrations.compressai.checkpoint import (
    METADATA_KEY,
    describe_architecture,
    get_registered_name,
    load_model,
    restore,
)
from tokenmixers.integrations.compressai.initialization import create_resettable
from tokenmixers.integrations.dry_run import dry_run_load
from tokenmixers.integrations.vct.config import DCT, LEARNED
from tokenmixers.integrations.vct.transform import MID_GRAY, Transform, average_chroma
from tokenmixers.integrations.weight_files import read_weight_file, verify_checksums
from tokenmixers.state_dicts import unwrap_keys, validate_storage
from tokenmixers.utils.records import is_record_file
from tokenmixers.utils.video import Color

# Imported after our integration, which names the missing extra and suppresses CompressAI's import warnings.
# isort: split
from compressai.layers import GDN
from compressai.models.utils import conv, deconv
from compressai.registry import MODELS
from compressai.zoo.pretrained import load_pretrained

NATIVE_STEP = 16  # the quantizer step that matches an image model's own rounding to integers
_TYPICAL_LATENT = 64


class NetworkTransform(Transform):
    """Networks g_a and g_s on NCHW tensors. Their inputs are (frames - OFFSET) / SPAN and latent / GAIN."""

    OFFSET: float
    SPAN: float
    GAIN: float
    g_a: nn.Module
    g_s: nn.Module
    channels: int

    def analyze_frames(self, frames: Tensor) -> Tensor:
        x = frames.to(next(self.g_a.parameters())).movedim(-1, 1)
        return self.g_a((x - self.OFFSET) / self.SPAN).to(x.dtype).movedim(1, -1) * self.GAIN

    def synthesize_frames(self, latent: Tensor) -> Tensor:
        y = latent.to(next(self.g_s.parameters())).movedim(-1, 1)
        return self.g_s(y / self.GAIN).to(y.dtype).movedim(1, -1) * self.SPAN + self.OFFSET

    def estimate_magnitude(self, step: float) -> Tensor:
        return torch.full((self.channels,), max(_TYPICAL_LATENT / step, 1))

    def set_trainable(self, trainable: bool) -> None:
        for network in (self.g_a, self.g_s):
            network.requires_grad_(trainable)


class LearnedTransform(NetworkTransform):
    """5x5 convolutions of stride 2 with GDN between them, after Ballé et al. (arXiv 1802.01436)."""

    OFFSET, SPAN, GAIN = MID_GRAY, 128, 256  # With a low GAIN the initial symbols are zero, which slows training.

    def __init__(self, patch: int, channels: int, color: Color = "rgb") -> None:
        super().__init__()
        self.color = color
        layer_count = patch.bit_length() - 1
        if patch < 2 or patch != 2**layer_count:
            raise UsageError(f"The learned transform requires patch to be a power of two of at least 2, got {patch}.")
        self.channels, widths = channels, [3] + [channels] * layer_count
        analysis: list[nn.Module] = []
        synthesis: list[nn.Module] = []
        for in_channels, out_channels in pairwise(widths):
            analysis += [conv(in_channels, out_channels), create_resettable(GDN, out_channels)]
        for in_channels, out_channels in pairwise(widths[::-1]):
            synthesis += [deconv(in_channels, out_channels), create_resettable(GDN, out_channels, inverse=True)]
        self.g_a, self.g_s = nn.Sequential(*analysis[:-1]), nn.Sequential(*synthesis[:-1])

    def synthesize_frames(self, latent: Tensor) -> Tensor:
        frames = super().synthesize_frames(latent)
        return average_chroma(frames) if self.color == "yuv420" else frames


class PretrainedTransform(NetworkTransform):
    """A copy of an image model's g_a and g_s. Its other weights stay frozen, and are kept for rebuilding it."""

    OFFSET, SPAN, GAIN = 0, 255, NATIVE_STEP

    def __init__(self, architecture: str, arguments: dict[str, Any] | None, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.image_model: Any = _rebuild_model(architecture, arguments, weights)
        if not all(isinstance(getattr(self.image_model, name, None), nn.Module) for name in ("g_a", "g_s")):
            raise UsageError(f"{architecture} has no g_a and g_s.")
        self.image_model.requires_grad_(False).eval()
        probe_size = 128
        with torch.no_grad():
            _, latent_size, _, self.channels = self.analyze_frames(torch.zeros(1, probe_size, probe_size, 3)).shape
        self.patch = probe_size // latent_size
        self.set_trainable(True)

    @property
    def g_a(self) -> nn.Module:  # type: ignore[override]
        return self.image_model.g_a

    @property
    def g_s(self) -> nn.Module:  # type: ignore[override]
        return self.image_model.g_s


def get_architecture(image_model: nn.Module) -> tuple[str, dict[str, Any] | None]:
    """Return the image model's name in CompressAI's registry, and its constructor arguments if they are known."""
    name = get_registered_name(image_model)
    if name is None:
        raise UsageError(
            f"{type(image_model).__name__} is not registered with CompressAI. "
            "Decorate it with compressai.registry.register_model(NAME)."
        )
    return name, describe_architecture(image_model)["arguments"] or None


def _rebuild_model(architecture: str, arguments: dict[str, Any] | None, weights: dict[str, Tensor]) -> nn.Module:
    """Prefers `arguments`, since CompressAI's `from_state_dict` supports neither swapped mixers nor all ELIC sizes."""
    if architecture not in MODELS:
        raise create_unknown_name_error("transform", architecture, [DCT, LEARNED, *MODELS])
    if arguments is not None:
        return restore(MODELS[architecture](**arguments), weights)
    try:
        return MODELS[architecture].from_state_dict(dict(weights))
    except (AttributeError, AssertionError, KeyError, RuntimeError) as error:
        raise UsageError(f"{architecture}'s from_state_dict cannot rebuild it from these weights: {error}") from error


def read_image_model(architecture: str, path: Path) -> nn.Module:
    """Load a file of `integrations.compressai`, a state dict, or a checkpoint of CompressAI's training script."""
    if not is_record_file(path, METADATA_KEY):
        weights = _read_weights(path)
        dry_run_load(lambda: _rebuild_model(architecture, None, weights), weights)
        return _rebuild_model(architecture, None, weights)
    image_model = load_model(path)
    if (stored_name := get_architecture(image_model)[0]) != architecture:
        raise UsageError(f"{path} contains the architecture {stored_name}, expected {architecture}.")
    return image_model


def _read_weights(path: Path) -> dict[str, Tensor]:
    """No code in the file is run."""
    stored = read_weight_file(path)
    verify_checksums(path)
    for key in ("network", "state_dict", "model_state_dict"):
        stored = stored.get(key, stored) if isinstance(stored, dict) else stored
    if not isinstance(stored, dict) or not all(isinstance(value, Tensor) for value in stored.values()):
        raise UsageError(f"{path} contains no state dict.")
    validate_storage(stored, path, path.stat().st_size)
    return load_pretrained(unwrap_keys(stored))
