"""`train`, which takes an experiment's model, batches and loss."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tokenmixers.errors import UsageError
from tokenmixers.experiments.config_diff import describe_changes
from tokenmixers.experiments.recipe import Recipe
from tokenmixers.experiments.training.checkpoint import Checkpoint, describe_launch
from tokenmixers.experiments.training.distributed import Accelerator, all_gather_object, run_on_main_process
from tokenmixers.experiments.training.sharding import Shard, shard_batch
from tokenmixers.experiments.training.step_log import StepLog
from tokenmixers.utils.devices import copy_to_device
from tokenmixers.utils.torch_private import tree_map, tree_map_only

CURVE_POINTS = 20
CHECKPOINT_SECONDS = 30.0

BatchT = TypeVar("BatchT")


class Diverged(UsageError):
    """A loss, a weight or a measured metric is not finite."""


class TrainingResult(NamedTuple):
    """What `train` returns. Both values cover the steps before a resumption too.

    Attributes:
        seconds: The time spent in training steps. On CUDA it is measured between events on the device.
        loss_curve: The mean loss over each of up to 20 consecutive intervals of steps.
    """

    seconds: float
    loss_curve: list[float]


def train(
    model: nn.Module,
    batch_at: Callable[[int], BatchT | Shard[BatchT]],
    loss_of: Callable[[nn.Module, BatchT], Tensor],
    recipe: Recipe,
    accelerator: Accelerator,
    checkpoint: Path | None = None,
    on_step: Callable[[int], object] = lambda done_steps: None,
    go_on: Callable[[int], bool] = lambda done_steps: True,
) -> TrainingResult:
    """Train `model` in place. Every process must call this.

    Args:
        model: It is left on the accelerator's device, in training mode, with no wrapper or hook.
        batch_at: Returns a step's whole batch, as tuples, lists and dicts of tensors (B, ...), or a `Shard` with
            only this process's samples. The batch must depend only on the step.
        loss_of: Returns the mean loss over the samples that it is given, with the same weight for each.
        recipe: The number of steps, the optimizer, the learning rate schedule and gradient clipping.
        accelerator: The result of `create_accelerator`.
        checkpoint: A file to write checkpoints to. If the main process finds it, training resumes from it and ends
            with the same weights as an uninterrupted run.
        on_step: Called after each step with the number of steps done, which includes those before a resumption.
        go_on: Called before each step with the number of steps done; False ends the training. It may control
            `batch_at` through the model's buffers, which are checkpointed. It must depend only on the step and the
            model, and agree in all processes. After a resumption it is called again at the step where it returned
            False, and must return False again with no side effect.

    Raises:
        Diverged: If a loss or a weight is not finite.
        UsageError: If `checkpoint` is unreadable, or was written with another model, recipe or precision.
    """
    # Drawn on resumption too, so that the caller's later random numbers do not depend on whether training resumed.
    seed = int(torch.randint(2**31, ()))
    initial_state = Checkpoint(asdict(recipe), accelerator.mixed_precision, describe_launch(accelerator), seed)
    state = run_on_main_process(accelerator, lambda: _load_state(checkpoint, initial_state, accelerator))
    trainer = _Trainer(model, batch_at, loss_of, recipe, accelerator)
    if state.losses:
        try:
            state.restore_tensors(model, trainer.optimizer)
        except (RuntimeError, IndexError) as error:
            raise UsageError(f"The checkpoint {checkpoint} is of another model: {error}") from error
        trainer.scaler.load_state_dict(state.scaler)

    def save_checkpoint() -> None:
        if checkpoint is not None:
            state.scaler = trainer.scaler.state_dict()
            state.write_file(checkpoint, model, trainer.optimizer)

    device = accelerator.device
    remaining_steps = range(len(state.losses), recipe.steps)
    log, saved_seconds = StepLog(state, device, accelerator.num_processes), state.seconds

    def check_losses() -> None:
        """All processes call this at the same steps, so that all raise together."""
        log.read_losses()
        if log.divergence:
            raise _create_divergence_error(log.divergence)

    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        for step in remaining_steps:
            if not go_on(step):
                break
            log.record_step(partial(trainer.run_step, step, state.seed))
            if (step + 1) % log.read_interval == 0:
                check_losses()
            is_save_due = checkpoint is not None and log.estimate_seconds() - saved_seconds >= CHECKPOINT_SECONDS
            if is_save_due and accelerator.is_main_process and step + 1 < recipe.steps:
                log.read_losses()
                if not (log.divergence or _find_non_finite_tensor(model)):
                    save_checkpoint()
                saved_seconds = state.seconds
            on_step(step + 1)
    check_losses()
    if name := next(filter(None, all_gather_object(accelerator, _find_non_finite_tensor(model))), None):
        raise _create_divergence_error(f"{name} is not finite after step {len(state.losses)}")
    if remaining_steps:
        trainer.broadcast_buffers()
        if state.losses:  # An early stop is saved too: replayed with other rounding, it could come at another step.
            run_on_main_process(accelerator, save_checkpoint)
    intervals = torch.tensor(state.losses, dtype=torch.float64).tensor_split(CURVE_POINTS)
    curve = [interval.mean().item() for interval in intervals if len(interval)]
    return TrainingResult(all_gather_object(accelerator, state.seconds)[0], curve)


class _Objective(nn.Module, Generic[BatchT]):
    """The model with its loss. DDP wraps this, so the model stays unwrapped and the loss may use any parameter."""

    def __init__(
        self, model: nn.Module, loss_of: Callable[[nn.Module, BatchT], Tensor], accelerator: Accelerator
    ) -> None:
        super().__init__()
        self.model, self.loss_of, self.accelerator = model, loss_of, accelerator

    def forward(self, batch: BatchT) -> Tensor:
        if self.accelerator.mixed_precision == "no":
            return self.loss_of(self.model, batch)
        hook = self.model.register_forward_hook(lambda _, __, outputs: tree_map_only(Tensor, _upcast_half, outputs))
        with hook, self.accelerator.autocast():
            return self.loss_of(self.model, batch).float()


class _Trainer(Generic[BatchT]):
    """Runs optimizer steps. All state between steps is in the model, the optimizer and the gradient scaler."""

    def __init__(
        self,
        model: nn.Module,
        batch_at: Callable[[int], BatchT | Shard[BatchT]],
        loss_of: Callable[[nn.Module, BatchT], Tensor],
        recipe: Recipe,
        accelerator: Accelerator,
    ) -> None:
        self.batch_at, self.recipe, self.accelerator, self.device = batch_at, recipe, accelerator, accelerator.device
        self.objective: nn.Module = _Objective(model, loss_of, accelerator).to(self.device).train()
        self.objective.zero_grad()
        if accelerator.num_processes > 1:
            # find_unused_parameters also stops DDP from rebuilding its buckets, which would reorder the sums.
            self.objective = DistributedDataParallel(self.objective, find_unused_parameters=True)
        self.optimizer = recipe.create_optimizer(model)
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=accelerator.mixed_precision == "fp16")

    def run_step(self, step: int, seed: int) -> Tensor:
        """Update the weights, with no host synchronization. Returns the sum of the processes' weighted losses."""
        rank, process_count = self.accelerator.process_index, self.accelerator.num_processes
        seed += step * (process_count + 1)
        self._seed_generators(seed)  # The same in all processes, in case `batch_at` draws random numbers.
        batch, weight = shard_batch(self.batch_at(step), rank, process_count)
        self._seed_generators(seed + 1 + rank)
        loss = self.objective(tree_map(self._move_to_device, batch)) * weight
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.parameters, self.recipe.max_grad_norm)
        factor = self.recipe.compute_rate_factor(step)
        for group, peak_rate in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak_rate * factor
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for parameter in self.parameters:
            parameter.grad = None
        loss = loss.detach()
        if process_count > 1:
            dist.all_reduce(loss)
        return loss

    def broadcast_buffers(self) -> None:
        """Give all processes the main process's running statistics, which are those in the checkpoint."""
        if self.accelerator.num_processes > 1:
            for buffer in self.objective.buffers():
                buffer.copy_(run_on_main_process(self.accelerator, buffer.cpu))

    def _move_to_device(self, value: object) -> object:
        """Tensors are copied asynchronously. Any other object with a `to` method is moved by that method."""
        if isinstance(value, Tensor):
            return copy_to_device(value, self.device)
        return value.to(self.device) if hasattr(value, "to") else value

    def _seed_generators(self, seed: int) -> None:
        # torch.manual_seed would also seed every unused device type, which is slow.
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)


def _upcast_half(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _load_state(path: Path | None, initial_state: Checkpoint, accelerator: Accelerator) -> Checkpoint:
    """Return the checkpoint at `path` if there is one, and otherwise `initial_state`."""
    if path is None:
        return initial_state
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        return initial_state
    stored_state = Checkpoint.from_file(path)
    old, new = ({**state.recipe, "precision": state.precision} for state in (stored_state, initial_state))
    if changes := describe_changes(old, new):
        raise UsageError(f"The checkpoint {path} was written with other settings: {changes}.")
    stored_state.check_launch(path, accelerator)
    return stored_state


def _find_non_finite_tensor(model: nn.Module) -> str | None:
    """Buffers are checked only for NaN, since a mask may hold infinities."""
    weights = [name for name, value in model.named_parameters() if not value.isfinite().all()]
    buffers = [name for name, value in model.named_buffers() if value.isnan().any()]
    return next(iter(weights + buffers), None)


def _create_divergence_error(cause: str) -> Diverged:
    return Diverged(f"Training diverged: {cause}. Try a lower learning rate.")
