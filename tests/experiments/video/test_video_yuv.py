from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.finding import open_video, read_frames
from tokenmixers.experiments.video.writing import write_video
from tokenmixers.experiments.video.yuv_names import parse_yuv_name

HD, NTSC = (1920, 1080), Fraction(30000, 1001)
BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
COLOR = 120, 90, 170


def compute_expected_rgb(y, u, v, weights=BT601, full_range=False):
    kr, kb = weights
    luma, chroma_range = (y / 255, 255) if full_range else ((y - 16) / 219, 224)
    red = luma + 2 * (1 - kr) * (v - 128) / chroma_range
    blue = luma + 2 * (1 - kb) * (u - 128) / chroma_range
    return 255 * np.array([red, (luma - kr * red - kb * blue) / (1 - kr - kb), blue])


def create_planes(color, counts, depth=8):
    return (np.repeat(color, counts) << depth - 8).astype("u1" if depth == 8 else "<u2").tobytes()


@pytest.mark.parametrize(
    ("name", "size", "rate", "pixel_format"),
    [
        ("name_1920x1080_120fps_420_8bit", HD, 120, "yuv420p"),
        ("Beauty_1920x1080_120fps_420_8bit_YUV", HD, 120, "yuv420p"),
        ("BasketballDrive_1920x1080_50", HD, 50, "yuv420p"),
        ("ArenaOfValor_1920x1080_60_8bit_420", HD, 60, "yuv420p"),
        ("Tango2_3840x2160_60fps_10bit_420", (3840, 2160), 60, "yuv420p10le"),
        ("Kimono1_1920x1080_24_10bit_444", HD, 24, "yuv444p10le"),
        ("videoSRC01_1920x1080_30", HD, 30, "yuv420p"),
        ("akiyo_cif", (352, 288), 25, "yuv420p"),
        ("akiyo_cif_001", (352, 288), 25, "yuv420p"),
        ("foreman_qcif", (176, 144), 25, "yuv420p"),
        ("city_4cif_30Hz", (704, 576), 30, "yuv420p"),
        ("blue_sky_1080p25", HD, 25, "yuv420p"),
        ("a_1080p5994", HD, 2 * NTSC, "yuv420p"),
        ("ducks_take_off_444_720p50", (1280, 720), 50, "yuv444p"),
        ("a_1920x1080_yuv420p10le", HD, 25, "yuv420p10le"),
        ("A_1920X1080_29.97FPS_P420_10B", HD, NTSC, "yuv420p10le"),
        ("a-1920x1080p30-422p12", HD, 30, "yuv422p12le"),
        ("a 1920x1080 30000_1001fps 16-bit", HD, NTSC, "yuv420p16le"),
        ("a_1920x1080_420", HD, 25, "yuv420p"),
        ("a_1920x1080_10_bit", HD, 25, "yuv420p10le"),
        ("a_1920x1080_44410bit", HD, 25, "yuv444p10le"),
        ("a_1920x1080_10bit444", HD, 25, "yuv444p10le"),
        ("a_1920x1080_yuv444p12be", HD, 25, "yuv444p12be"),
        ("a_1920x1080_400", HD, 25, "gray"),
        ("a_1920x1080_gray10le", HD, 25, "gray10le"),
        ("gray_wolf_400_1920x1080_10bit", HD, 25, "yuv420p10le"),
        ("a_1920x1080_300frames", HD, 25, "yuv420p"),
        ("a_1080p_960x540_nv12", (960, 540), 25, "nv12"),
    ],
)
def test_parse_yuv_name_accepts_common_spellings(name, size, rate, pixel_format):
    yuv_format = parse_yuv_name(Path(f"{name}.yuv"))
    assert (yuv_format.size, yuv_format.frame_rate, yuv_format.pixel_format) == (size, rate, pixel_format)


