import threading
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem import batches, synthetic
from tokenmixers.experiments.atem.batches import CropSampler
from tokenmixers.experiments.atem.clips import Clip
from tokenmixers.experiments.atem.crops import CROPS_PER_TRIPLET, CropReader
from tokenmixers.experiments.training import get_shard_indices
from tokenmixers.integrations.vct.config import VCTConfig

CROP_BYTES = 3 * 32 * 32 * 3
TIMEOUT_SECONDS = 60


def create_clip(frames, **fields):
    return Clip("clip", *frames.shape[:3], lambda: iter(frames), **fields)


def create_counting_clip(first, length, height=32, width=32):
    """Frame i is filled with `first + i`."""
    return create_clip(torch.arange(first, first + length).byte().view(-1, 1, 1, 1).expand(-1, height, width, 3))


def create_logged_clips(on_read):
    """Clips of one triplet each, which call `on_read` with their index when they are decoded."""

    def generate_frames(index):
        on_read(index)
        return create_counting_clip(0, 3).frames()

    return [Clip("logged", 3, 32, 32, partial(generate_frames, index)) for index in range(5000)]


def create_sampler(clips=None, mixer="cnn", batch_size=4, steps=24, augment=True, **options):
    config = VCTConfig(*[(mixer,)] * 3, quant_step=(8, 16, 32), patch=4, margin=2)
    return CropSampler(clips or [create_counting_clip(0, 200)], config, batch_size, steps, augment, **options)


@pytest.fixture
def short_rounds(monkeypatch):
    """With a batch size of 4 or 5, each round has 8 steps."""
    monkeypatch.setattr(batches, "POOL_BYTES", CROPS_PER_TRIPLET * 5 * CROP_BYTES)


@pytest.mark.parametrize("augment", [False, True])
def test_crops_are_consecutive_frames_of_one_clip(augment):
    clips = [create_counting_clip(0, 5, 70, 200), create_counting_clip(100, 3, 1, 9)]
    crops = create_sampler(clips, batch_size=31, steps=13, augment=augment).load_pool(0, 0).flatten(0, 1)
    assert len(crops) == 403 and (crops == crops[:, :, :1, :1, :1]).all()
    forwards = {(0, 1, 2), (1, 2, 3), (2, 3, 4), (100, 101, 102)}
    backwards = {triple[::-1] for triple in forwards} if augment else set()
    assert set(map(tuple, crops[:, :, 0, 0, 0].tolist())) == forwards | backwards


@pytest.mark.parametrize("factor", [1, 2, 3, 4])
@pytest.mark.parametrize("bit_depth", [8, 10])
def test_augmented_crop_matches_average_pooling(factor, bit_depth):
    frames = torch.randint(2**bit_depth, (3, 32, 40, 3), dtype=torch.uint8 if bit_depth == 8 else torch.int16)
    frames[:, :4] = 2**bit_depth - 1
    clip = create_clip(frames, bit_depth=bit_depth)
    crop = CropReader([clip], 8, augment=True).cut_crop(clip, frames.numpy(), [(factor - 0.5) / 4, 0, 0.999, 0, 0])
    means = F.avg_pool2d(frames[:, : 8 * factor, -8 * factor :].movedim(-1, 1).double(), factor).movedim(1, -1)
    assert crop.tolist() == (means + 0.5).floor().flip(0, 2).tolist()


def test_yuv_crops_start_at_even_pixels_and_mix_bit_depths():
    rows, columns = torch.meshgrid(torch.arange(41), torch.arange(37), indexing="ij")
    frames = torch.stack([rows, columns, 0 * rows], dim=-1).expand(3, -1, -1, -1)
    clips = [create_clip(frames.byte(), color="yuv420")]
    clips.append(create_clip((4 * frames + torch.tensor([0, 0, 1])).short(), color="yuv420", bit_depth=10))
    corners = create_sampler(clips, batch_size=255, steps=1, augment=False).get_batch(0, 1, 0).crops[:, 0, 0, 0]
    assert [channel.unique().tolist() for channel in corners.T] == [[0, 2, 4, 6, 8], [0, 2, 4], [0, 0.25]]


def test_batch_depends_only_on_seed_stage_and_step(short_rounds):
    clips = [create_clip(torch.randint(256, (9, 40, 70, 3), dtype=torch.uint8)) for _ in range(3)]
    sampler, steps = create_sampler(clips, batch_size=5), [23, 2, 8, 0, 16, 7]
    expected = {step: sampler.get_batch(0, 2, step) for step in sorted(steps)}
    shards = [
        create_sampler(clips, "finch", 5, shard_indices=get_shard_indices(5, rank, 2), workers=3) for rank in range(2)
    ]
    for step in steps:
        parts = zip(*(shard.get_batch(0, 2, step) for shard in shards), strict=True)
        torch.testing.assert_close([torch.cat(part) for part in parts], list(expected[step]), rtol=0, atol=0)


