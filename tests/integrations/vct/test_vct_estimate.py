import pytest
import torch
from vct_cases import create_clip, create_codec, create_config, create_random_model, create_yuv_clip

from tokenmixers.errors import UsageError
from tokenmixers.integrations.vct import blocks, estimate_frames


@pytest.mark.parametrize(
    "options", [{"ends": "guided"}, {"ends": "plain"}, {"ends": "grouped", "rdoq": True, "color": "yuv420"}], ids=str
)
def test_estimate_matches_bitstream(tmp_path, options):
    model = create_random_model(create_config("cnn", **options))
    frames = create_yuv_clip(4, 30, 50, bit_depth=10) if "color" in options else create_clip(4, 30, 50)
    codec, estimates = create_codec(model, tmp_path / "model"), list(estimate_frames(model, frames, intra_period=3))
    data = codec.encode(frames, intra_period=3).data
    assert sum(estimate.file_bits.item() for estimate in estimates) / 8 == pytest.approx(len(data), rel=0.01)
    for estimate, decoded in zip(estimates, codec.decode(data), strict=True):
        assert torch.equal(estimate.symbols, decoded.symbols) and estimate.pixels.dtype == frames.dtype
        assert (estimate.pixels != decoded.pixels).float().mean() < 1e-3


def test_bitstream_and_reconstruction_do_not_depend_on_chunk_size(tmp_path, monkeypatch):
    config = create_config("cnn", ends="grouped", rdoq=True, block=2, margin=1)
    codec, frames, expected = create_codec(create_random_model(config), tmp_path / "model"), create_clip(), []
    monkeypatch.setattr(blocks, "_GROUP_BUDGET", 10 * config.dim)
    data = codec.encode(frames, on_frame=lambda _, decoded: expected.append(decoded)).data
    monkeypatch.setattr(blocks, "_CHUNK_BYTES", 1)  # The 15 blocks form the chunks 4 + 4 + 2 and 4 + 1.
    assert codec.encode(frames).data == data
    torch.testing.assert_close(list(codec.decode(data)), expected, rtol=0, atol=0)
    with pytest.raises(UsageError, match="rdoq=True"):
        codec.symbols(frames[0])


def test_batch_with_intra_period_equals_separate_segments():
    model = create_random_model(create_config("cnn"))
    clips = torch.stack([create_clip(5), 255 - create_clip(5)], dim=1)
    actual = torch.stack([estimate.token_bits for estimate in estimate_frames(model, clips, intra_period=3)])
    for index, clip in enumerate(clips.unbind(1)):
        expected = [estimate.token_bits for segment in clip.split(3) for estimate in estimate_frames(model, segment)]
        torch.testing.assert_close(actual[:, index], torch.stack(expected), rtol=1e-4, atol=1e-3)


def test_estimate_rejects_invalid_arguments():
    model = create_random_model(create_config("cnn"))
    with pytest.raises(UsageError, match="intra_period"):
        next(estimate_frames(model, create_clip(), intra_period=0))
    with pytest.raises(UsageError, match=r"model.eval\(\)"):
        next(estimate_frames(model.train(), create_clip()))
    model.eval().entropy.ends.head.bias.data[-1] = torch.nan
    with pytest.raises(UsageError, match="NaN"):
        next(estimate_frames(model, create_clip()))
