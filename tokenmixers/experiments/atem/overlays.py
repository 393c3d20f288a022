"""Reads published curves from CompressAI's and DCVC's JSON files, and matches them with the test clips."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem.clips import Clip, SourceFrames
from tokenmixers.experiments.atem.curves import PLANE_METRICS
from tokenmixers.experiments.atem.metrics import Metrics
from tokenmixers.experiments.atem.sequence_classes import parse_sequence_name
from tokenmixers.experiments.results import JsonObject
from tokenmixers.experiments.video.planes import is_yuv_format
from tokenmixers.utils.lists import format_truncated_list

MAX_FILE_BYTES = 256 << 20
# CompressAI's `psnr-yuv` is not read, because it weights the planes 4:1:1.
_COMPRESSAI_KEYS = {
    "bpp": "bpp",
    "bitrate": "kbps",
    **dict.fromkeys(("psnr-rgb", "psnr", "rgb_psnr"), "psnr_rgb"),
    **dict.fromkeys(("ms-ssim-rgb", "ms-ssim"), "ms_ssim_rgb"),
    **{key: f"psnr_{plane}" for plane in "yuv" for key in (f"psnr-{plane}", f"{plane}_psnr")},
}
_DCVC_PREFIX = "ave_all_frame_"


class PublishedCurve(NamedTuple):
    sequence: str | None  # None for a mean over a test set
    points: list[Metrics]
    frame_count: int | None = None
    frame_pixels: int | None = None
    intra_frame_count: int | None = None


class OverlayFile(NamedTuple):
    path: Path
    name: str
    curves: list[PublishedCurve]


def read_overlay(path: Path) -> OverlayFile:
    """Raises UsageError unless `path` holds CompressAI's or DCVC's results."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MB")
        content = json.loads(path.read_bytes())  # Given bytes, json detects UTF-16 and a byte order mark.
        if not isinstance(content, dict):
            raise ValueError(f"it holds a JSON {type(content).__name__}, not an object")
        columns = content.get("results", content)
        if isinstance(columns, dict) and columns.keys() & {"bpp", "bitrate"}:
            return OverlayFile(path, str(content.get("name") or path.stem), [_parse_compressai(columns)])
        if curves := _parse_dcvc(content):
            return OverlayFile(path, path.stem, curves)
        raise ValueError(
            f"it has neither CompressAI's results.bpp or results.bitrate, nor DCVC's CLASS.SEQUENCE.RATE."
            f"{_DCVC_PREFIX}bpp. Its keys are: {format_truncated_list(content) or 'none'}"
        )
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _create_error(path, f"it is not valid JSON: {error}") from error
    except (OSError, ValueError) as error:
        raise _create_error(path, error.strerror if isinstance(error, OSError) else error) from error


def match_overlays(
    files: Sequence[OverlayFile], clips: Sequence[Clip], intra_period: int | None = None
) -> list[JsonObject]:
    """Return the value of `overlays` in results.json. Raises UsageError for a file that does not apply to `clips`."""
    overlays: dict[str, JsonObject] = {}
    for file in files:
        name = f"{file.name} (published)"
        name = f"{file.name} (published, {len(overlays) + 1})" if name in overlays else name
        try:
            if file.curves[0].sequence is None:
                overlay = _match_set_mean(file.curves[0], clips)
            else:
                overlay = _match_sequences(file.curves, clips, intra_period)
        except ValueError as error:
            raise _create_error(file.path, error) from error
        if any(map(_is_converted_by_tags, clips)):
            overlay["warnings"].append(
                "The test clips were converted to RGB by their tags. A curve that was measured with another conversion "
                "is not comparable: pass --conditions dcvc or compressai to use that project's conversion."
            )
        overlays[name] = {"name": name, **overlay}
    return list(overlays.values())


def _is_converted_by_tags(clip: Clip) -> bool:
    has_yuv_source = isinstance(clip.frames, SourceFrames) and is_yuv_format(clip.frames.source.pixel_format)
    return has_yuv_source and (clip.color, clip.rgb_conversion) == ("rgb", "tags")


def _parse_compressai(columns: JsonObject) -> PublishedCurve:
    """A file for one sequence at one rate has numbers in place of lists."""
    values = {key: columns[key] if isinstance(columns[key], list) else [columns[key]] for key in columns}
    lengths = {key: len(column) for key, column in values.items() if key in _COMPRESSAI_KEYS}
    if len(set(lengths.values())) > 1 or not all(lengths.values()):
        raise ValueError(f"its lists must have one length above 0, got {lengths}")
    rows = (dict(zip(lengths, row, strict=True)) for row in zip(*(values[key] for key in lengths), strict=True))
    return PublishedCurve(None, [{_COMPRESSAI_KEYS[key]: _get_number(row, key) for key in row} for row in rows])


def _parse_dcvc(content: JsonObject) -> list[PublishedCurve]:
    def list_objects(parent: JsonObject) -> list[tuple[str, JsonObject]]:
        return [(key, value) for key, value in parent.items() if isinstance(value, dict)]

    curves = []
    for _, sequences in list_objects(content):
        for sequence, rates in list_objects(sequences):
            if entries := [entry for _, entry in list_objects(rates) if f"{_DCVC_PREFIX}bpp" in entry]:
                first = {key: value for key, value in entries[0].items() if isinstance(value, int)}
                frame_count = first.get("i_frame_num", 0) + first.get("p_frame_num", 0)
                try:
                    points = list(map(_parse_dcvc_point, entries))
                except ValueError as error:
                    raise ValueError(f"in the sequence {sequence}, {error}") from error
                counts = frame_count or None, first.get("frame_pixel_num"), first.get("i_frame_num")
                curves.append(PublishedCurve(sequence, points, *counts))
    return curves


