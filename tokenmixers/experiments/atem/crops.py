"""Crops of three consecutive frames, which worker threads decode into a pool.

The decoders and NumPy release the GIL, and threads write into the pool with no copy between processes.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmixers.experiments.atem.clips import Clip, SourceFrames
from tokenmixers.integrations.vct.transform import pad_to_multiple
from tokenmixers.utils.video import SAMPLE_DTYPES

CROP_FRAMES = 3
CROPS_PER_TRIPLET = 8  # Decoding three frames costs far more than cropping them.
MAX_DOWNSCALE = 4
TRIPLETS_PER_TASK = 16


class CropRequests(NamedTuple):
    """The random choices that determine each crop. The leading axes are (steps, samples)."""

    triplets: np.ndarray  # the index of the first frame, among the triplets of all clips
    uniforms: np.ndarray  # (..., 5) in [0, 1): the downscaling factor, top, left, time reversal and mirroring


class CropReader:
    """Reads crops of `size` x `size` pixels from `clips`. `augment` downscales, mirrors and reverses them at random."""

    def __init__(self, clips: Sequence[Clip], size: int, augment: bool) -> None:
        self.clips, self.size, self.augment = clips, size, augment
        self.bit_depth = max(clip.bit_depth for clip in clips)
        self.crop_bytes = CROP_FRAMES * size**2 * 3 * SAMPLE_DTYPES[self.bit_depth].itemsize
        self.clip_offsets = np.cumsum([0, *(clip.length - CROP_FRAMES + 1 for clip in clips)])

    def draw_requests(self, step_count: int, batch_size: int, rng: np.random.Generator) -> CropRequests:
        """A triplet's crops share one index in the batch, so only one process decodes it and a batch has no repeats."""
        triplets = rng.integers(self.clip_offsets[-1], size=(-(-step_count // CROPS_PER_TRIPLET), batch_size))
        triplets = rng.permuted(triplets.repeat(CROPS_PER_TRIPLET, axis=0)[:step_count], axis=0)
        return CropRequests(triplets, rng.random((step_count, batch_size, 5)))

    def read_triplets(self, clip: Clip, starts: np.ndarray) -> Iterator[Sequence[np.ndarray]]:
        """Yield the three frames from each of the ascending `starts`, padded to at least `size` x `size`."""
        indices, last_indices = np.unique(starts[:, None] + np.arange(CROP_FRAMES)), set(starts + CROP_FRAMES - 1)
        recent: deque[np.ndarray] = deque(maxlen=CROP_FRAMES)
        for index, frame in zip(indices, clip.read_frames(indices), strict=True):
            recent.append((pad_to_multiple(frame, self.size) if min(frame.shape[:2]) < self.size else frame).numpy())
            if index in last_indices:
                yield recent

    def cut_crop(self, clip: Clip, frames: Sequence[np.ndarray], uniforms: Sequence[float]) -> np.ndarray:
        """Return (3, size, size, 3), with samples of `bit_depth` bits."""
        (height, width, _), (scale, vertical, horizontal, reversal, mirroring) = frames[0].shape, uniforms
        # Downscaling varies the detail and the motion, and suppresses the source's compression artifacts.
        factor = 1 + int(scale * min(MAX_DOWNSCALE, min(height, width) // self.size)) if self.augment else 1
        span, alignment = self.size * factor, 1 if clip.color == "rgb" else 2
        top = alignment * int(vertical * ((height - span) // alignment + 1))
        left = alignment * int(horizontal * ((width - span) // alignment + 1))
        crop = np.stack([frame[top : top + span, left : left + span] for frame in frames])
        if clip.bit_depth < self.bit_depth:
            crop = crop.astype(np.int16) << (self.bit_depth - clip.bit_depth)
        if not self.augment:
            return crop
        columns = np.arange(0, span, factor)
        crop = _average_boxes(crop, factor, columns[::-1] if mirroring < 0.5 else columns)
        return crop[::-1] if reversal < 0.5 else crop


def _average_boxes(crop: np.ndarray, factor: int, columns: np.ndarray) -> np.ndarray:
    """(frames, H, W, 3) -> the rounded means of the `factor` x `factor` boxes that start at `columns`.

    Every sum runs over contiguous rows. A reduction with the 3 channels as inner loop is several times slower.
    """
    if factor == 1:
        return crop.take(columns, axis=2)
    rows = crop[:, ::factor].astype(np.int16)
    for offset in range(1, factor):
        rows += crop[:, offset::factor]
    width = crop.shape[2] - factor + 1
    sums = rows[:, :, :width] + np.int16(factor**2 // 2)
    for offset in range(1, factor):
        sums += rows[:, :, offset : offset + width]
    return sums.take(columns, axis=2) // factor**2


class CropPool:
    """The crops of `requests`. The constructor submits the work to `executor` and returns at once."""

    def __init__(self, reader: CropReader, requests: CropRequests, executor: ThreadPoolExecutor) -> None:
        shape = (*requests.triplets.shape, CROP_FRAMES, reader.size, reader.size, 3)
        self._crops = torch.empty(shape, dtype=SAMPLE_DTYPES[reader.bit_depth])
        self._reader, self._uniforms, self._is_cancelled = reader, requests.uniforms.reshape(-1, 5), Event()
        order = np.argsort(requests.triplets, axis=None)
        triplets, boundaries = np.unique(requests.triplets.flat[order], return_index=True)
        crop_indices = np.split(order, boundaries[1:])
        clip_indices = np.searchsorted(reader.clip_offsets, triplets, side="right") - 1
        self._futures = []
        for clip_index, first, count in zip(*np.unique(clip_indices, True, return_counts=True), strict=True):
            clip = reader.clips[clip_index]
            # A compressed video is decoded from its start, so one task reads all of its triplets.
            is_seekable = isinstance(clip.frames, SourceFrames) and clip.frames.source.length is not None
            task_size = TRIPLETS_PER_TASK if is_seekable else count
            for index in range(first, first + count, task_size):
                task = slice(index, min(index + task_size, first + count))
                starts = triplets[task] - reader.clip_offsets[clip_index]
                self._futures.append(executor.submit(self._read_crops, clip, starts, crop_indices[task]))

    def wait_for_crops(self) -> Tensor:
        """Return (steps, samples, 3, size, size, 3), or raise a worker's error."""
        while self._futures:
            self._futures[-1].result()
            self._futures.pop()
        return self._crops

    @property
    def is_loaded(self) -> bool:
        return not self._futures

    def cancel_tasks(self) -> None:
        """Stop the workers after their current triplet. The pool must not be used afterwards."""
        self._is_cancelled.set()
        for future in self._futures:
            future.cancel()

    def _read_crops(self, clip: Clip, starts: np.ndarray, crop_indices: Sequence[np.ndarray]) -> None:
        crops = self._crops.flatten(0, 1).numpy()
        for frames, indices in zip(self._reader.read_triplets(clip, starts), crop_indices, strict=True):
            if self._is_cancelled.is_set():
                return
            for index in indices:
                crops[index] = self._reader.cut_crop(clip, frames, self._uniforms[index].tolist())
