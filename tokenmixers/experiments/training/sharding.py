"""Divides a batch between processes."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.utils.torch_private import tree_leaves, tree_map_only

BatchT = TypeVar("BatchT")


@dataclass(frozen=True)
class Shard(Generic[BatchT]):
    """The samples at `get_shard_indices` of a batch, for a loader that reads only its own process's data.

    Attributes:
        samples: Tuples, lists and dicts of tensors whose first axis indexes the shard's samples.
        batch_size: The number of samples over all processes.
    """

    samples: BatchT
    batch_size: int


def get_shard_indices(batch_size: int, rank: int, process_count: int) -> range:
    """Return the indices in a batch of the samples that the process `rank` trains on."""
    if batch_size < process_count:
        raise UsageError(
            f"A batch of {batch_size} cannot be sharded over {process_count} processes. Raise the batch size."
        )
    return range(batch_size * rank // process_count, batch_size * (rank + 1) // process_count)


def shard_batch(batch: BatchT | Shard[BatchT], rank: int, process_count: int) -> tuple[BatchT, float]:
    """Return one process's samples, and the loss weight that makes the mean over processes the mean over samples."""
    if isinstance(batch, Shard):
        indices = get_shard_indices(batch.batch_size, rank, process_count)
        if (sample_count := _count_samples(batch.samples)) != len(indices):
            raise UsageError(f"The Shard of process {rank} has {sample_count} samples, expected {len(indices)}.")
        return batch.samples, len(indices) * process_count / batch.batch_size
    if process_count == 1:
        return batch, 1.0
    batch_size = _count_samples(batch)
    indices = get_shard_indices(batch_size, rank, process_count)
    samples = tree_map_only(Tensor, lambda tensor: tensor[indices.start : indices.stop], batch)
    return samples, len(indices) * process_count / batch_size


def _count_samples(batch: object) -> int:
    shapes = [tuple(leaf.shape) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise UsageError(f"To shard a batch, all its tensors need the batch as first axis; got shapes {shapes}.")
    return shapes[0][0]
