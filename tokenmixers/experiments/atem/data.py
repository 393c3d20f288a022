"""The training, validation and test sets, validated before training starts."""

import math
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

from rich.progress import Progress

from tokenmixers.errors import UsageError, require_int
from tokenmixers.experiments.atem.clips import Clip, SourceFrames
from tokenmixers.experiments.atem.conditions import RgbConversion
from tokenmixers.experiments.video.color import CONVERTED_TAGS
from tokenmixers.experiments.video.duplicates import DuplicateFinder, PerceptualFingerprint, find_identical_files
from tokenmixers.experiments.video.finding import find_videos
from tokenmixers.experiments.video.image_sequence import ImageSequence
from tokenmixers.experiments.video.planes import YUV420_BIT_DEPTHS, get_yuv420_bit_depth, is_yuv_format
from tokenmixers.experiments.video.source import VideoSource
from tokenmixers.experiments.video.vimeo import Split
from tokenmixers.utils.video import Color

CACHE_BYTES = 256 << 20
# A set with more image sequences than this, such as Vimeo-90k, is opened without decoding them.
MAX_DECODED_SEQUENCES = 500
# Seekable training sources are subsampled to this many pixels for validation.
SAMPLED_PIXELS = 10**9
# Opening a frame costs about as much as decoding this many pixels.
_FRAME_COST = 100_000


def load_videos(train: Path, test: Path, *arguments: Any, **options: Any) -> tuple[list[Clip], list[Clip]]:
    """Return the training and test clips of `load_video_sets`, with no validation set."""
    return load_video_sets(train, test, None, *arguments, **options)[:2]


def load_video_sets(
    train: Path,
    test: Path,
    validation: Path | None,
    progress: Progress,
    test_frames: int | None = None,
    test_side: int | None = None,
    min_frames: int = 3,
    color: Color = "rgb",
    rgb_conversion: RgbConversion = "tags",
) -> tuple[list[Clip], list[Clip], list[Clip]]:
    """Return the training, test and validation clips. Raises `UsageError` for a corrupt video or a clip in two sets.

    Training and validation clips must have at least `min_frames` frames, and are converted to `color` if they have
    another format. The other arguments are those of `load_test_clips`.
    """
    _validate_limits(test_frames=test_frames, test_side=test_side, min_frames=min_frames)
    sources = {
        "training": _open_sources(train, "train", progress),
        "validation": {} if validation is None else _open_sources(validation, "train", progress),
        "test": _open_sources(test, "test", progress),
    }
    for first, second in combinations(sources, 2):
        _reject_identical_files(sources[first], sources[second], (first, second))
    test_clips, fingerprints = _scan_test_set(sources["test"], progress, test_frames, test_side, color, rgb_conversion)
    finders = {"test": DuplicateFinder(fingerprints)}

    def scan_set(set_name: str) -> Iterator[tuple[Clip, PerceptualFingerprint]]:
        stride, description = _compute_sampling_stride(sources[set_name]), f"Checking {set_name} videos"
        for name, length, fingerprint in _scan_sources(sources[set_name], None, stride, progress, description):
            if length < min_frames:
                raise UsageError(f"The {set_name} video {name} has {length} frame(s) but needs at least {min_frames}.")
            for other_set, finder in finders.items():
                if (duplicate := finder.find_duplicate(fingerprint)) is not None:
                    raise _create_overlap_error((set_name, other_set), name, duplicate, "have the same frames")
            yield _create_clip(name, sources[set_name][name], length, color), fingerprint

    scanned = list(scan_set("validation")) if sources["validation"] else []
    finders["validation"] = DuplicateFinder({clip.name: fingerprint for clip, fingerprint in scanned})
    return [clip for clip, _ in scan_set("training")], test_clips, [clip for clip, _ in scanned]


def load_test_clips(
    test: Path,
    progress: Progress,
    test_frames: int | None = None,
    test_side: int | None = None,
    color: Color = "rgb",
    rgb_conversion: RgbConversion = "tags",
) -> list[Clip]:
    """Return the clips of a test set. Raises `UsageError` for a corrupt video, or one that does not fit `color`.

    Args:
        test: A video, a directory of videos or frames, or Vimeo-90k.
        progress: Shows the progress of the checks.
        test_frames: Clips are truncated to this length.
        test_side: Clips are downscaled by the smallest integer factor that makes their height and width at most this.
        color: "yuv420" takes each source's own planes, which must be 4:2:0 of 8 or 10 bits.
        rgb_conversion: That of the test conditions.
    """
    _validate_limits(test_frames=test_frames, test_side=test_side)
    sources = _open_sources(test, "test", progress)
    return _scan_test_set(sources, progress, test_frames, test_side, color, rgb_conversion)[0]


def _validate_limits(**limits: int | None) -> None:
    require_int(1, **{name: value for name, value in limits.items() if value is not None})


