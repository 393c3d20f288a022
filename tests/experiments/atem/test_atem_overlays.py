import json
from fractions import Fraction

import pytest
from rich.progress import Progress

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem import overlays
from tokenmixers.experiments.atem.clips import Clip
from tokenmixers.experiments.atem.compressai_json import format_curves
from tokenmixers.experiments.atem.data import load_test_clips

PLANES = {"psnr-y": [40, 32], "psnr-u": [44, 40], "psnr-v": [48, 40]}
COMPRESSAI = {"name": "ssf", "results": {"q": ["b", "a"], "bitrate": [200, 50], "psnr-yuv": [42, 34.7], **PLANES}}


def create_dcvc_sequence(scale, pixels=200 * 100, is_yuv=True):
    def create_entry(bpp, psnr):
        planes = {"psnr_y": psnr - 1, "psnr_u": psnr + 2, "psnr_v": psnr + 4} if is_yuv else {}
        metrics = {"bpp": bpp, "psnr": psnr, "msssim": 0, **planes}
        counts = {"frame_pixel_num": pixels, "i_frame_num": 3, "p_frame_num": 93, "ave_i_frame_bpp": 9}
        return counts | {f"ave_all_frame_{key}": value for key, value in metrics.items()}

    return {"000": create_entry(2 * scale, 40), "001": create_entry(scale, 35)}


def create_clip(name="a.yuv", color="yuv420", width=200):
    return Clip(name, 96, 100, width, list, Fraction(50), color)


@pytest.fixture
def load_overlay(tmp_path):
    def load_overlay(content, *clips, encoding="utf-8", intra_period=None):
        path = tmp_path / "curve.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        (overlay,) = overlays.match_overlays([overlays.read_overlay(path)], clips or [create_clip()], intra_period)
        return overlay

    return load_overlay


def get_rates_and_psnrs(points):
    return [(point["bpp"], point["psnr"]) for point in points]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_compressai_bitrate_becomes_bpp_and_psnr_is_reweighted(load_overlay, encoding):
    overlay = load_overlay(COMPRESSAI, encoding=encoding)
    assert overlay["name"] == "ssf (published)" and "200x100 at 50 fps" in overlay["notes"][1]
    assert get_rates_and_psnrs(overlay["points"]) == [(0.05, 34), (0.2, 41.5)]


def test_compressai_file_without_results_key(load_overlay):
    content = {"bpp": [0.1, 0.2], "rgb_psnr": [30, 33], "y_psnr": [35, 38], "ms-ssim": [0.9, 0.95]}
    overlay = load_overlay(content, create_clip(color="rgb"))
    assert overlay["name"] == "curve (published)" and overlay["points"][1]["ms_ssim"] == 0.95
    assert get_rates_and_psnrs(overlay["points"]) == [(0.1, 30), (0.2, 33)]


def test_exported_curve_is_read_back(load_overlay):
    point = {"clips": [{"bpp": 0.5, "psnr_y": 32, "psnr_u": 40, "psnr_v": 48}]}
    results = {"color": "yuv420", "runs": [], "test": [create_clip().to_record() | {"frame_rate": 50}]}
    (data,) = format_curves({"cnn": [point]}, {}, results).values()
    assert json.loads(data)["results"]["bitrate"] == [500]
    assert get_rates_and_psnrs(load_overlay(data.decode())["points"]) == [(0.5, 35)]


@pytest.mark.parametrize("color", ["rgb", "yuv420"])
def test_dcvc_sequences_are_matched_by_name_and_frame_size(load_overlay, color):
    is_yuv = color != "rgb"
    content = {
        "HEVC_C": {"RaceHorses_400x100_30.yuv": create_dcvc_sequence(1, 400 * 100, is_yuv)},
        "HEVC_D": {"RaceHorses_200x100_30": create_dcvc_sequence(3, is_yuv=is_yuv)},
    }
    clips = create_clip("D/racehorses.y4m", color), create_clip("other.y4m", color)
    matched, missing = load_overlay(content, *clips)["sequences"]
    assert missing is None and matched["frames"] == 96 and matched["points"][0]["ms_ssim"] is None
    assert get_rates_and_psnrs(matched["points"]) == [(3, 35), (6, 40)]


@pytest.mark.parametrize(("intra_period", "warning_count"), [(32, 0), (96, 1), (None, 1)])
def test_dcvc_intra_frame_count_is_checked_under_another_sequence_name(load_overlay, intra_period, warning_count):
    content = {"UVG": {"ReadySteadyGo_200x100.yuv": create_dcvc_sequence(1)}}
    warnings = load_overlay(content, create_clip("ReadySetGo.y4m"), intra_period=intra_period)["warnings"]
    assert len(warnings) == warning_count and all("(3 instead of 1)" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "converted to RGB by their tags"),
        ({"rgb_conversion": "compressai"}, None),
        ({"color": "yuv420"}, None),
        ({"color": "yuv420", "test_side": 8}, "downscaled"),
    ],
)
def test_overlay_warns_of_other_test_frames(load_overlay, tmp_path, options, expected):
    (path := tmp_path / "a_16x8_420.yuv").write_bytes(bytes(16 * 8 * 3 // 2))
    clips = load_test_clips(path, Progress(disable=True), **options)
    warnings = load_overlay({"bpp": [2, 1], "psnr-rgb": [38, 30], **PLANES}, *clips)["warnings"]
    assert [expected in warning for warning in warnings] == ([True] if expected else [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("bpp,psnr\n0.1,30", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ([1, 2], "JSON list, not an object"),
        ({"version": 3, "runs": []}, "neither CompressAI's .* nor DCVC's .* keys are: version, runs"),
        ({"bpp": [1, 2, 3], **PLANES}, "one length"),
        ({"bpp": [1, "2"], **PLANES}, 'bpp must be a positive number, got "2"'),
        ({"bpp": [1, float("nan")], **PLANES}, "bpp must be a positive number, got NaN"),
        ({"bpp": [1, 2], "ms-ssim": [12, 15], **PLANES}, "ms-ssim must be .* at most 1, got 12"),
        ({"bpp": [1, 2], "psnr-rgb": [30, 33]}, "study is in yuv420 and needs psnr_y, .* has psnr_rgb"),
        (
            {"UVG": {"Beauty.yuv": create_dcvc_sequence(1)}},
            r"none of its sequences \(Beauty.yuv\) .* a.yuv \(200x100\)",
        ),
        ({name: {"a.yuv": create_dcvc_sequence(1)} for name in "AB"}, "2 of its sequences match"),
    ],
    ids=range(11),
)
def test_invalid_overlay_is_rejected(load_overlay, content, message):
    with pytest.raises(UsageError, match=f"overlay .*curve.json: .*{message}"):
        load_overlay(content)


def test_bitrate_is_rejected_for_mixed_formats(load_overlay):
    with pytest.raises(UsageError, match=r"several formats \(100x100 at 50 fps, 200x100 at 50 fps\)"):
        load_overlay(COMPRESSAI, create_clip(), create_clip(width=100))
