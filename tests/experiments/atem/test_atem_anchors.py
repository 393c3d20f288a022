import io
import re
from dataclasses import replace

import av
import numpy as np
import pytest
import skimage.data
import torch
from skimage.metrics import peak_signal_noise_ratio

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem import anchors
from tokenmixers.experiments.atem.anchors import (
    ANCHOR_NAMES,
    SUBSAMPLINGS,
    encode_frames,
    measure_anchor,
)
from tokenmixers.experiments.atem.clips import Clip
from tokenmixers.experiments.atem.metrics import QualityMeter
from tokenmixers.utils.video import from_levels, split_planes

IMAGE = torch.from_numpy(skimage.data.astronaut())


def create_clip(frames, name="clip"):
    return Clip(name, len(frames), *frames[0].shape[:2], lambda: iter(frames))


def create_yuv_clip(frames, bit_depth):
    clip = create_clip([from_levels(0.9 * frame, "yuv420", bit_depth) for frame in frames])
    return replace(clip, color="yuv420", bit_depth=bit_depth)


def get_best_setting(name):
    return 99 if name.startswith("JPEG") else 3


def create_panning_frames(count, height, width, top=80):
    return [IMAGE[top:, 170 + index :][:height, :width] for index in range(count)]


@pytest.mark.parametrize("intra_period", [None, 8])
@pytest.mark.parametrize(("codec", "stream_format", "parameter_set_count"), [("x264", "h264", 2), ("x265", "hevc", 3)])
def test_stream_is_low_delay_and_has_only_required_units(codec, stream_format, parameter_set_count, intra_period):
    # The encoders' default intra period is 250, and by default a scene cut starts a new one.
    length = 260 if intra_period is None else 18
    frames = create_panning_frames(length // 2, 16, 16) + create_panning_frames(length // 2, 16, 16, top=380)
    name, clip, read_frames = f"{codec} 4:2:0", create_clip(frames), []

    def generate_frames():
        for frame in frames:
            read_frames.append(frame)
            yield frame

    packets = [(data, len(read_frames)) for data in encode_frames(name, generate_frames(), clip, 40, intra_period)]
    assert [count for _, count in packets] == list(range(1, length + 1))
    stream = b"".join(data for data, _ in packets)
    assert len(re.findall(b"\0\0\1", stream)) == parameter_set_count + length
    with av.open(io.BytesIO(stream), format=stream_format) as container:
        types = [av.video.frame.PictureType(frame.pict_type).name for frame in container.decode()]
    assert types == ["P" if index % (intra_period or length) else "I" for index in range(length)]
    assert intra_period is None or measure_anchor(name, clip, 40, intra_period)["bytes"] == len(stream)


@pytest.mark.parametrize(("name", "stream_format"), [("x264 4:2:0", "h264"), ("x265 4:2:0", "hevc")])
def test_yuv_anchors_code_the_planes_at_their_bit_depth(name, stream_format):
    psnrs = []
    for bit_depth, pixel_format in ((8, "yuv420p"), (10, "yuv420p10le")):
        clip = create_yuv_clip(create_panning_frames(2, 31, 47), bit_depth)
        metrics, stream = measure_anchor(name, clip, 27), b"".join(encode_frames(name, clip.frames(), clip, 27))
        with av.open(io.BytesIO(stream), format=stream_format) as container:
            decoded = list(container.decode())
        assert {frame.format.name for frame in decoded} == {pixel_format} and metrics["bytes"] == len(stream)
        for index, key in enumerate(("psnr_y", "psnr_u", "psnr_v")):
            frame_psnrs = []
            for original, frame in zip(clip.frames(), decoded, strict=True):
                expected, plane = split_planes(original)[index].numpy(), frame.planes[index]
                actual = np.frombuffer(plane, expected.dtype).reshape(plane.height, -1)
                actual = actual[: expected.shape[0], : expected.shape[1]]
                frame_psnrs.append(peak_signal_noise_ratio(expected, actual, data_range=2**bit_depth - 1))
            assert metrics[key] == pytest.approx(np.mean(frame_psnrs))
        psnrs.append(metrics["psnr_y"])
    assert psnrs[0] > 35 and abs(psnrs[0] - psnrs[1]) < 1.5  # A QP means the same step at both depths.


@pytest.mark.parametrize(("name", "stream_format"), [("x264 4:2:0", "h264"), ("x265 4:2:0", "hevc")])
def test_chroma_of_rgb_clips_is_tagged_as_center_sited(name, stream_format):
    clip = create_clip(create_panning_frames(1, 18, 18))
    with av.open(io.BytesIO(b"".join(encode_frames(name, clip.frames(), clip, 40))), format=stream_format) as container:
        assert [frame.chroma_location for frame in container.decode()] == [2]


def test_rgb_anchors_are_rejected_for_yuv_clips():
    with pytest.raises(UsageError, match="anchor for yuv420"):
        measure_anchor("JPEG 4:2:0", create_yuv_clip(create_panning_frames(1, 16, 16), 8), 50)


@pytest.mark.parametrize("name", ANCHOR_NAMES)
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (17, 33)])
def test_anchors_support_any_frame_size(name, size):
    metrics = measure_anchor(name, create_clip(create_panning_frames(3, *size)), get_best_setting(name))
    assert metrics["pixels"] == 3 * size[0] * size[1]
    assert metrics["psnr"] > 38


@pytest.mark.parametrize("codec", ["JPEG", "x264", "x265"])
def test_only_444_preserves_chroma_detail(codec):
    frame = torch.tensor([[200, 50, 50], [50, 50, 200]], dtype=torch.uint8).repeat(16, 8, 1)  # red and blue stripes
    subsampled, full = (
        measure_anchor(f"{codec} {subsampling}", create_clip([frame]), get_best_setting(codec))["psnr"]
        for subsampling in SUBSAMPLINGS
    )
    assert full > 40 > 20 > subsampled


@pytest.mark.parametrize("subsampling", SUBSAMPLINGS)
def test_lossless_x264_equals_color_conversion(subsampling):
    frames, expected = [IMAGE[:288:4, offset : 352 + offset : 4].contiguous() for offset in range(2)], QualityMeter()
    for frame in frames:
        converted = av.VideoFrame.from_ndarray(frame.numpy(), format="rgb24")
        for pixel_format in (SUBSAMPLINGS[subsampling], "rgb24"):
            converted = converted.reformat(format=pixel_format, interpolation=anchors._CONVERSION)
        expected.add_frame(frame, torch.from_numpy(converted.to_ndarray().copy()))
    assert measure_anchor(f"x264 {subsampling}", create_clip(frames), 0)["psnr"] == expected.compute_metrics(0)["psnr"]
