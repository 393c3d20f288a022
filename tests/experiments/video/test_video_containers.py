import gc
import io
import wave
from fractions import Fraction
from itertools import product
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.finding import open_video, read_frames


def read_array(path):
    return np.stack(list(read_frames(path)))


def test_container_is_read_losslessly_and_repeatedly(tmp_path, write_video):
    frames = write_video(tmp_path / "a.mkv", size=(17, 33), rate=Fraction(60000, 1001))
    source = open_video(tmp_path / "a.mkv")
    assert (source.length, source.frame_size, source.frame_rate) == (None, (17, 33), Fraction(60000, 1001))
    for _ in range(2):
        assert np.array_equal(list(source.frames()), frames)
    assert np.array_equal(list(source.frames([1, 3])), frames[[1, 3]])
    assert list(source.frames([])) == []


@pytest.mark.parametrize("name", ["a.mkv", "a.ts", "a.y4m"])
def test_frame_rate_type_is_fraction(tmp_path, video_encoder, carphone, name):
    rate = open_video(
        video_encoder(tmp_path / name, carphone[:3], "rawvideo" if "y4m" in name else "libx264")
    ).frame_rate
    assert type(rate) is Fraction and rate == 25


def test_non_utf8_metadata_is_accepted(tmp_path, video_encoder, carphone):
    path = video_encoder(
        tmp_path / "a.mkv", carphone[:2], configure_stream=lambda stream: stream.metadata.update(title="Cafe noir")
    )
    assert b"Cafe" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Cafe", "Caf\xe9".encode("latin-1")))
    assert len(read_array(path)) == 2


def test_relative_path_with_colon_is_not_parsed_as_protocol(tmp_path, write_video, monkeypatch):
    write_video(tmp_path / "take:1.mkv")
    monkeypatch.chdir(tmp_path)
    assert len(read_array(Path("take:1.mkv"))) == 4


@pytest.mark.parametrize(("degrees", "mirrored"), list(product((0, 90, 180, -90), (False, True))))
def test_display_matrix_is_applied(tmp_path, video_encoder, carphone, degrees, mirrored):
    def set_rotation(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    path = video_encoder(tmp_path / "phone.mov", carphone[:2], "png", "rgb24", configure_stream=set_rotation)
    upright = np.rot90(carphone[:2], degrees // 90, axes=(1, 2))
    assert np.array_equal(read_array(path), upright[:, :, ::-1] if mirrored else upright)
    assert open_video(path).frame_size == upright.shape[1:3]


def test_cover_art_stream_is_ignored(tmp_path, carphone):
    cover = io.BytesIO()
    Image.new("RGB", (300, 300)).save(cover, "PNG")
    for name, frames in (("film.mkv", carphone[:3]), ("song.mkv", [])):
        with av.open(str(tmp_path / name), "w") as container:
            container.add_attachment("cover.png", "image/png", cover.getvalue())
            audio = container.add_stream("pcm_s16le", 8000, layout="mono")
            if len(frames):
                stream = container.add_stream("ffv1", 25, width=176, height=144, pix_fmt="bgr0")
                for frame in frames:
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.int16), layout="mono")
            silence.sample_rate = 8000
            container.mux([*audio.encode(silence), *audio.encode()])
    assert np.array_equal(read_array(tmp_path / "film.mkv"), carphone[:3])
    with pytest.raises(UsageError, match=r"song\.mkv has no video stream"):
        open_video(tmp_path / "song.mkv")


