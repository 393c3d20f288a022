"""Reading and writing a source's own YUV 4:2:0 planes."""

import pickle
from fractions import Fraction
from itertools import product

import av
import numpy as np
import pytest
import scipy.ndimage
import torch
from rich.progress import Progress

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem.data import load_test_clips, load_videos
from tokenmixers.experiments.video.conversion import render_rgb
from tokenmixers.experiments.video.finding import open_video, read_frames
from tokenmixers.experiments.video.writing import list_lost_tags, write_video
from tokenmixers.utils.video import ColorTags, Playback, from_levels, merge_planes, split_planes, to_levels

PROGRESS = Progress(disable=True)
FULL_RANGE_BT709 = ColorTags(matrix=1, primaries=1, transfer=1, sample_range=2, chroma_location=3)


def create_planes(height, width, bit_depth=8, frame_count=3):
    """Y, U and V, each (T, h, w), with samples over the whole range."""
    generator, chroma_size = np.random.default_rng(0), ((height + 1) // 2, (width + 1) // 2)
    dtype = np.uint8 if bit_depth == 8 else np.int16
    sizes = (height, width), chroma_size, chroma_size
    return [generator.integers(2**bit_depth, size=(frame_count, *size)).astype(dtype) for size in sizes]


def create_frames(*args):
    return merge_planes(*map(torch.from_numpy, create_planes(*args)))


def write_raw_planes(path, planes):
    path.write_bytes(b"".join(plane.tobytes() for frame in zip(*planes, strict=True) for plane in frame))
    return path


def assert_planes_equal(frames, expected):
    for actual, expected_plane in zip(split_planes(torch.stack(list(frames))), expected, strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected_plane)


@pytest.mark.parametrize("bit_depth", [8, 10])
def test_frame_layout_repeats_chroma_and_is_lossless(bit_depth):
    planes, frames = create_planes(5, 7, bit_depth), create_frames(5, 7, bit_depth)
    np.testing.assert_array_equal(frames[..., 2], planes[2].repeat(2, 1).repeat(2, 2)[:, :5, :7])
    assert_planes_equal(frames, planes)
    assert to_levels(frames).max() == frames.max() / 2 ** (bit_depth - 8)
    assert torch.equal(from_levels(to_levels(frames), "yuv420", bit_depth), frames)


def test_from_levels_averages_chroma_and_clamps():
    levels = torch.tensor([[-3.0, 10, 300], [100.3, 20, 300], [255.9, 31, 0]]).expand(2, 3, 3)
    assert from_levels(levels, "yuv420", 10)[1].tolist() == [[0, 60, 1023], [401, 60, 1023], [1023, 124, 0]]


@pytest.mark.parametrize(
    ("suffix", "bit_depth", "rearrange_planes"),
    [
        ("420_8bit", 8, lambda y, u, v: (y, u, v)),
        ("420_10bit", 10, lambda y, u, v: (y, u, v)),
        ("yuv420p10be", 10, lambda *planes: [plane.astype(">i2") for plane in planes]),
        ("nv12_420_8bit", 8, lambda y, u, v: (y, np.stack([u, v], -1))),
        ("nv21_420_8bit", 8, lambda y, u, v: (y, np.stack([v, u], -1))),
    ],
)
def test_raw_planes_are_read_and_written_unchanged(tmp_path, suffix, bit_depth, rearrange_planes):
    planes = create_planes(9, 13, bit_depth)
    path = write_raw_planes(tmp_path / f"in_13x9_{suffix}.yuv", rearrange_planes(*planes))
    assert_planes_equal(read_frames(path, "yuv420"), planes)
    write_video(output_path := tmp_path / f"out_{suffix}.yuv", read_frames(path, "yuv420"), Fraction(25))
    assert output_path.read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("suffix", "bit_depth"), [*product([".avi", ".mkv", ".mov", ".mp4", ".ts", ".y4m"], [8, 10]), (".webm", 8)]
)
def test_containers_keep_samples_and_tags(tmp_path, suffix, bit_depth):
    size = (18, 22) if suffix in (".mov", ".mp4", ".ts") else (17, 21)
    path, frames = tmp_path / f"out{suffix}", create_frames(*size, bit_depth)
    write_video(path, frames, Fraction(30), playback=Playback(color_tags=FULL_RANGE_BT709))
    video = open_video(path)
    assert_planes_equal(video.frames(color="yuv420"), create_planes(*size, bit_depth))
    expected_tags = {".avi": ColorTags(), ".y4m": ColorTags(sample_range=2, chroma_location=3 * (bit_depth == 8))}
    assert video.get_playback("yuv420").color_tags == expected_tags.get(suffix, FULL_RANGE_BT709)


