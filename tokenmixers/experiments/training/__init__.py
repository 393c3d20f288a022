"""The training loop of all experiments, with checkpoints, mixed precision and data parallelism."""

from tokenmixers.experiments.recipe import Recipe
from tokenmixers.experiments.training.distributed import (
    Accelerator,
    all_gather_object,
    create_accelerator,
    run_on_main_process,
)
from tokenmixers.experiments.training.loop import Diverged, TrainingResult, train
from tokenmixers.experiments.training.sharding import Shard, get_shard_indices

__all__ = [
    "Accelerator",
    "Diverged",
    "Recipe",
    "Shard",
    "TrainingResult",
    "all_gather_object",
    "create_accelerator",
    "get_shard_indices",
    "run_on_main_process",
    "train",
]
