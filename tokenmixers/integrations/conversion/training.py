"""The two-stage training loop of a conversion, and the copies of the models that it runs on."""

import copy
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_bool, require_int, require_positive
from tokenmixers.ops.tensors import get_compute_dtype
from tokenmixers.utils.devices import get_read_interval

StepCallback = Callable[[str, int, float], object]
Losses = Generator[Tensor, None, None]
"""The scalar loss of each batch. A generator may hold hooks on the models until it is closed."""

_WARMUP_STEPS, _DECAY_FRACTION = 5, 0.7


class ConversionStage(NamedTuple):
    name: str
    steps: int
    create_optimizer: Callable[[], torch.optim.Optimizer]
    losses: Losses


@dataclass(frozen=True)
class ConversionTrainer:
    """Runs the stages of a conversion. The attributes are arguments of `convert_mixers`."""

    bfloat16: bool
    on_step: StepCallback | None

    def __post_init__(self) -> None:
        require_bool(bfloat16=self.bfloat16)
        if self.on_step is not None and not callable(self.on_step):
            raise UsageError(f"on_step must be a function of the stage, the step and the loss, got {self.on_step!r}.")

    def enter_autocast(self, device: torch.device) -> torch.autocast:
        # Inside a caller's autocast region, the weight cache would return the first step's weights in every step.
        return torch.autocast(device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False)

    def train_mixers(
        self,
        trained: nn.Module,
        returned: nn.Module,
        stages: Iterable[ConversionStage],
        compute_error: Callable[[], Tensor],
    ) -> None:
        """Train the parameters of `trained`, and load those with the lowest `compute_error()` into `returned`."""
        device = next(trained.parameters(), torch.empty(0)).device

        def evaluate_mixers() -> Tensor:
            with torch.no_grad(), self.enter_autocast(device):
                return compute_error()

        min_error = evaluate_mixers().nan_to_num(math.inf)
        returned.load_state_dict(trained.state_dict())
        for stage in stages:
            if not stage.steps:
                continue
            if all(parameter.dim() < 2 for parameter in trained.parameters()):
                raise UsageError("The new mixers have no matrices to train. Use swap_mixers.")
            self._train_stage(stage, device)
            error = evaluate_mixers()
            _validate_losses([error], stage, stage.steps)
            if error < min_error:  # Training can only degrade a mixer that is exact after `copy_projections`.
                min_error = error
                returned.load_state_dict(trained.state_dict())

    def _train_stage(self, stage: ConversionStage, device: torch.device) -> None:
        from rich.progress import track  # Imported here, so that `import tokenmixers` does not load rich.

        from tokenmixers.console import create_console

        optimizer = stage.create_optimizer()
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / _WARMUP_STEPS, 1, (1 - step / stage.steps) / _DECAY_FRACTION)
        )
        console = create_console(stderr=True)
        is_quiet = self.on_step is not None or not console.is_terminal
        steps = track(range(1, stage.steps + 1), f"Matching the {stage.name}", console=console, disable=is_quiet)
        unread_losses = []
        with closing(stage.losses):
            for step in steps:
                with self.enter_autocast(device):
                    loss = next(stage.losses)
                unread_losses.append(loss.detach())
                if self.on_step is not None or step % get_read_interval(device) == 0 or step == stage.steps:
                    _validate_losses(unread_losses, stage, step)
                    unread_losses.clear()
                with torch.autocast(device.type, enabled=False):  # The caller may be in an autocast region.
                    loss.backward()
                with self.enter_autocast(device):  # bfloat16 is precise enough for the optimizer's matrix products.
                    optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                if self.on_step is not None:
                    self.on_step(stage.name, step, loss.item())


def validate_conversion(
    model: nn.Module, site_steps: int, model_steps: int, learning_rate_scale: float, options: dict[str, Any]
) -> None:
    require_int(0, site_steps=site_steps, model_steps=model_steps)
    require_positive(learning_rate_scale=learning_rate_scale)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UsageError("model has parameters on the meta device, so its features cannot be computed.")
    if "dry_run" in options:
        raise UsageError("convert_mixers has no dry run. Pass dry_run=True to swap_mixers to see the plan.")


@contextmanager
def translate_forward_error(description: str) -> Iterator[None]:
    """Convert a model's failure on the user's data to a UsageError. `description` names that data."""
    try:
        yield
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        raise UsageError(f"The model does not run on {description}: {error}") from error


def create_training_copy(model: nn.Module, trained_paths: Iterable[str] = ()) -> Any:
    """A copy in evaluation mode and at least float32, in which only the modules at `trained_paths` are trainable.

    Frozen parameters share their memory with `model`, unless they need a cast.
    """
    dtype = get_compute_dtype(next(model.parameters()).dtype)
    trained = {parameter for path in trained_paths for parameter in model.get_submodule(path).parameters()}
    parameters: dict[int, Any] = {}
    for parameter in model.parameters():
        needs_copy = parameter in trained or parameter.is_inference()  # Autograd cannot save an inference tensor.
        parameters[id(parameter)] = nn.Parameter(parameter.detach().to(dtype, copy=needs_copy), parameter in trained)
    training_copy = copy.deepcopy(model, parameters).to(dtype).eval()
    for module in training_copy.modules():
        if getattr(module, "grad_checkpointing", False):  # Recomputation would run the loss hooks twice.
            vars(module)["grad_checkpointing"] = False
    return training_copy


def _validate_losses(step_losses: list[Tensor], stage: ConversionStage, last_step: int) -> None:
    for step, loss in enumerate(torch.stack(step_losses).tolist(), last_step + 1 - len(step_losses)):
        if not math.isfinite(loss):
            raise UsageError(
                f"The conversion diverged at step {step} of the {stage.name!r} stage. Try a lower learning_rate_scale."
            )