@pytest.mark.parametrize("depth", [8, 10, 12, 16])
@pytest.mark.parametrize(("chroma", "chroma_samples"), [("420", 12), ("422", 20), ("444", 35)])
@pytest.mark.parametrize("variant", ["yuv", "y4m"])
def test_chroma_formats_and_depths_at_odd_size(tmp_path, variant, chroma, chroma_samples, depth):
    colors = [(100 + 20 * index, 90, 170) for index in range(3)]
    frames = [create_planes(color, [35, chroma_samples, chroma_samples], depth) for color in colors]
    if variant == "y4m":
        header = f"YUV4MPEG2 W7 H5 F30000:1001 Ip C{chroma}{f'p{depth}' if depth > 8 else ''}\n"
        frames = [header.encode(), b"FRAME\n", frames[0], b"FRAME Xnote\n", frames[1], b"FRAME\n", frames[2]]
    path = tmp_path / f"a_7x5_29.97fps_{chroma}_{depth}bit.{variant}".upper()
    path.write_bytes(b"".join(frames))
    source = open_video(path)
    assert (source.length, source.frame_size, source.frame_rate) == (3, (5, 7), NTSC)
    for frame, color in zip([*source.frames(), *source.frames([2])], [*colors, colors[2]], strict=True):
        assert np.abs(frame.numpy() - compute_expected_rgb(*color)).max() < 0.6


@pytest.mark.parametrize(
    ("tags", "spelling", "weights", "full_range"),
    [
        ({}, "", BT601, False),
        ({"colorspace": 1, "color_range": 1}, "bt709", BT709, False),
        ({"colorspace": 9, "color_range": 1}, "BT2020", BT2020, False),
        ({"colorspace": 5, "color_range": 2}, "fullrange", BT601, True),
    ],
)
def test_yuv_conversion_uses_tagged_matrix_and_range(tmp_path, tags, spelling, weights, full_range):
    raw = tmp_path / f"a_16x16_{spelling}.yuv"
    raw.write_bytes(create_planes(COLOR, [256, 64, 64]))
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", rate=25, width=16, height=16)
        frame = av.VideoFrame.from_ndarray(np.fromfile(raw, np.uint8).reshape(24, 16), format="yuv420p")
        for tag, value in tags.items():
            setattr(stream.codec_context, tag, value)
            setattr(frame, tag, value)
        container.mux([*stream.encode(frame), *stream.encode()])
    for path in (raw, tmp_path / "a.mkv"):
        assert np.abs(next(read_frames(path)).numpy() - compute_expected_rgb(*COLOR, weights, full_range)).max() < 0.6


@pytest.mark.parametrize(
    ("tags", "counts", "color"),
    [
        ("Cmono XCOLORRANGE=FULL", [64, 0, 0], [120] * 3),
        ("C411", [64, 16, 16], compute_expected_rgb(*COLOR)),
        ("C420paldv", [64, 16, 16], compute_expected_rgb(*COLOR)),
        ("C420jpeg XCOLORRANGE=FULL", [64, 16, 16], compute_expected_rgb(*COLOR, full_range=True)),
        ("C444alpha", [64, 64, 128], compute_expected_rgb(*COLOR)),
    ],
)
def test_uncommon_y4m_pixel_formats_are_read(tmp_path, tags, counts, color):
    (tmp_path / "a.y4m").write_bytes(f"YUV4MPEG2 W8 H8 F25:1 {tags}\nFRAME\n".encode() + create_planes(COLOR, counts))
    assert np.abs(next(read_frames(tmp_path / "a.y4m")).numpy() - color).max() < 0.6