def test_variable_frame_rate_and_aspect_ratio_survive_a_copy(tmp_path):
    playback = Playback(Fraction(4, 3), (1, 10, 2), FULL_RANGE_BT709)
    write_video(tmp_path / "in.mp4", create_frames(16, 16), Fraction(30, 13), playback=playback)
    video = open_video(tmp_path / "in.mp4")
    write_video(tmp_path / "out.mkv", video.frames(color="yuv420"), video.frame_rate)
    assert open_video(tmp_path / "out.mkv").get_playback("yuv420") == playback


def test_images_are_rendered_by_the_color_tags(tmp_path):
    for name in ("out.mkv", "frames"):
        write_video(tmp_path / name, create_frames(9, 13), Fraction(25), playback=Playback(color_tags=FULL_RANGE_BT709))
    assert all(map(torch.equal, read_frames(tmp_path / "frames"), read_frames(tmp_path / "out.mkv")))


@pytest.mark.parametrize(("quarter_turns", "chroma_location"), [(0, 1), (1, 6), (2, 0), (3, 4)])
def test_rotation_applies_to_planes_and_chroma_location(
    tmp_path, carphone, video_encoder, quarter_turns, chroma_location
):
    def set_rotation(stream):
        stream.set_display_rotation(90 * quarter_turns)

    path = video_encoder(tmp_path / "in.mp4", carphone[:2, :32, :48].copy(), configure_stream=set_rotation)
    with av.open(str(path)) as container:
        samples = np.stack([frame.to_ndarray().ravel() for frame in container.decode()])
    y, u, v = np.split(samples, [32 * 48, 40 * 48], 1)
    stored = y.reshape(2, 32, 48), u.reshape(2, 16, 24), v.reshape(2, 16, 24)
    video = open_video(path)
    assert_planes_equal(video.frames(color="yuv420"), [np.rot90(plane, quarter_turns, (1, 2)) for plane in stored])
    assert video.get_playback("yuv420").color_tags.chroma_location == chroma_location


def test_change_of_range_within_a_video_is_rejected(tmp_path):
    for index, tags in enumerate((ColorTags(matrix=1, sample_range=1), FULL_RANGE_BT709)):
        write_video(tmp_path / f"{index}.mkv", create_frames(8, 8), Fraction(25), playback=Playback(color_tags=tags))
    (tmp_path / "joined.mkv").write_bytes((tmp_path / "0.mkv").read_bytes() + (tmp_path / "1.mkv").read_bytes())
    with pytest.raises(UsageError, match=r"changes from yuv420p \(limited range.*to yuv420p \(full range"):
        list(read_frames(tmp_path / "joined.mkv", "yuv420"))


def test_sample_above_10_bits_is_rejected(tmp_path):
    (tmp_path / "in.y4m").write_bytes(b"YUV4MPEG2 W2 H2 F25:1 C420p10\nFRAME\n" + np.full(6, 40000, "<u2").tobytes())
    with pytest.raises(UsageError, match="sample of 40000"):
        list(read_frames(tmp_path / "in.y4m", "yuv420"))


@pytest.mark.parametrize(
    ("name", "frames", "message"),
    [
        ("out.mp4", create_frames(9, 12), "H.264 cannot store 4:2:0 frames of 12x9"),
        ("out.webm", create_frames(4, 4, 10), "cannot store 10-bit frames"),
        ("out_8bit.yuv", create_frames(4, 4, 10), "specifies yuv420p, but the frames are 10-bit"),
        ("out.y4m", [create_frames(4, 4, 10)[0], create_frames(4, 4, 8)[0]], "must be int16"),
        ("out.y4m", 2 * create_frames(4, 4, 10), "from 0 to 1023"),
    ],
)
def test_frames_that_do_not_fit_the_output_are_rejected(tmp_path, name, frames, message):
    with pytest.raises(UsageError, match=message):
        write_video(tmp_path / name, frames, Fraction(25), playback=Playback(color_tags=ColorTags()))
    assert not list(tmp_path.iterdir())


def test_playback_of_another_color_is_rejected(tmp_path):
    video = open_video(write_raw_planes(tmp_path / "in_4x4.yuv", create_planes(4, 4)))
    with pytest.raises(UsageError, match="frames are yuv420, but playback is for rgb"):
        write_video(tmp_path / "out.mkv", video.frames(color="yuv420"), Fraction(25), playback=video.playback)


@pytest.mark.parametrize(
    ("name", "description"),
    [
        ("in_8x8_444.yuv", "8-bit YUV 4:4:4"),
        ("in_8x8_422_10bit.yuv", "10-bit YUV 4:2:2"),
        ("in_8x8_420_12bit.yuv", "12-bit YUV 4:2:0"),
        ("in_8x8_gray.yuv", "8-bit grayscale"),
        ("in.mkv", "8-bit RGB"),
        ("frames", "8-bit RGB"),
    ],
)
def test_test_clip_of_another_format_is_rejected(tmp_path, name, description):
    write_video(tmp_path / name, torch.full((1, 8, 8, 3), 128, dtype=torch.uint8), Fraction(25))
    with pytest.raises(UsageError, match=f"{name} is {description}.*ffmpeg -pix_fmt.*--color rgb"):
        load_test_clips(tmp_path / name, PROGRESS, color="yuv420")
    if "YUV" in description:
        with pytest.raises(UsageError, match=f"{description}.*omit --conditions dcvc"):
            load_test_clips(tmp_path / name, PROGRESS, rgb_conversion="dcvc")


