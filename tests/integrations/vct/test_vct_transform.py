import pytest
import torch
from scipy.fft import dctn

from tokenmixers.integrations.vct.blocks import cut_windows, from_blocks, to_blocks
from tokenmixers.integrations.vct.transform import ROUNDING_OFFSET, BlockDCT, round_to_uint8

DCT = BlockDCT(4)


@pytest.fixture
def frames():
    return torch.randint(256, (1, 8, 12, 3), dtype=torch.uint8)


def test_symbols_match_quantized_scipy_dct(frames):
    patch = frames[0, 4:8, 8:12].permute(2, 0, 1).double() - 128
    latent = torch.from_numpy(dctn(patch.numpy(), norm="ortho")).flatten() / 5
    expected = latent.sign() * (latent.abs() + ROUNDING_OFFSET).floor()
    assert DCT.quantize_latent(DCT.analyze_frames(frames) / 5)[0, 1, 2].tolist() == expected.tolist()


def test_yuv420_latent_matches_scipy_dct_of_each_plane(frames):
    transform, frames = BlockDCT(4, "yuv420"), frames.double()
    frames[..., 1:] = frames[:, ::2, ::2, 1:].repeat_interleave(2, 1).repeat_interleave(2, 2)
    patch = frames[0, 4:8, 8:12].numpy() - 128
    planes = patch[..., 0], patch[::2, ::2, 1], patch[::2, ::2, 2]
    expected = torch.cat([torch.from_numpy(dctn(plane, norm="ortho")).flatten() for plane in planes])
    latent = transform.analyze_frames(frames)
    torch.testing.assert_close(latent[0, 1, 2], expected)
    torch.testing.assert_close(transform.synthesize_frames(latent), frames)


def test_synthesis_inverts_analysis_after_dtype_cast(frames):
    transform = BlockDCT(4).bfloat16()
    assert torch.equal(round_to_uint8(transform.synthesize_frames(transform.analyze_frames(frames))), frames)


@pytest.mark.parametrize("step", [1.0, 16.0, 255.0])
def test_worst_case_patch_stays_within_max_symbol(step):
    worst = torch.cat([DCT.basis[0] > 0, DCT.basis[0] < 0]).view(-1, 3, 4, 4).movedim(1, -1)
    assert DCT.quantize_latent(DCT.analyze_frames(worst * 255) / step).abs().max() <= DCT.get_max_symbol(step)


def test_blocks_are_centers_of_windows():
    latent = torch.arange(1, 2 * 8 * 12 * 2 + 1).view(2, 8, 12, 2)
    windows = cut_windows(latent, block=4, margin=2)
    assert torch.equal(windows[1, 0, 1, 2:], latent[1, :6, 2:10])
    assert not windows[1, 0, 1, :2].any()
    assert torch.equal(to_blocks(latent, 4)[11], windows[1, 1, 2, 2:6, 2:6].flatten(0, 1))
    assert torch.equal(from_blocks(to_blocks(latent, 4), 4, rows=2, columns=3), latent)
