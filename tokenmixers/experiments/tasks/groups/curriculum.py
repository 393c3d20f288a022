"""The length of the training words, and early stopping. The rule is the same for all mixers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tokenmixers.experiments.recipe import Recipe
from tokenmixers.experiments.tasks.groups.words import find_longest_prefix

VALIDATION_INTERVAL, WARMUP_STEPS = 25, 30
LEARNED_ACCURACY, STOP_ACCURACY = 0.5, 0.97  # validation accuracies
LENGTH_FACTOR = 1.25  # The training length is the next integer above this multiple of the longest learned length.
MIN_IMPROVEMENT = 0.1  # in the mean number of products that are correct before the first error
_STATE_KEYS = ("length", "steps_taken", "best", "waited", "mastered")


class RateStage(NamedTuple):
    rate: float  # These three are fractions of the settings' learning_rate, steps and patience.
    last_step: float
    patience: float


# A high rate finds the group's structure, and long words need the precision of a low one.
STAGES = (RateStage(1.0, 0.5, 1.0), RateStage(0.3, 0.85, 0.5), RateStage(0.06, 1.0, 0.5))


def compute_stage_ends(steps: int) -> list[int]:
    """Return the total step count at which each stage ends, unless it stops early."""
    return [round(stage.last_step * steps) for stage in STAGES]


@dataclass(frozen=True)
class ConstantRateRecipe(Recipe):
    """A warm-up and then a constant learning rate, since a stage may end at any step."""

    def compute_rate_factor(self, step: int) -> float:
        return min(1.0, (step + 1) / WARMUP_STEPS)


class Curriculum(nn.Module):
    """Grows words from `initial_length` to `max_length`, keeping them longer than those the model has learned."""

    def __init__(self, initial_length: int, max_length: int) -> None:
        super().__init__()
        self.max_length = max_length
        # This state is read before every step. As buffers it would move to the GPU, and each read would synchronize.
        self.length, self.best = torch.tensor(initial_length), torch.tensor(0.0)
        self.steps_taken = torch.tensor(0)  # in all stages
        self.waited, self.mastered = torch.tensor(0), torch.tensor(False)

    def should_continue(self, done_steps: int, patience: float, validate: Callable[[int], Tensor]) -> bool:
        """The `go_on` callback of a stage. `validate(length)` returns the validation prefix accuracy (length,)."""
        if done_steps == 0:
            self.waited.zero_()
        elif done_steps % VALIDATION_INTERVAL == 0 and not self._should_stop(patience):
            self._update_progress(validate(int(self.length)))
        if self._should_stop(patience):
            return False
        self.steps_taken += 1
        return True

    def _should_stop(self, patience: float) -> bool:
        return bool(self.mastered or self.waited >= patience)

    def _update_progress(self, accuracy: Tensor) -> None:
        learned_length = find_longest_prefix(accuracy, LEARNED_ACCURACY)
        self.length.clamp_(min=min(self.max_length, int(LENGTH_FACTOR * learned_length) + 1))
        self.mastered.fill_(find_longest_prefix(accuracy, STOP_ACCURACY) == self.max_length)
        self.waited += VALIDATION_INTERVAL
        if (score := float(accuracy.sum())) >= float(self.best) + MIN_IMPROVEMENT:
            self.best.fill_(score)
            self.waited.zero_()

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: getattr(self, name) for name in _STATE_KEYS})

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, metadata: object, strict: bool, missing_keys: list[str], *_: object
    ) -> None:
        for name in _STATE_KEYS:
            if prefix + name in state:
                getattr(self, name).copy_(state[prefix + name])
            else:
                missing_keys.append(prefix + name)
