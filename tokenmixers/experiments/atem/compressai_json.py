"""Curves as the JSON files that CompressAI's plot tools read."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from tokenmixers.experiments.atem.curves import average_clips
from tokenmixers.experiments.atem.metrics import Metrics
from tokenmixers.experiments.results import Results

DIRECTORY = "compressai"
_TIME_KEYS = {"encoding_time": "encode_seconds", "decoding_time": "decode_seconds"}
_DESCRIPTION = "Means over frames and then over clips. Mixers are means over seeds. Times are per frame."
# `report_files` recognizes the curves of reports without a manifest by the first sentence.
_POOLED_DESCRIPTION = (
    "All test clips pooled, with one MSE over all RGB samples. Mixers are means over seeds. Times are per frame."
)

Curves = Mapping[str, Sequence[Metrics]]


def list_curve_files(curve_names: Iterable[str]) -> list[str]:
    """Return a relative path for each curve. The paths are distinct on a case-insensitive file system too."""
    stems: dict[str, str] = {}
    for name in curve_names:
        stem = re.sub(r"[^\w+]", "-", name.replace(":", ""))[:100]
        while stem.lower() in stems:
            stem += "_"
        stems[stem.lower()] = stem
    return [f"{DIRECTORY}/{stem}.json" for stem in stems.values()]


def format_curves(mixers: Curves, anchors: Curves, results: Results) -> dict[str, bytes]:
    """Return each curve's file by relative path."""
    curves, contents = {**mixers, **anchors}, {}
    description = _POOLED_DESCRIPTION if results.get("is_psnr_pooled") else _DESCRIPTION
    estimated = {run["mixer"] for run in results["runs"] if run.get("is_estimate")}
    for path, (name, points) in zip(list_curve_files(curves), curves.items(), strict=True):
        rows = [_convert_point(point, results) for point in points]
        columns = {key: [row[key] for row in rows] for key in rows[0] if all(row.get(key) is not None for row in rows)}
        content = {"name": f"{name} (estimated)" if name in estimated else name, "description": description}
        contents[path] = f"{json.dumps(content | {'results': columns}, indent=1, allow_nan=False)}\n".encode()
    return contents


def _convert_point(point: Metrics, results: Results) -> dict[str, float | None]:
    means = point if results.get("is_psnr_pooled") else average_clips(point)
    clips, row = results["test"], {"bpp": means["bpp"]}
    if all("frame_rate" in clip for clip in clips):
        pixel_rates = [clip["width"] * clip["height"] * clip["frame_rate"] for clip in clips]
        bitrates = (record["bpp"] * rate for record, rate in zip(point["clips"], pixel_rates, strict=True))
        row["bitrate"] = fmean(bitrates) / 1000
    if results.get("color", "rgb") == "rgb":
        row |= {"psnr-rgb": means["psnr"], "ms-ssim-rgb": means.get("ms_ssim")}
    else:
        row |= {f"psnr-{name}": means.get(f"psnr_{name}") for name in ("y", "u", "v", "rgb")}
        row["psnr-yuv"] = (4 * means["psnr_y"] + means["psnr_u"] + means["psnr_v"]) / 6  # CompressAI's weights
    frame_count = sum(clip["frames"] for clip in clips)
    return row | {name: point[key] / frame_count for name, key in _TIME_KEYS.items() if key in point}