@pytest.mark.parametrize(
    ("stored", "name", "message"),
    [
        ("yuv420p", "carphone", "does not specify its frame size"),
        ("yuv420p", "a_180x144", "5.867 such frames"),
        ("yuv420p", "a_176x144_352x288", "two sizes"),
        ("yuv420p", "a_qcif_420_444", "two chroma formats"),
        ("yuv420p", "a_qcif_10bit", "not 10 bits"),
        ("yuv420p10le", "a_qcif", "more than 8 bits"),
        ("yuv420p10le", "a_qcif_8bit", "more than 8 bits"),
        ("yuv420p12le", "a_qcif", "more than 8 bits"),
        ("yuv420p16le", "a_qcif", "more than 8 bits"),
        ("yuv420p10le", "a_qcif_12bit", "not 12 bits"),
        ("yuv420p10le", "a_qcif_16bit", "not 16 bits"),
        ("yuv420p12le", "a_qcif_10bit", "not 10 bits"),
        ("yuv444p", "a_qcif", "not look like 4:2:0"),
        ("yuv422p", "a_qcif", "not look like 4:2:0"),
        ("yuv444p10le", "a_qcif_10bit", "not look like 4:2:0"),
    ],
)
def test_misnamed_yuv_file_is_rejected_with_hint(tmp_path, video_encoder, carphone, stored, name, message):
    path = video_encoder(tmp_path / f"{name}.yuv", carphone[:6], "rawvideo", stored)
    with pytest.raises(UsageError, match=f"{message}.*Name the file like"):
        open_video(path)


@pytest.mark.parametrize("variant", ["noise", "black", "stripes"])
def test_extreme_8_bit_frames_pass_depth_check(tmp_path, variant):
    luma = {"noise": np.random.default_rng(0).integers(256, size=1024), "black": [0] * 1024, "stripes": [235, 0] * 512}
    (tmp_path / "a_32x32.yuv").write_bytes(np.uint8([*luma[variant], *[128] * 512]).tobytes())
    assert open_video(tmp_path / "a_32x32.yuv").length == 1


@pytest.mark.parametrize(
    ("width", "height", "spelling", "weights"),
    [(1280, 2, "", BT709), (2, 578, "", BT709), (1278, 2, "", BT601), (2, 576, "", BT601), (1280, 2, "_bt601", BT601)],
)
@pytest.mark.parametrize("extension", ["yuv", "y4m", "mkv"])
def test_untagged_hd_uses_bt709(tmp_path, extension, width, height, spelling, weights):
    path = tmp_path / f"a_{width}x{height}{spelling}.{extension}"
    samples = np.frombuffer(create_planes(COLOR, np.array([4, 1, 1]) * width * height // 4), np.uint8).reshape(
        -1, width
    )
    with av.open(str(path), "w") as container:
        stream = container.add_stream("rawvideo", 25, width=width, height=height)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(samples, format="yuv420p")), *stream.encode()])
    assert np.abs(next(read_frames(path)).numpy() - compute_expected_rgb(*COLOR, weights)).max() < 0.6


@pytest.mark.parametrize("name", ["a.y4m", "a_1280x2_444_12bit.yuv"])
def test_lossless_12_bit_hd_uses_bt601(tmp_path, name):
    header = b"YUV4MPEG2 W1280 H2 F25:1 Ip A1:1 C444p12\nFRAME\n" if name == "a.y4m" else b""
    (tmp_path / name).write_bytes(header + np.repeat(16 * np.array(COLOR), 1280 * 2).astype("<u2").tobytes())
    assert np.abs(next(read_frames(tmp_path / name)).numpy() - compute_expected_rgb(*COLOR, BT601)).max() < 0.6


@pytest.mark.parametrize("name", ["a.y4m", "a_bt601.y4m", "a_1280x16_444_12bit.yuv"])
def test_hd_round_trip_uses_one_matrix(tmp_path, name):
    frames = torch.randint(256, (2, 16, 1280, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    write_video(tmp_path / name, frames, Fraction(25))
    assert np.array_equal(list(read_frames(tmp_path / name)), frames)


@pytest.mark.parametrize("width", [16, 1280])
def test_digest_depends_on_matrix(tmp_path, width):
    for name in ("a.y4m", "a_bt601.y4m"):
        (tmp_path / name).write_bytes(b"YUV4MPEG2 W%d H2 F25:1 C444\nFRAME\n" % width + bytes(6 * width))
    digests = {open_video(path).compute_digest() for path in tmp_path.iterdir()}
    assert len(digests) == (2 if width == 1280 else 1)
