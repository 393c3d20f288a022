"""Training batches: crops from pools of bounded size, with their context masks, quantizer steps and noise."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmixers.experiments.atem.clips import Clip
from tokenmixers.experiments.atem.crops import CROPS_PER_TRIPLET, CropPool, CropReader, CropRequests
from tokenmixers.experiments.training import Shard
from tokenmixers.integrations.vct.config import VCTConfig
from tokenmixers.utils.video import to_levels

STAGES = ("transform", "entropy", "joint")
POOL_BYTES = 1 << 30  # over all processes
# The probability of masking a sample's context as in a clip's first frame, as in its second, and as at each frame edge.
START_PROBABILITY = 1 / 12
EDGE_PROBABILITY = 1 / 8


class CropBatch(NamedTuple):
    crops: Tensor  # (B, 3, size, size, 3) in 8-bit levels: uint8, or float32 if a clip has 10 bits
    mask: Tensor  # (B, 2, w * w, 1), 1 where the two previous frames are visible
    step: Tensor  # (B,), each sample's quantizer step
    noise: Tensor  # (B, tokens, C), uniform from 0 to 1, for the latent tokens whose rate is estimated with noise


class CropSampler:
    """A batch depends only on the seed, the stage and the step, and not on the worker or process count.

    Training is divided into rounds. Each round of each seed has its own pool of crops, and uses each crop once.
    `workers` threads load the next round's pool during the current one, so at most two pools are in memory. A seed's
    pools are reused by later trainings if there are at most two. Only the samples at `shard_indices` are loaded.
    """

    def __init__(
        self,
        clips: Sequence[Clip],
        config: VCTConfig,
        batch_size: int,
        steps: int,
        augment: bool,
        shard_indices: range | None = None,
        workers: int = 1,
    ) -> None:
        self.config, self.batch_size = config, batch_size
        self._shard = slice(None) if shard_indices is None else slice(shard_indices.start, shard_indices.stop)
        self._reader = CropReader(clips, config.window * config.patch, augment)
        max_triplet_count = max(POOL_BYTES // (CROPS_PER_TRIPLET * batch_size * self._reader.crop_bytes), 1)
        self.round_count = -(-steps // (CROPS_PER_TRIPLET * max_triplet_count))
        self.round_steps = min(CROPS_PER_TRIPLET * -(-steps // (CROPS_PER_TRIPLET * self.round_count)), steps)
        self._executor = ThreadPoolExecutor(workers)
        self._pools: dict[tuple[int, int], CropPool] = {}

    def get_shard(self, seed: int, stage: int, step: int) -> Shard[CropBatch]:
        return Shard(self.get_batch(seed, stage, step), self.batch_size)

    def get_batch(self, seed: int, stage: int, step: int) -> CropBatch:
        """Return the samples at `shard_indices`. Random numbers are drawn for the whole batch and then sliced."""
        round_index, offset = divmod(step, self.round_steps)
        # The stages of a seed share its pools, and start at different rows.
        crops = self.load_pool(seed, round_index)[(offset + stage * self.round_steps // len(STAGES)) % self.round_steps]
        rng = np.random.default_rng([seed, step, stage + 1])
        noise_seeds = rng.integers(2**31, size=self.batch_size)[self._shard].tolist()
        mask = _draw_mask(self.batch_size, self.config, rng)[self._shard]
        steps = torch.tensor(self.config.quant_steps)
        step_indices = (step * self.batch_size + torch.arange(self.batch_size)[self._shard]) % len(steps)
        crops = crops if crops.dtype == torch.uint8 else to_levels(crops)
        return CropBatch(crops, mask, steps[step_indices], _draw_noise(noise_seeds, STAGES[stage], self.config))

    def load_pool(self, seed: int, round_index: int) -> Tensor:
        """Start loading this round and the next, and wait for this round's crops (steps, samples, 3, size, size, 3)."""
        required = [(seed, index) for index in range(round_index, min(round_index + 2, self.round_count))]
        retained = required if self.round_count > 2 else [(seed, 0), (seed, 1)]
        for key in self._pools.keys() - retained:
            self._pools.pop(key).cancel_tasks()
        for key in required:
            if key not in self._pools:
                requests = self._reader.draw_requests(self.round_steps, self.batch_size, np.random.default_rng(key))
                shard_requests = CropRequests(*(part[:, self._shard] for part in requests))
                self._pools[key] = CropPool(self._reader, shard_requests, self._executor)
        return self._pools[seed, round_index].wait_for_crops()

    def close(self) -> None:
        """Stop the workers, which would delay the interpreter's exit. Loaded pools are kept for later calls."""
        for key in [key for key, pool in self._pools.items() if not pool.is_loaded]:
            self._pools.pop(key).cancel_tasks()


def _draw_noise(seeds: list[int], stage: str, config: VCTConfig) -> Tensor:
    """(B, tokens, C), from a seed for each sample. Drawn on the host, it is the same on every device."""
    token_count = {"transform": config.window**2, "entropy": 0, "joint": config.block**2}[stage]
    noise = torch.empty(len(seeds), token_count, config.latent_channels)
    if token_count:
        for sample, seed in zip(noise, seeds, strict=True):
            sample.uniform_(generator=torch.Generator().manual_seed(seed))
    return noise


def _draw_mask(count: int, config: VCTConfig, rng: np.random.Generator) -> Tensor:
    """(count, 2, w * w, 1): masks context as at the start of a clip and at the frame's edges."""
    frames = rng.random((count, 1)) >= START_PROBABILITY * np.array([2, 1])
    index = np.arange(config.window)
    has_before, has_after = rng.random((2, 2, count, 1)) >= EDGE_PROBABILITY
    rows, columns = (has_before | (index >= config.margin)) & (has_after | (index < config.margin + config.block))
    mask = frames[:, :, None, None] & rows[:, None, :, None] & columns[:, None, None, :]
    return torch.from_numpy(mask).flatten(2)[..., None].float()
