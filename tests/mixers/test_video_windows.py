"""The windows and the token shift on grids of (frames, height, width)."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from mixer_cases import RWKV_NAMES, create_perturbed_layer, for_each_direction
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from tokenmixers import Context, UsageError, create_mixer
from tokenmixers.mixers.layers import count_taps, sum_windows
from tokenmixers.mixers.rwkv.shift import gather_surrounding_tokens
from tokenmixers.utils.torch_private import tree_leaves

DIM = 32
for_each_window_mixer = pytest.mark.parametrize("name", ["pooling", "cnn"])


def create_video_layer(name, causal=True, **options):
    return create_perturbed_layer(name, DIM, causal, **options, **({"grid_rank": 3} if name == "cnn" else {}))


def sum_windows_by_cell(video, taps, size):
    """video (B, frames, height, width, C). A causal window has fewer taps, so `zip` stops at its centre."""
    y, grid = torch.zeros_like(video), video.shape[1:4]
    offsets = list(itertools.product(range(-(size // 2), size // 2 + 1), repeat=3))
    for cell in itertools.product(*map(range, grid)):
        for offset, tap in zip(offsets, taps.T, strict=False):
            source = [index + step for index, step in zip(cell, offset, strict=True)]
            if all(0 <= index < length for index, length in zip(source, grid, strict=True)):
                y[:, *cell] += tap * video[:, *source]
    return y.flatten(1, 3)


@for_each_direction
@pytest.mark.parametrize(("size", "dtype"), [(3, torch.float32), (5, torch.float64)], ids=str)
def test_video_window_matches_loop_over_cells(size, dtype, causal):
    grid, x, mask = (3, 4, 5), torch.randn(2, 62, 3, dtype=dtype), torch.rand(2, 62) < 0.8
    taps, mask[:, :2] = torch.randn(3, count_taps(size, causal, 3), dtype=dtype), True
    y, _ = sum_windows(x.masked_fill(~mask[..., None], torch.nan), taps, size, causal, Context(mask, grid, 2), None)
    is_valid = mask[:, 2:, None]
    body = sum_windows_by_cell((x[:, 2:] * is_valid).unflatten(1, grid), taps, size)
    mean = 0 if causal else (body * is_valid).sum(1, keepdim=True) / is_valid.sum(1, keepdim=True)
    assert_close(y[mask], torch.cat([x[:, :2] * taps[:, size**3 // 2] + mean, body], dim=1)[mask])


def test_video_pooling_matches_avg_pool3d():
    mixer, x = create_video_layer("pooling", False), torch.randn(2, 60, DIM)
    pooled = F.avg_pool3d(mixer.input(x).mT.unflatten(2, (3, 4, 5)), 3, 1, 1, count_include_pad=False)
    assert_close(mixer(x, grid=(3, 4, 5)), mixer.output(pooled.flatten(2).mT))


def test_video_shift_gathers_channel_sixths_from_six_neighbors():
    x = torch.arange(37.0)[None, :, None].expand(1, 37, 6)  # A class token, then 1 to 36 in three frames of 3 x 4.
    shifted = gather_surrounding_tokens(x, Context(grid=(3, 3, 4), num_prefix=1))[0]
    assert shifted[18].tolist() == [17, 19, 14, 22, 6, 30]
    assert shifted[12].tolist() == [11, 0, 8, 0, 0, 24]
    assert shifted[25].tolist() == [0, 26, 0, 29, 13, 0]
    assert shifted[0].tolist() == [18.5] * 6


@for_each_direction
@pytest.mark.parametrize("name", ["pooling", "cnn", "channel_mix", *RWKV_NAMES])
def test_padded_video_matches_unpadded_video(name, causal):
    layer, x = create_video_layer(name, causal), torch.randn(1, 13, DIM)
    video = F.pad(x[:, 1:].unflatten(1, (2, 2, 3)), (0, 0, 0, 2, 0, 1, 0, 1), value=torch.nan)
    padded = torch.cat([x[:, :1], video.flatten(1, 3)], dim=1)
    mask = ~padded[..., 0].isnan()
    assert_close(layer(padded, mask, (3, 3, 5), 1)[mask], layer(x, None, (2, 2, 3), 1)[0])


@for_each_window_mixer
@pytest.mark.parametrize("kernel_size", [3, 5])
def test_video_streams_in_any_chunks(name, kernel_size):
    mixer, layout = create_video_layer(name, kernel_size=kernel_size), {"grid": (3, 5, 6), "num_prefix": 2}
    x, mask = torch.randn(2, 92, DIM, requires_grad=True), torch.rand(2, 92) < 0.9
    expected, dy = mixer(x, mask, **layout), torch.randn_like(x)
    expected_dx = torch.autograd.grad(expected, x, dy)
    for chunk_sizes in (1, 4, 13, [2, 30, 30, 30], [5, 87]):
        state, outputs = None, []
        for chunk, chunk_mask in zip(x.split(chunk_sizes, 1), mask.split(chunk_sizes, 1), strict=True):
            y, state = mixer.stream(chunk, state, chunk_mask, **layout)
            outputs.append(y)
        assert_close(torch.cat(outputs, dim=1), expected)
        assert_close(torch.autograd.grad(torch.cat(outputs, dim=1), x, dy), expected_dx)


@for_each_window_mixer
def test_state_size_and_flop_count_are_the_same_for_every_frame(name):
    mixer, state, costs = create_video_layer(name), None, set()
    for frame in torch.randn(5, 1, 12, DIM):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            _, state = mixer.stream(frame, state, grid=(1000, 3, 4))
        costs.add((counter.get_total_flops(), sum(x.untyped_storage().nbytes() for x in tree_leaves(state))))
    assert len(costs) == 1


@for_each_direction
def test_video_cnn_mixes_a_sequence_with_the_same_taps_as_one_row(causal):
    video_mixer, image_mixer = create_video_layer("cnn", causal), create_mixer("cnn", DIM, causal)
    taps = video_mixer.taps[:, 9:18]  # The middle frame of the window.
    image_mixer.load_state_dict(video_mixer.state_dict() | {"taps": taps})
    x = torch.randn(2, 12, DIM)
    assert_close(video_mixer(x, num_prefix=1), image_mixer(x, num_prefix=1))
    assert_close(video_mixer(x, grid=(1, 3, 4)), image_mixer(x, grid=(3, 4)))


def test_mismatched_grid_rank_is_rejected():
    x = torch.randn(1, 12, DIM)
    with pytest.raises(UsageError, match=r"grid=\(2, 2, 3\).*grid_rank=2.*grid_rank=3"):
        create_mixer("cnn", DIM)(x, grid=(2, 2, 3))
    with pytest.raises(UsageError, match=r"grid=\(3, 4\).*grid_rank=3.*grid_rank=2"):
        create_mixer("cnn", DIM, grid_rank=3).stream(x, grid=(3, 4))
    with pytest.raises(UsageError, match=r"grid=\(2, 2, 3\) needs 14 taps"):
        sum_windows(x, torch.ones(DIM, 5), 3, True, Context(grid=(2, 2, 3)), None)
    for grid_rank in (1, 4, "3"):
        with pytest.raises(UsageError, match=f"grid_rank.*{grid_rank}"):
            create_mixer("cnn", DIM, grid_rank=grid_rank)
    mixer = create_mixer("pooling", DIM)
    with pytest.raises(UsageError, match="same for every chunk"):
        mixer.stream(x, mixer.stream(x, grid=(2, 3, 4))[1], grid=(6, 4))
