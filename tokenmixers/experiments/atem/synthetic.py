"""VCT's shift, blur and fade clips, generated from the still images that scikit-image ships.

pan is our addition: a shift by exactly one token, which a model learns to follow in a few hundred steps.

Sizes, shifts and blurs are in tokens, so that they scale with the transform. VCT's tokens are 16 pixels wide.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import cycle

import numpy as np
import skimage.data
import torch
from skimage.filters import gaussian
from torch import Tensor

from tokenmixers.experiments.atem.clips import Clip, convert_clip
from tokenmixers.utils.video import Color

TRAIN_IMAGES = ("astronaut", "rocket", "immunohistochemistry", "hubble_deep_field")
VALIDATION_IMAGES = ("retina", "stereo_motorcycle")
TEST_IMAGES = ("coffee", "chelsea")
FRAME_COUNT = 12
SIZE_IN_TOKENS = 16
TRAIN_CLIP_COUNT, VALIDATION_CLIP_COUNT = 360, 48
MAX_SHIFT, MAX_BLUR, MAX_FADE = 2, 1 / 8, 0.2
TEST_STRENGTHS = {  # The two images alternate, and each gets one shift of whole tokens.
    "shift": (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 1.75),
    "blur": (-1 / 16, -1 / 16, 1 / 16, 1 / 16),
    "fade": (0.05, 0.05, 0.15, 0.15),
    "pan": (1, 1),
}
SWEEP_STRENGTHS = {
    "shift": (0, 0.25, 0.5, 1, 1.5, 2),
    "blur": (-1 / 8, -1 / 16, 0, 1 / 16, 1 / 8),
    "fade": (0, 0.05, 0.1, 0.2),
}


def create_training_clips(kinds: Sequence[str], patch: int, color: Color = "rgb") -> list[Clip]:
    return _create_random_clips(kinds, patch, color, TRAIN_IMAGES, TRAIN_CLIP_COUNT)


def create_validation_clips(kinds: Sequence[str], patch: int, color: Color = "rgb") -> list[Clip]:
    return _create_random_clips(kinds, patch, color, VALIDATION_IMAGES, VALIDATION_CLIP_COUNT)


def _create_random_clips(
    kinds: Sequence[str], patch: int, color: Color, image_names: Sequence[str], clip_count: int
) -> list[Clip]:
    """Equal numbers of each kind, with random crops and strengths."""
    rng, images, clips = np.random.default_rng(0), _load_images(image_names), []
    for _ in range(clip_count // len(kinds)):
        strengths = {
            "shift": rng.integers(MAX_SHIFT * patch + 1) / patch,
            "blur": rng.uniform(-MAX_BLUR, MAX_BLUR),
            "fade": rng.uniform(0, MAX_FADE),
            "pan": 1,
        }
        for kind in kinds:
            pair = [images[i] for i in rng.integers(len(images), size=2)]
            clips.append(create_clip(kind, _to_pixels(kind, strengths[kind], patch), pair, patch, rng))
    return [convert_clip(clip, color) for clip in clips]


def create_test_clips(kinds: Sequence[str], patch: int, color: Color = "rgb") -> list[Clip]:
    """Fixed strengths, on images that are held out from training."""
    rng, pairs = np.random.default_rng(1), _load_test_pairs()
    return [
        convert_clip(create_clip(kind, _to_pixels(kind, strength, patch), pair, patch, rng, name), color)
        for kind in kinds
        for strength, (name, pair) in zip(TEST_STRENGTHS[kind], cycle(pairs.items()))
    ]


@lru_cache(maxsize=1)
def create_sweep_clips(patch: int, color: Color = "rgb") -> dict[str, dict[float, list[Clip]]]:
    """For each kind and strength, a clip of each held-out image. All strengths start from the same crop."""
    pairs = _load_test_pairs()
    return {
        kind: {
            x: [
                convert_clip(create_clip(kind, x, pair, patch, np.random.default_rng(2)), color)
                for pair in pairs.values()
            ]
            for x in (_to_pixels(kind, strength, patch) for strength in strengths)
        }
        for kind, strengths in SWEEP_STRENGTHS.items()
    }


def create_clip(
    kind: str, strength: float, images: Sequence[np.ndarray], patch: int, rng: np.random.Generator, name: str = ""
) -> Clip:
    """Frame i is `images[0]`, moved `strength * i` pixels right and down, blurred with sigma `|strength| * i`
    (played backwards if negative), or faded to `images[1]` so that `(1 - strength) ** i` of it remains."""
    size, max_offset = SIZE_IN_TOKENS * patch, MAX_SHIFT * patch * (FRAME_COUNT - 1)
    area = _crop_square(images[0], size + max_offset, rng)
    first, end = area[max_offset:, max_offset:], _crop_square(images[1], size, rng)

    def create_frame(i: int) -> Tensor:
        if kind in ("shift", "pan"):
            offset = max_offset - int(strength) * i
            frame = area[offset : offset + size, offset : offset + size]
        elif kind == "blur":
            frame = gaussian(first, abs(strength) * (i if strength >= 0 else FRAME_COUNT - 1 - i), channel_axis=-1)
        else:
            frame = end + (1 - strength) ** i * (first - end)
        return torch.from_numpy(frame.round().astype(np.uint8))

    name = f"{name} {kind} {strength:g}".strip()
    return Clip(name, FRAME_COUNT, size, size, lambda: map(create_frame, range(FRAME_COUNT)))


def _to_pixels(kind: str, strength: float, patch: int) -> float:
    return {"blur": strength * patch, "fade": strength}.get(kind, round(strength * patch))


def _load_test_pairs() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each held-out image and the image that it fades to, by name."""
    images = _load_images(TEST_IMAGES)
    return {name: (images[i], images[i - 1]) for i, name in enumerate(TEST_IMAGES)}


def _load_images(names: Sequence[str]) -> list[np.ndarray]:
    """Float RGB in 0..255. A stereo pair gives its left image."""
    loaded = (getattr(skimage.data, name)() for name in names)
    return [(image[0] if isinstance(image, tuple) else image).astype(np.float32) for image in loaded]


def _crop_square(image: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random `size` x `size` crop. An image that is too small is padded by reflection."""
    if min(image.shape[:2]) < size:
        image = np.pad(image, [(0, max(size - length, 0)) for length in image.shape[:2]] + [(0, 0)], mode="symmetric")
    top, left = (rng.integers(length - size + 1) for length in image.shape[:2])
    return image[top : top + size, left : left + size]