def test_test_side_downscales_each_plane(tmp_path):
    planes = create_planes(9, 18, 10)
    path = write_raw_planes(tmp_path / "in_18x9_420_10bit.yuv", planes)
    (clip,) = load_test_clips(path, PROGRESS, test_frames=2, test_side=6, color="yuv420")
    assert (clip.length, clip.height, clip.width, clip.color, clip.bit_depth) == (2, 3, 6, "yuv420", 10)
    y, u, _ = split_planes(torch.stack(list(clip.frames())))
    np.testing.assert_array_equal(y, np.floor(planes[0][:2].reshape(2, 3, 3, 6, 3).mean((2, 4)) + 0.5))
    np.testing.assert_array_equal(u[:, 0], np.floor(planes[1][:2, :3].reshape(2, 3, 3, 3).mean((1, 3)) + 0.5))
    # The last luma rows, 6 to 8, are covered twice by chroma row 3 and once by row 4.
    last_row = planes[1][:2, [3, 3, 4]].reshape(2, 3, 3, 3).mean((1, 3))
    np.testing.assert_array_equal(u[:, 1], np.floor(last_row + 0.5))


def test_training_clips_keep_their_planes_or_are_converted_from_rgb(tmp_path):
    (train := tmp_path / "train").mkdir()
    write_raw_planes(train / "clip_12x8_420_10bit.yuv", planes := create_planes(8, 12, 10))
    colors = torch.tensor([[255, 255, 255], [255, 0, 0], [0, 0, 255]], dtype=torch.uint8)
    write_video(train / "frames", colors[:, None, None].expand(3, 5, 5, 3), Fraction(25))
    test = write_raw_planes(tmp_path / "test_4x4.yuv", create_planes(4, 4))
    ten_bit_clip, converted_clip = pickle.loads(pickle.dumps(load_videos(train, test, PROGRESS, color="yuv420")[0]))
    assert (ten_bit_clip.bit_depth, converted_clip.bit_depth) == (10, 8)
    assert_planes_equal(ten_bit_clip.frames(), planes)
    # White, red and blue in BT.709's 100% color bars.
    expected = [[235, 128, 128], [63, 102, 240], [32, 240, 118]]
    assert [frame[4, 4].tolist() for frame in converted_clip.frames()] == expected


@pytest.mark.parametrize("bit_depth", [8, 10])
def test_rgb_conversions_match_their_projects(tmp_path, bit_depth):
    functional = pytest.importorskip("compressai.transforms.functional")
    planes = create_planes(10, 14, bit_depth)
    path = write_raw_planes(tmp_path / f"in_14x10_420_{bit_depth}bit.yuv", planes)
    y, u, v = (torch.from_numpy(plane[:, None] / (2**bit_depth - 1)) for plane in planes)
    # DCVC upsamples chroma with this SciPy call.
    zoomed = [torch.from_numpy(scipy.ndimage.zoom(plane, (1, 1, 2, 2), order=1)) for plane in (u, v)]
    upsampled = {"dcvc": torch.cat([y, *zoomed], 1), "compressai": functional.yuv_420_to_444((y, u, v), "bicubic")}
    fingerprints = {load_test_clips(path, PROGRESS, color=color)[0].fingerprint for color in ("rgb", "yuv420")}
    for name, yuv in upsampled.items():
        (clip,) = load_test_clips(path, PROGRESS, rgb_conversion=name)
        expected = 255 * functional.ycbcr2rgb(yuv).clamp(0, 1).movedim(1, -1)
        assert (torch.stack(list(clip.frames())) - expected).abs().max() < 0.501
        fingerprints.add(clip.fingerprint)
    assert len(fingerprints) == 4


@pytest.mark.parametrize("name", ["a.mkv", "a.y4m", "a_bt709.y4m", "a.avi", "a_12x8.yuv", "a_12x8_bt709_fullrange.yuv"])
@pytest.mark.parametrize("tags", [ColorTags(), ColorTags(matrix=5), ColorTags(matrix=1), ColorTags(1, sample_range=2)])
def test_lost_tags_are_listed_if_colors_change(tmp_path, name, tags):
    frames, path = create_frames(8, 12), tmp_path / name
    write_video(path, frames, Fraction(25), playback=Playback(color_tags=tags))
    has_same_colors = torch.equal(next(open_video(path).frames()), render_rgb(frames[0], tags, path))
    assert has_same_colors == (not list_lost_tags(path, 8, 12, tags))
