"""Variable frame rates and sample aspect ratios."""

from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
import pytest
import torch

from tokenmixers.cli import main
from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.finding import open_video
from tokenmixers.experiments.video.writing import write_video
from tokenmixers.integrations.vct import Playback, VCTConfig, VideoModel, save_model

TIMESTAMPS_MS = (0, 40, 80, 1200, 1230, 3300, 4000)  # the last one is the end
TIMESTAMPED_EXTENSIONS = (".gif", ".m4v", ".mkv", ".mov", ".mp4", ".ts", ".webm")


def write_timestamped_video(path, timestamps=TIMESTAMPS_MS, codec="libx264", time_base=Fraction(1, 1000), rate=25):
    ends = dict(pairwise(timestamps))
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, {"bf": "0"} if codec == "libx264" else {}, width=24, height=16)
        stream.codec_context.time_base, stream.codec_context.sample_aspect_ratio = time_base, Fraction(4, 3)
        packets = []
        for index, timestamp in enumerate(ends):
            frame = av.VideoFrame.from_ndarray(np.full((16, 24, 3), index, np.uint8), format="rgb24")
            frame.pts, frame.time_base = timestamp, time_base
            packets += stream.encode(frame)
        for packet in packets + stream.encode():
            packet.duration = ends[packet.pts] - packet.pts
            container.mux(packet)
    return path


def probe_video(path):
    """The frames' start times in milliseconds, and the sample aspect ratio, as FFmpeg alone reads them."""
    with av.open(str(path)) as container:
        times = [frame.time for frame in container.decode(video=0)]
        return [round(1000 * (time - times[0])) for time in times], container.streams.video[0].sample_aspect_ratio


@pytest.mark.parametrize("extension", [*TIMESTAMPED_EXTENSIONS, ".avi", ".y4m", ""])
def test_write_video_preserves_timing_and_aspect_ratio(tmp_path, extension):
    source, path = open_video(write_timestamped_video(tmp_path / "input.mp4")), tmp_path / f"output{extension}"
    write_video(path, source.frames(), source.frame_rate)
    actual = open_video(path)
    assert actual.playback.sample_aspect_ratio == Fraction(4, 3)
    if extension != ".ts":  # A transport stream does not store the duration of its last frame.
        assert 6 / actual.frame_rate == 4
    if extension in TIMESTAMPED_EXTENSIONS:
        assert probe_video(path)[0] == list(TIMESTAMPS_MS[:-1])
    if extension not in (".gif", ""):
        assert probe_video(path)[1] == Fraction(4, 3)


def test_encode_and_decode_preserve_timestamps_and_aspect_ratio(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(VideoModel(VCTConfig.preset("small", "identity", dim=8)), "model")
    write_timestamped_video("input.mp4")
    assert main(["atem", "encode", "model", "input.mp4", "clip.atem"]) == 0
    assert main(["atem", "decode", "model", "clip.atem", "output.mkv"]) == 0
    assert probe_video("output.mkv") == (list(TIMESTAMPS_MS[:-1]), Fraction(4, 3))
    with av.open("output.mkv") as container:
        assert container.duration == 4 * av.time_base


def test_dropped_avi_frames_extend_durations(tmp_path):
    video = open_video(write_timestamped_video(tmp_path / "a.avi", (0, 11, 17, 24, 25), "mpeg4", Fraction(1, 25)))
    assert (video.nominal_frame_rate, video.frame_rate, video.playback.frame_durations) == (25, 4, (11, 6, 7, 1))


def test_rounded_timestamps_give_constant_frame_rate(tmp_path):
    rate = Fraction(30000, 1001)
    timestamps = [round(1000 * index / rate) for index in range(40)]
    video = open_video(write_timestamped_video(tmp_path / "a.mkv", timestamps, rate=rate))
    assert (video.frame_rate, video.playback.frame_durations) == (rate, ())


def test_frame_rate_argument_scales_durations(tmp_path):
    source = open_video(write_timestamped_video(tmp_path / "a.mp4"))
    write_video(tmp_path / "b.mp4", source.frames(), 2 * source.frame_rate)
    assert probe_video(tmp_path / "b.mp4")[0] == [timestamp // 2 for timestamp in TIMESTAMPS_MS[:-1]]


def test_frame_subset_preserves_only_aspect_ratio(tmp_path):
    source = open_video(write_timestamped_video(tmp_path / "a.mp4"))
    remaining_frames = source.frames()
    for _ in range(4):
        next(remaining_frames)
    for frames in (source.frames([0, 3]), remaining_frames):
        write_video(tmp_path / "b.mp4", frames, Fraction(10))
        assert probe_video(tmp_path / "b.mp4") == ([0, 100], Fraction(4, 3))


def test_rotation_inverts_aspect_ratio(tmp_path, video_encoder, carphone):
    def set_tags(stream):
        stream.set_display_rotation(90)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    path = video_encoder(tmp_path / "a.mp4", carphone[:1], configure_stream=set_tags)
    assert open_video(path).playback.sample_aspect_ratio == Fraction(3, 4)


@pytest.mark.parametrize("name", ["a.mkv", "a.gif", "frames"])
@pytest.mark.parametrize("frame_count", [1, 3])
def test_duration_count_must_match_frame_count(tmp_path, name, frame_count):
    frames = torch.zeros(frame_count, 4, 4, 3, dtype=torch.uint8)
    with pytest.raises(UsageError, match=f"2 entries for {frame_count} frames"):
        write_video(tmp_path / name, frames, Fraction(25), playback=Playback(frame_durations=(1, 2)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        {"sample_aspect_ratio": Fraction(0)},
        {"sample_aspect_ratio": 1.5},
        {"frame_durations": (1, 0)},
        {"frame_durations": (0.04,)},
    ],
)
def test_playback_rejects_invalid_values(arguments):
    with pytest.raises(UsageError, match=next(iter(arguments))):
        Playback(**arguments)