def _parse_dcvc_point(entry: JsonObject) -> Metrics:
    """DCVC writes 0 for a metric that it did not compute. In a YUV test, its `psnr` and `msssim` are in YUV."""
    is_yuv = bool(entry.get(f"{_DCVC_PREFIX}psnr_y"))
    keys = {key: key for key in PLANE_METRICS} if is_yuv else {"psnr": "psnr_rgb"}
    if entry.get(f"{_DCVC_PREFIX}msssim"):
        keys["msssim"] = "ms_ssim_yuv" if is_yuv else "ms_ssim_rgb"
    return {name: _get_number(entry, _DCVC_PREFIX + key) for key, name in {"bpp": "bpp", **keys}.items()}


def _get_number(entry: Mapping[str, Any], key: str) -> float:
    value, limit = entry.get(key), 1 if "ssim" in key else math.inf
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= limit or value == math.inf:
        expected = "a number above 0 and at most 1" if limit == 1 else "a positive number"
        raise ValueError(f"{key} must be {expected}, got {json.dumps(value)[:40]}")
    return value


def _match_set_mean(curve: PublishedCurve, clips: Sequence[Clip]) -> JsonObject:
    notes = ["The file does not list its sequences or frames: check that they are the test clips."]
    points, warnings = curve.points, []
    if any(clip.is_downscaled for clip in clips):
        warnings.append("--test-side downscaled the test clips, so a curve of the original clips is not comparable.")
    if "bpp" not in points[0]:
        formats = {f"{clip.width}x{clip.height} at {float(clip.frame_rate):g} fps" for clip in clips}
        if len(formats) > 1:
            listed = format_truncated_list(sorted(formats))
            raise ValueError(f"its bitrate in kbit/s gives no bpp for test clips of several formats ({listed})")
        notes.append(f"Its bitrates were converted to bpp for {formats.pop()}, the format of the test clips.")
        pixel_rate = clips[0].width * clips[0].height * float(clips[0].frame_rate)
        points = [point | {"bpp": 1000 * point["kbps"] / pixel_rate} for point in points]
    return {"points": _convert_points(points, clips[0].color), "notes": notes, "warnings": warnings}


def _match_sequences(curves: Sequence[PublishedCurve], clips: Sequence[Clip], intra_period: int | None) -> JsonObject:
    """A sequence with another frame count is kept for the plots. `compare_with_overlay` gives it no BD-rate."""
    sequences: list[JsonObject | None] = []
    intra_mismatches = []
    for clip in clips:
        name, frame_pixels = parse_sequence_name(clip.name), clip.height * clip.width
        matches = [
            curve
            for curve in curves
            if parse_sequence_name(str(curve.sequence)) == name and curve.frame_pixels in (None, frame_pixels)
        ]
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} of its sequences match the test clip {clip.name}")
        if not matches:
            sequences.append(None)
            continue
        (curve,), intra_count = matches, math.ceil(clip.length / (intra_period or clip.length))
        frame_count = curve.frame_count or clip.length
        sequences.append({"frames": frame_count, "points": _convert_points(curve.points, clip.color)})
        if frame_count == clip.length and curve.intra_frame_count not in (None, intra_count):
            intra_mismatches.append(f"{clip.name} ({curve.intra_frame_count} instead of {intra_count})")
    if not any(sequences):
        published = format_truncated_list(str(curve.sequence) for curve in curves)
        tested = format_truncated_list(
            f"{PurePosixPath(clip.name).name} ({clip.width}x{clip.height})" for clip in clips
        )
        raise ValueError(f"none of its sequences ({published}) has the name and frame size of a test clip: {tested}")
    warning = f"Its intra frame count differs in {format_truncated_list(intra_mismatches)}. Set --intra-period."
    return {"sequences": sequences, "notes": [], "warnings": [warning] if intra_mismatches else []}


def _convert_points(points: Sequence[Metrics], color: str) -> list[Metrics]:
    """Return points with the keys of a run in `color`, in order of increasing rate."""
    converted = []
    for point in sorted(points, key=lambda point: point["bpp"]):
        required = ("psnr_rgb",) if color == "rgb" else PLANE_METRICS
        if not point.keys() >= set(required):
            found = ", ".join(key for key in point if key.startswith("psnr")) or "no PSNR"
            raise ValueError(f"the study is in {color} and needs {', '.join(required)}, but the file has {found}")
        metrics = {key: point[key] for key in ("bpp", *required)}
        psnr = point["psnr_rgb"] if color == "rgb" else (6 * point["psnr_y"] + point["psnr_u"] + point["psnr_v"]) / 8
        converted.append(metrics | {"psnr": psnr, "ms_ssim": point.get(f"ms_ssim_{color[:3]}")})
    return converted


def _create_error(path: Path, cause: object) -> UsageError:
    return UsageError(f"Cannot use the overlay {path}: {cause}.")