def test_gif_partial_frames_are_composited(tmp_path):
    frames = np.zeros((3, 9, 7, 3), np.uint8)
    frames[1:, 2, 3], frames[2, 5] = (200, 10, 30), (0, 255, 0)
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=[100, 200, 300], comment="7")
    assert np.array_equal(read_array(tmp_path / "a.gif"), frames)
    assert open_video(tmp_path / "a.gif").frame_rate == 5


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mkv", {}),
        ("live.mkv", {"live": "1"}),
        ("a.mp4", {}),
        ("fast.mp4", {"movflags": "faststart"}),
        ("fragments.mp4", {"movflags": "frag_every_frame+empty_moov+skip_trailer"}),
        ("a.ts", {}),
        ("a.m2ts", {}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.flv", {}),
        ("a.mxf", {"codec": "mpeg2video"}),
        ("a.ivf", {"codec": "libvpx"}),
        ("a.gif", {"codec": "gif", "pixel_format": "rgb8"}),
        ("a.y4m", {"codec": "rawvideo"}),
        ("a.apng", {"codec": "apng", "pixel_format": "rgb24"}),
        ("a.ogv", {"codec": "libvpx"}),
        ("a.wmv", {"codec": "wmv2"}),
    ],
)
def test_truncated_file_is_rejected(tmp_path, video_encoder, carphone, name, options):
    path = video_encoder(tmp_path / name, carphone[:12, :96, :96].copy(), **options)
    assert len(read_array(path)) == 12
    data = path.read_bytes()
    for fraction in (0.01, 0.37, 0.61, 0.83, 0.97):
        path.write_bytes(data[: int(len(data) * fraction) | 1])
        with pytest.raises(UsageError, match=name):
            read_array(path)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", ()), ("a.avi", ()), ("a.gif", ("gif", "rgb8")), ("a.flv", ("flv",))]
)
def test_truncation_at_frame_boundary_is_rejected(tmp_path, video_encoder, carphone, name, codec):
    path = video_encoder(tmp_path / name, carphone[:12], *codec)
    with av.open(str(path)) as container:
        start = [packet.pos for packet in container.demux()][3]
    path.write_bytes(path.read_bytes()[:start])
    with pytest.raises(UsageError, match="truncated"):
        read_array(path)


def test_transport_stream_truncated_at_packet_boundary_is_rejected(tmp_path, video_encoder, carphone):
    path = video_encoder(tmp_path / "a.ts", carphone[:1])
    path.write_bytes(path.read_bytes()[: -2 * 188])
    with pytest.raises(UsageError, match="truncated"):
        read_array(path)


def test_zero_filled_tail_is_rejected(tmp_path, video_encoder, carphone):
    path = video_encoder(tmp_path / "a.mkv", carphone[:10], "ffv1", cluster_time_limit="100")
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(UsageError, match="truncated"):
        open_video(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_trailing_camera_metadata_is_accepted(tmp_path, video_encoder, carphone, name):
    path = video_encoder(tmp_path / name, carphone[:3], "mpeg4")
    path.write_bytes(path.read_bytes() + b"Camera_Capture_Mode_Info SEFT")
    assert len(read_array(path)) == 3


def test_frame_size_change_is_rejected(tmp_path, video_encoder, carphone):
    segments = [video_encoder(tmp_path / "a.h264", carphone[:2], size=(size, size)).read_bytes() for size in (32, 48)]
    (tmp_path / "both.h264").write_bytes(b"".join(segments))
    with pytest.raises(UsageError, match="changes its frame size at frame 3"):
        read_array(tmp_path / "both.h264")


def test_open_rejects_oversized_frames(tmp_path, write_video):
    write_video(tmp_path / "a.mkv", size=(2, 8193), length=1)
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W9000 H9000 F25:1 C420\nFRAME\n")
    (tmp_path / "a_8194x2.yuv").write_bytes(bytes(8194 * 3))
    Image.new("1", (2, 8193)).save(tmp_path / "1.png")
    for name in ("a.mkv", "a.y4m", "a_8194x2.yuv", "1.png", "."):
        with pytest.raises(UsageError, match="8192"):
            open_video(tmp_path / name)


def test_non_video_file_error_includes_path(tmp_path):
    with pytest.raises(UsageError, match="contains no numbered frames"):
        open_video(tmp_path)
    with pytest.raises(UsageError, match=r"no video or directory at .*gone\.mp4"):
        open_video(tmp_path / "gone.mp4")
    with wave.open(str(tmp_path / "audio.wav"), "wb") as audio:
        audio.setparams((1, 2, 8000, 0, "NONE", ""))
        audio.writeframes(bytes(1600))
    with pytest.raises(UsageError, match=r"audio\.wav has no video stream"):
        open_video(tmp_path / "audio.wav")
    for name in ("a.mp4", "a.y4m", "a.gif", "a.png", "a.txt", "a_8x8.yuv"):
        for text in ("", "not a video\n" * 301):
            (tmp_path / name).write_text(text)
            with pytest.raises(UsageError, match=name):
                read_array(tmp_path / name)


def test_decoded_frames_have_no_reference_cycle(tmp_path, write_video):
    write_video(tmp_path / "a.mkv")
    gc.collect()
    gc.disable()
    try:
        read_array(tmp_path / "a.mkv")
        assert not [frame for frame in gc.get_objects(0) if type(frame) is av.VideoFrame and frame.width]
    finally:
        gc.enable()
