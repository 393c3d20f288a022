"""YUV frames, bit depths and the intra period, through the codec and the estimate."""

from fractions import Fraction

import pytest
import torch
from vct_cases import create_clip, create_codec, create_config, create_random_model, create_yuv_clip, to_float_frames

from tokenmixers.errors import UsageError
from tokenmixers.integrations.vct import ColorTags, Playback, VideoModel, estimate_frames
from tokenmixers.utils.video import FrameIterator

TAGS = ColorTags(matrix=9, primaries=9, transfer=16, sample_range=2, chroma_location=3)


def create_source(frames, playback):
    return FrameIterator((frame for frame in frames), lambda: playback, yields_all_frames=True)


@pytest.mark.parametrize("bit_depth", [8, 10])
def test_yuv_clip_decodes_to_source_format(tmp_path, bit_depth):
    codec = create_codec(VideoModel(create_config("cnn", color="yuv420", quant_step=1)), tmp_path / "model")
    frames, playback = create_yuv_clip(2, 9, 19, bit_depth), Playback(Fraction(4, 3), (1, 2), TAGS)
    data = codec.encode(create_source(frames, playback)).data
    header, pixels = codec.open(data).header, torch.stack([frame.pixels for frame in codec.decode(data)])
    assert (header.playback, header.bit_depth, pixels.dtype) == (playback, bit_depth, frames.dtype)
    # The quantization error of step 1 has a standard deviation of 0.31 levels, or 1.25 10-bit samples.
    assert (pixels.float() - frames).square().mean().sqrt() < 0.4 * 2 ** (bit_depth - 8)
    assert (pixels % 4).any()
    assert codec.open(codec.encode(frames).data).header.playback == Playback(color_tags=ColorTags())


@pytest.mark.parametrize("color", ["rgb", "yuv420"])
def test_on_frame_receives_decoder_output(tmp_path, color):
    codec = create_codec(create_random_model(create_config("cnn", color=color)), tmp_path / "model")
    frames, calls = create_clip() if color == "rgb" else create_yuv_clip(bit_depth=10), []
    data = codec.encode(frames, on_frame=lambda *arguments: calls.append(arguments)).data
    torch.testing.assert_close(calls, list(zip(frames, codec.decode(data), strict=True)), rtol=0, atol=0)


def test_intra_period_codes_segments_independently(tmp_path):
    codec = create_codec(create_random_model(create_config("cnn")), tmp_path / "model")
    frames = create_clip(7, 8, 20)
    stream = codec.open(codec.encode(frames, intra_period=3).data)
    assert stream.header.intra_period == 3
    assert list(stream) == [payload for part in frames.split(3) for payload in codec.open(codec.encode(part).data)]
    for frame, decoded in zip(frames, codec.decode(stream), strict=True):
        assert torch.equal(decoded.symbols, codec.symbols(frame))


@pytest.mark.parametrize("intra_period", [0, -1, 1.5, 2**32])
def test_invalid_intra_period_is_rejected(tmp_path, intra_period):
    codec = create_codec(VideoModel(create_config("identity")), tmp_path / "model")
    with pytest.raises(UsageError, match=f"intra_period .* got {intra_period}"):
        codec.encode(create_clip(), intra_period=intra_period)


@pytest.mark.parametrize(
    ("color", "create_frames", "message"),
    [
        ("yuv420", create_clip, "Frame 0 is not yuv420"),
        ("yuv420", lambda: create_yuv_clip()[:, 1:], "odd offset"),
        ("yuv420", lambda: create_yuv_clip()[:, :, 1:], "odd offset"),
        ("yuv420", lambda: create_source(0 * create_clip(), Playback()), "source yields rgb"),
        ("yuv420", lambda: 4 * create_yuv_clip(bit_depth=10), "from 0 to 1023"),
        ("yuv420", lambda: [create_yuv_clip()[0], create_yuv_clip(bit_depth=10)[0]], "Frame 1 must be torch.uint8"),
        ("rgb", lambda: create_yuv_clip(bit_depth=10), "rgb model, got torch.int16"),
        ("rgb", lambda: create_source(create_yuv_clip(), Playback(color_tags=TAGS)), "source yields yuv420"),
    ],
)
def test_frames_that_do_not_fit_model_are_rejected(tmp_path, color, create_frames, message):
    codec = create_codec(VideoModel(create_config("identity", color=color)), tmp_path / "model")
    with pytest.raises(UsageError, match=message):
        codec.encode(create_frames())
    with pytest.raises(UsageError, match=message):
        list(estimate_frames(codec.model, create_frames()))


def test_yuv_model_rejects_rgb_in_compressai_interface():
    model = VideoModel(create_config("identity", color="yuv420"))
    assert model(to_float_frames(create_yuv_clip()))["x_hat"].shape == (3, 3, 20, 36)
    for method in (model.forward, model.compress):
        with pytest.raises(UsageError, match="not yuv420"):
            method(to_float_frames(create_clip()))
