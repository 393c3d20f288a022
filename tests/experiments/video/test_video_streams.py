"""Concatenated, truncated and unsupported streams."""

import re
from itertools import islice

import av
import numpy as np
import pytest

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.finding import open_video, read_frames

TS_PACKET_BYTES = 188


def read_array(path):
    return np.stack(list(read_frames(path)))


@pytest.fixture
def frames(carphone):
    # x265 corrupts the heap when a frame is smaller than its coding tree unit of 64 pixels.
    return np.ascontiguousarray(carphone[:12, ::2, ::2])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.ts", {}),
        ("a.m2ts", {}),
        ("hevc.ts", {"codec": "libx265"}),
        ("a.mpg", {"codec": "mpeg2video"}),
        ("a.hevc", {"codec": "libx265"}),
        ("a.mp4", {}),
        ("fragmented.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mkv", {}),
        ("live.mkv", {"live": "1"}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.flv", {"codec": "flv"}),
        ("a.ivf", {"codec": "libvpx"}),
        ("a.ogv", {"codec": "libvpx"}),
        ("a.wmv", {"codec": "wmv2"}),
        ("a.mxf", {"codec": "mpeg2video"}),
        ("a.nut", {"codec": "ffv1"}),
        ("a.y4m", {"codec": "rawvideo"}),
        ("a.gif", {"codec": "gif", "pixel_format": "rgb8"}),
        ("a.apng", {"codec": "apng", "pixel_format": "rgb24"}),
    ],
)
def test_concatenated_segments_are_read_in_full(tmp_path, video_encoder, frames, name, options):
    data, expected = b"", []
    for segment in (frames[:5], frames[5:8], frames[8:]):
        path = video_encoder(tmp_path / name, segment, **options)
        data, expected = data + path.read_bytes(), [*expected, *read_array(path)]
    path.write_bytes(data)
    assert len(expected) == 12 and np.array_equal(read_array(path), expected)
    assert (open_video(path).frame_rate, open_video(path).playback.frame_durations) == (25, ())


@pytest.mark.parametrize(
    "options",
    [
        {"mpegts_start_pid": "400"},
        {"mpegts_service_id": "7", "mpegts_start_pid": "400"},
        {"codec": "mpeg2video"},
        {"rate": 5},
    ],
)
def test_concatenated_transport_streams_may_differ_in_parameters(tmp_path, video_encoder, frames, options):
    paths = video_encoder(tmp_path / "a.ts", frames), video_encoder(tmp_path / "b.ts", frames, **options)
    (tmp_path / "joined.ts").write_bytes(b"".join(path.read_bytes() for path in (*paths, paths[0])))
    video = open_video(tmp_path / "joined.ts")
    assert np.array_equal(list(video.frames()), np.concatenate([read_array(path) for path in (*paths, paths[0])]))
    assert 36 / video.frame_rate == pytest.approx(24 / 25 + 12 / options.get("rate", 25))


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_transport_packet_loss_is_rejected(tmp_path, video_encoder, codec):
    noise = np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)
    path = video_encoder(tmp_path / "a.ts", noise, codec)
    data = path.read_bytes()
    for damaged in (data[: 5 * TS_PACKET_BYTES] + data[6 * TS_PACKET_BYTES :], data[:-TS_PACKET_BYTES] + data):
        path.write_bytes(damaged)
        with pytest.raises(UsageError, match="damaged or truncated"):
            read_array(path)


def test_truncated_last_segment_is_rejected(tmp_path, video_encoder, frames):
    path = video_encoder(tmp_path / "a.mkv", frames)
    path.write_bytes((2 * path.read_bytes())[:-200])
    with pytest.raises(UsageError, match="truncated"):
        open_video(path)


def test_y4m_header_change_is_rejected(tmp_path):
    segments = (b"YUV4MPEG2 W2 H2 F25:1 C%d\nFRAME\n" % chroma + bytes(size) for chroma, size in ((420, 6), (444, 12)))
    (tmp_path / "a.y4m").write_bytes(b"".join(segments))
    with pytest.raises(UsageError, match=r"header changes from .*C420.* to .*C444.* at frame 2"):
        open_video(tmp_path / "a.y4m")