def _scan_test_set(
    sources: dict[str, VideoSource],
    progress: Progress,
    max_frames: int | None,
    max_size: int | None,
    color: Color,
    rgb_conversion: RgbConversion,
) -> tuple[list[Clip], dict[str, PerceptualFingerprint]]:
    # A converted test clip would be scored against frames that are not the source's.
    for source in sources.values():
        if color == "yuv420":
            get_yuv420_bit_depth(source.path, source.pixel_format, "use a model trained with --color rgb")
        elif rgb_conversion != "tags" and is_yuv_format(source.pixel_format):
            get_yuv420_bit_depth(source.path, source.pixel_format, f"omit --conditions {rgb_conversion}")
    clips, fingerprints, free_bytes = [], {}, CACHE_BYTES
    for name, length, fingerprint in _scan_sources(sources, max_frames, 1, progress, "Checking test videos"):
        clips.append(_create_clip(name, sources[name], length, color, rgb_conversion, max_size, free_bytes))
        if (clip_bytes := _count_bytes(clips[-1].pixels, clips[-1].bit_depth)) <= free_bytes:
            free_bytes -= clip_bytes
        fingerprints[name] = fingerprint
    return clips, fingerprints


def _count_bytes(pixels: int, bit_depth: int) -> int:
    return 3 * pixels * math.ceil(bit_depth / 8)


def _open_sources(path: Path, split: Split, progress: Progress) -> dict[str, VideoSource]:
    """Read only the headers, so that an unreadable file is reported before any video is decoded."""
    openers = list(find_videos(Path(path), split).items())
    return {name: opener() for name, opener in progress.track(openers, description=f"Opening the {split} set")}


def _scan_sources(
    sources: dict[str, VideoSource], max_frames: int | None, stride: int, progress: Progress, description: str
) -> Iterator[tuple[str, int, PerceptualFingerprint]]:
    """Yield each source's name, length and fingerprint. Decoding also detects corruption before training."""
    decode_sequences = sum(isinstance(source, ImageSequence) for source in sources.values()) <= MAX_DECODED_SEQUENCES
    empty_fingerprint = PerceptualFingerprint.from_thumbnails([])
    for name, source in progress.track(list(sources.items()), description=description):
        if source.length is None:
            thumbnails = list(source.read_thumbnails(None if max_frames is None else range(max_frames)))
            yield name, len(thumbnails), PerceptualFingerprint.from_thumbnails(thumbnails)
            continue
        length = min(source.length, max_frames or source.length)
        if isinstance(source, ImageSequence) and not decode_sequences:
            yield name, length, empty_fingerprint
            continue
        step = max(1, min(stride, length // 3))
        if isinstance(source, ImageSequence) and step > 1:
            source.validate_headers()
        thumbnails = list(source.read_thumbnails(range(0, length, step)))
        yield name, length, PerceptualFingerprint.from_thumbnails(thumbnails, step)


def _compute_sampling_stride(sources: dict[str, VideoSource]) -> int:
    seekable = ((source.length, source.frame_size) for source in sources.values() if source.length is not None)
    return math.ceil(sum(length * (math.prod(size) + _FRAME_COST) for length, size in seekable) / SAMPLED_PIXELS)


def _create_clip(
    name: str,
    source: VideoSource,
    length: int,
    color: Color,
    rgb_conversion: RgbConversion = "tags",
    max_size: int | None = None,
    free_bytes: int = 0,
) -> Clip:
    size = source.frame_size
    factor = 1 if max_size is None else max(size) // (max_size + 1) + 1
    height, width = size[0] // factor, size[1] // factor
    if not height * width:
        raise UsageError(f"{name} is {size[1]}x{size[0]}, too narrow to downscale to test_side={max_size}.")
    bit_depth = YUV420_BIT_DEPTHS.get(source.pixel_format, 8) if color == "yuv420" else 8
    use_cache = _count_bytes(length * height * width, bit_depth) <= free_bytes
    frames = SourceFrames(source, length, factor, use_cache, color, rgb_conversion)
    tags = None if color == "rgb" else source.color_tags if source.pixel_format in YUV420_BIT_DEPTHS else CONVERTED_TAGS
    return Clip(name, length, height, width, frames, source.nominal_frame_rate, color, bit_depth, rgb_conversion, tags)


def _reject_identical_files(
    first: dict[str, VideoSource], second: dict[str, VideoSource], set_names: tuple[str, str]
) -> None:
    for name, duplicate in find_identical_files(first, second) if second else ():
        if next(first[name].list_files()).samefile(next(second[duplicate].list_files())):
            raise UsageError(f"{second[duplicate].path} is in {_format_sets(set_names)}. Move it out of one.")
        raise _create_overlap_error(set_names, name, duplicate, "are copies of each other")


def _create_overlap_error(set_names: tuple[str, str], name: str, duplicate: str, reason: str) -> UsageError:
    return UsageError(f"The same clip is in {_format_sets(set_names)}: {name} and {duplicate} {reason}.")


def _format_sets(set_names: tuple[str, str]) -> str:
    return f"both the {set_names[0]} and the {set_names[1]} set"
