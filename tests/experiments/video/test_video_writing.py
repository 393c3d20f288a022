from fractions import Fraction

import av
import numpy as np
import pytest
import torch

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.encoders import ENCODERS
from tokenmixers.experiments.video.finding import open_video, read_frames
from tokenmixers.experiments.video.writing import write_video

EXTENSIONS = [*ENCODERS, ""]
LOSSLESS = [extension for extension in EXTENSIONS if extension not in (".gif", ".yuv")]


def create_noise(*shape):
    return torch.randint(256, (*shape, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def fail_on_iteration():
    raise AssertionError("a frame was requested")
    yield


@pytest.mark.parametrize("extension", LOSSLESS)
@pytest.mark.parametrize(
    ("shape", "rate"),
    [
        ((1, 1, 1), "30000/1001"),
        ((3, 17, 33), "60000/1001"),
        ((2, 2, 3), "1000000/66667"),
        ((30, 1, 40), "1/3"),
        ((2, 5, 1), "120"),
    ],
)
def test_lossless_formats_round_trip_frames_and_rate(tmp_path, extension, shape, rate):
    frames, path = create_noise(*shape), tmp_path / f"out{extension.upper()}"
    write_video(path, iter(frames), Fraction(rate))
    assert list(tmp_path.iterdir()) == [path]
    assert torch.equal(torch.stack(list(read_frames(path))), frames)
    assert open_video(path).frame_rate == Fraction(rate)


@pytest.mark.parametrize("extension", LOSSLESS[:-1])
def test_ffmpeg_decodes_written_frames_exactly(tmp_path, extension):
    frames, path = create_noise(12, 18, 34), tmp_path / f"out{extension}"
    write_video(path, frames, Fraction(30000, 1001))
    with av.open(str(path)) as container:
        assert container.streams.video[0].guessed_rate == Fraction(30000, 1001)
        assert np.array_equal([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)], frames)


def test_gif_preserves_256_colors_per_frame_and_duration(tmp_path):
    frames = create_noise(30, 16, 16)
    frames[1] = frames[0]
    write_video(tmp_path / "a.gif", frames, Fraction(30000, 1001))
    assert torch.equal(torch.stack(list(read_frames(tmp_path / "a.gif"))), frames)
    assert open_video(tmp_path / "a.gif").frame_rate == Fraction(30000, 1001)
    with av.open(str(tmp_path / "a.gif")) as container:
        assert container.duration == av.time_base


@pytest.mark.parametrize(
    ("name", "frame_bytes", "tolerance"),
    [("a_7x5", 59, 2), ("a_7x5_444", 105, 2), ("a_7x5_444_12bit", 210, 0), ("a_7x5_422_10b_bt709_fullrange", 150, 1)],
)
def test_raw_yuv_format_follows_file_name(tmp_path, name, frame_bytes, tolerance):
    frames, path = create_noise(9, 1, 1).expand(9, 5, 7, 3), tmp_path / f"{name}.yuv"
    write_video(path, frames, Fraction(25))
    assert path.stat().st_size == 9 * frame_bytes
    assert (torch.stack(list(read_frames(path))).int() - frames).abs().max() <= tolerance


@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize(("failure", "path_exists"), [(KeyboardInterrupt(), False), (OSError("read error"), True)])
def test_failed_write_leaves_directory_unchanged(tmp_path, extension, failure, path_exists):
    def generate_frames():
        yield from create_noise(3, 8, 8)
        raise failure

    path = tmp_path / f"out{extension}"
    if path_exists:
        path.write_text("original") if extension else path.mkdir()
    before = snapshot_directory(tmp_path)
    with pytest.raises(type(failure)) as caught:
        write_video(path, generate_frames(), Fraction(25))
    assert caught.value is failure
    assert snapshot_directory(tmp_path) == before


def test_write_follows_symlink_and_fills_empty_directory(tmp_path):
    (tmp_path / "old.mkv").write_text("old")
    (tmp_path / "link.mkv").symlink_to("old.mkv")
    (tmp_path / "frames.v2").mkdir()
    for written, stored in (("link.mkv", "old.mkv"), ("frames.v2", "frames.v2")):
        write_video(tmp_path / written, create_noise(2, 4, 4), Fraction(25))
        assert torch.equal(torch.stack(list(read_frames(tmp_path / stored))), create_noise(2, 4, 4))
    assert sorted(path.name for path in (tmp_path / "frames.v2").iterdir()) == ["000001.png", "000002.png"]


@pytest.mark.parametrize(
    ("name", "frames", "rate", "message"),
    [
        ("a.mkw", None, 25, r"Unknown video extension '\.mkw'\. Did you mean '\.mkv'"),
        ("gone/a.mkv", None, 25, "there is no directory"),
        ("full", None, 25, "not empty"),
        ("full/notes", None, 25, "neither a directory nor"),
        ("a.mkv", None, 0, "frame_rate must be"),
        ("a_420_444.yuv", None, 25, "two chroma formats"),
        ("a_cif.yuv", create_noise(1, 4, 4), 25, "specifies 352x288, but the frames are 4x4"),
        ("a.mkv", [], 25, "no frames"),
        ("a.mkv", create_noise(1, 4, 4).float(), 25, "must be uint8"),
        ("a.mkv", [*create_noise(1, 4, 4), *create_noise(1, 4, 6)], 25, "frame size changes"),
    ],
)
def test_invalid_arguments_leave_directory_unchanged(tmp_path, name, frames, rate, message):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes").write_text("original")
    before = snapshot_directory(tmp_path)
    with pytest.raises(UsageError, match=message):
        write_video(tmp_path / name, fail_on_iteration() if frames is None else frames, Fraction(rate))
    assert snapshot_directory(tmp_path) == before