def test_each_seed_and_round_has_its_own_crops(short_rounds):
    clip = create_clip(torch.randint(256, (50, 99, 99, 3), dtype=torch.uint8))
    sampler = create_sampler([clip], steps=16, augment=False)
    pools = [sampler.load_pool(seed, round_index) for seed in range(2) for round_index in range(2)]
    assert all(pool.nbytes <= batches.POOL_BYTES for pool in pools)
    crop_sets = [{crop.numpy().tobytes() for crop in pool.flatten(0, 1)} for pool in pools]
    assert len(set.union(*crop_sets)) == sum(map(len, crop_sets))


def test_each_process_decodes_only_its_shard():
    def list_read_clips(shard_indices):
        indices = []
        create_sampler(create_logged_clips(indices.append), shard_indices=shard_indices).get_batch(0, 1, 0)
        return sorted(indices)

    first, second = list_read_clips(range(1)), list_read_clips(range(1, 4))
    assert (len(first), len(second)) == (3, 9)
    assert sorted(first + second) == list_read_clips(None)


@pytest.mark.parametrize(("steps", "expected_read_count"), [(8, 4), (16, 8), (24, 24)])
def test_second_training_reuses_up_to_two_pools(short_rounds, steps, expected_read_count):
    indices = []
    sampler = create_sampler(create_logged_clips(indices.append), steps=steps)
    for _ in range(2):
        for step in range(steps):
            sampler.get_batch(0, 1, step)
        sampler.close()
    assert len(indices) == expected_read_count


def test_next_round_is_loaded_by_workers_ahead_of_its_steps(short_rounds):
    threads, read_count = set(), threading.Semaphore(0)

    def on_read(index):
        threads.add(threading.current_thread())
        read_count.release()

    sampler = create_sampler(create_logged_clips(on_read))
    sampler.get_batch(0, 1, 0)
    assert all(read_count.acquire(timeout=TIMEOUT_SECONDS) for _ in range(8))
    assert threading.current_thread() not in threads


def test_worker_error_is_raised_by_get_batch():
    def raise_error(index):
        raise UsageError("damaged clip")

    with pytest.raises(UsageError, match="damaged clip"):
        create_sampler(create_logged_clips(raise_error)).get_batch(0, 1, 0)


def test_batch_covers_all_steps_and_context_masks():
    batch = create_sampler(batch_size=255, steps=1).get_batch(0, 1, 0)
    assert set(map(tuple, batch.mask[:, :, 4 * 8 + 4, 0].tolist())) == {(0, 0), (0, 1), (1, 1)}
    assert [part.tolist() for part in batch.step.unique(return_counts=True)] == [[8, 16, 32], [85] * 3]


def create_synthetic_frames(kind, strength):
    rng = np.random.default_rng(0)
    image = rng.uniform(100, 255, (400, 400, 3))
    return torch.stack(list(synthetic.create_clip(kind, strength, (image, 0 * image), 4, rng).frames())).float()


def test_shift_moves_right_and_down():
    frames = create_synthetic_frames("shift", 4)
    assert torch.equal(frames[1:, 4:, 4:], frames[:-1, :-4, :-4])


def test_blur_increases_and_reverses_when_negative():
    frames = create_synthetic_frames("blur", 0.5)
    assert frames[0].std() > frames[2].std() > frames[8].std()
    assert torch.equal(create_synthetic_frames("blur", -0.5), frames.flip(0))


def test_fade_decays_exponentially():
    frames = create_synthetic_frames("fade", 0.2)
    assert (frames[5] - 0.8**5 * frames[0]).abs().max() < 1


def test_pan_moves_by_one_token():
    first, second = synthetic.create_validation_clips(["pan"], patch=8)[0].read_frames([0, 1])
    assert torch.equal(second[8:, 8:], first[:-8, :-8]) and not torch.equal(first, second)


def test_image_sets_are_disjoint():
    names = [*synthetic.TRAIN_IMAGES, *synthetic.VALIDATION_IMAGES, *synthetic.TEST_IMAGES]
    assert len(set(names)) == len(names)


def test_clip_size_scales_with_patch():
    clip = synthetic.create_test_clips(["shift"], patch=16)[-2]
    first, second = clip.read_frames([0, 1])
    assert first.shape == (256, 256, 3) and torch.equal(second[32:, 32:], first[:-32, :-32])