def assert_only_intact_frames(path, sizes):
    """Truncates the file to each size. Any frame that is yielded, even before an error, must be an original one."""
    data, intact_frames, error_count = path.read_bytes(), {frame.tobytes() for frame in read_array(path)}, 0
    for size in sizes:
        path.write_bytes(data[:size])
        try:
            for frame in read_frames(path):
                assert frame.numpy().tobytes() in intact_frames, size
        except UsageError:
            error_count += 1
    assert error_count


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.hevc", {"codec": "libx265"}),
        ("a.ts", {"codec": "libx265"}),
        ("a.nut", {"codec": "libx265"}),
        ("a.h264", {}),
        ("a.m2v", {"codec": "mpeg2video"}),
        ("a.mjpeg", {"codec": "mjpeg", "pixel_format": "yuvj420p"}),
    ],
)
def test_truncated_stream_yields_no_corrupt_frame(tmp_path, video_encoder, name, options):
    noise = np.random.default_rng(0).integers(256, size=(12, 72, 64, 3), dtype=np.uint8)
    path = video_encoder(tmp_path / name, noise, **options)
    size, unit = path.stat().st_size, TS_PACKET_BYTES if name == "a.ts" else 1
    sizes = [*range(size // 3, size, size // 12), *range(size - 3, size)]
    assert_only_intact_frames(path, [size // unit * unit for size in sizes])


def test_hevc_frame_without_last_slice_is_rejected(tmp_path, video_encoder, carphone):
    def set_slices(stream):
        stream.codec_context.options = {"x265-params": "log-level=none:ctu=16:slices=3:wpp=1:pools=1"}

    path = video_encoder(tmp_path / "a.hevc", carphone[:12], "libx265", configure_stream=set_slices)
    assert_only_intact_frames(path, [match.start() for match in re.finditer(b"\0\0\1", path.read_bytes())][-5:])


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "codec_options"),
    [
        ("a.ts", "libx264", "yuv420p", {"x264-params": "cabac=0:slices=3:interlaced=1"}),
        ("a.h264", "libx264", "yuv420p", {"x264-params": "open-gop=1:keyint=7:min-keyint=3"}),
        ("a.hevc", "libx265", "yuv420p10le", {"x265-params": "log-level=none:hash=1:keyint=5"}),
        ("a.hevc", "libx265", "gbrp", {"x265-params": "log-level=none:lossless=1"}),
        ("a.mpg", "mpeg2video", "yuv420p", {"bf": "2", "flags": "+ildct+ilme"}),
        ("a.ts", "mpeg4", "yuv420p", {"data_partitioning": "1", "ps": "200"}),
    ],
)
def test_complete_stream_passes_truncation_check(
    tmp_path, video_encoder, frames, name, codec, pixel_format, codec_options
):
    def set_options(stream):
        stream.codec_context.options = dict(codec_options)

    for content in (frames, frames[:3], 0 * frames):
        path = video_encoder(tmp_path / name, content, codec, pixel_format, configure_stream=set_options)
        assert len(read_array(path)) == len(content)


@pytest.mark.parametrize(("matrix_tag", "name"), [(8, "YCgCo"), (10, "BT.2020 constant luminance"), (14, "ICtCp")])
def test_unsupported_color_space_error_includes_name(tmp_path, matrix_tag, name):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 25, width=16, height=16, colorspace=matrix_tag)
        frame = av.VideoFrame.from_ndarray(np.full((24, 16), 128, np.uint8), format="yuv420p")
        container.mux([*stream.encode(frame), *stream.encode()])
    with pytest.raises(UsageError, match=f"color space, {name} .*is not supported"):
        read_array(tmp_path / "a.mp4")


def test_unsupported_codec_error_includes_name_on_repeated_calls(tmp_path, video_encoder, frames):
    path = video_encoder(tmp_path / "a.avi", frames, "mpeg4")
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"ZZZ9"))
    for _ in range(2):
        with pytest.raises(UsageError, match=r"no decoder.*ZZZ9"):
            open_video(path)
    assert av.logging.get_level() is None


@pytest.mark.parametrize("tags", ["Im", "X" + "a" * 300], ids=["mixed interlacing", "long comment"])
def test_y4m_header_rejected_by_ffmpeg_is_read(tmp_path, tags):
    (tmp_path / "a.y4m").write_bytes(
        f"YUV4MPEG2 W2 H2 F25:1 {tags}\nFRAME Itpp\n".encode() + bytes([235] * 4 + [128] * 2)
    )
    assert np.array_equal(read_array(tmp_path / "a.y4m"), np.full((1, 2, 2, 3), 255))


def test_unsupported_y4m_header_error_includes_header(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W2 H2 F25:1 C440\nFRAME\n" + bytes(8))
    with pytest.raises(UsageError, match=r"unknown pixel format.*C440"):
        open_video(tmp_path / "a.y4m")


@pytest.mark.parametrize(
    ("name", "packet_count"), [("carphone_pristine.mp4", 12), ("carphone_pristine.mp4", 75), ("bikes.mp4", 40)]
)
def test_remuxed_transport_stream_yields_all_frames(tmp_path, real_clips, name, packet_count):
    with av.open(str(real_clips / name)) as source, av.open(str(tmp_path / "a.ts"), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in islice(source.demux(video=0), packet_count):
            packet.stream = stream
            output.mux(packet)
    assert len(list(open_video(tmp_path / "a.ts").read_thumbnails())) == packet_count
