from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import laplace
from vct_cases import create_clip, create_codec, create_config, create_random_model, create_yuv_clip

from tokenmixers.integrations.coding import Laplace
from tokenmixers.integrations.vct import Codec, VideoModel, estimate_frames
from tokenmixers.integrations.vct.quantization import DISTORTION_WEIGHT, MAX_THRESHOLD_SHIFT, choose_symbols


def test_chosen_symbols_minimize_cost_within_error_limit():
    latent, mean = 2 * torch.randn(2, 1, 1, 2000, dtype=torch.float64)
    scale = 0.05 + torch.rand_like(mean)
    candidates = np.arange(-15, 16)[:, None]
    distance, error = np.abs(candidates - mean.numpy()[0]), np.abs(candidates - latent.numpy()[0])
    mass = laplace.sf(distance - 0.5, scale=scale[0]) - laplace.sf(distance + 0.5, scale=scale[0])
    cost = np.where(error <= 0.5 + MAX_THRESHOLD_SHIFT, DISTORTION_WEIGHT * error**2 - np.log2(mass), np.inf)
    symbols = choose_symbols(latent, slice(None), Laplace(mean, scale))
    assert symbols.flatten().tolist() == candidates[cost.argmin(0), 0].tolist()
    assert (symbols != latent.round()).double().mean() > 0.05


@pytest.mark.parametrize("ends", ["guided", "grouped"])
def test_rdoq_bitstream_decodes_and_matches_estimate(tmp_path, ends):
    model, frames = create_random_model(create_config("cnn", ends=ends, rdoq=True)), create_clip()
    codec, encoded = create_codec(model, tmp_path / "model"), []
    data = codec.encode(frames, on_frame=lambda _, frame: encoded.append(frame)).data
    torch.testing.assert_close(list(codec.decode(data)), encoded, rtol=0, atol=0)
    estimated_bits = sum(estimate.file_bits.item() for estimate in estimate_frames(model, frames))
    assert estimated_bits / 8 == pytest.approx(len(data), rel=0.01)


def test_rdoq_saves_bits_on_static_scene_with_noise():
    frames = (create_clip(length=1) + 2 * torch.randn(4, 20, 36, 3)).round().to(torch.uint8)
    config, bits = create_config("identity", ends="grouped"), {}
    for rdoq in (False, True):
        torch.manual_seed(0)
        estimates = list(estimate_frames(VideoModel(replace(config, rdoq=rdoq)).eval(), frames))
        bits[rdoq] = sum(estimate.token_bits.sum() for estimate in estimates[1:])
    assert bits[True] < 0.98 * bits[False]


def test_version_4_grouped_model_decodes_stored_bitstream():
    # The model is for YUV 4:2:0 and has `rdoq`. Never regenerate the fixtures.
    fixtures = Path(__file__).parent / "fixtures"
    frames = Codec(fixtures / "model-v4-grouped.safetensors").decode((fixtures / "clip-v4-grouped.atem").read_bytes())
    error = torch.stack([frame.pixels for frame in frames]).double() - create_yuv_clip(3, 18, 28)
    assert error.square().mean().item() == pytest.approx(4.9713, rel=1e-3)
