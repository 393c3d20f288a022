"""Records the loss and duration of training steps without synchronizing the host at each step."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmixers.experiments.training.checkpoint import Checkpoint
from tokenmixers.utils.devices import get_read_interval


class _UnreadStep(NamedTuple):
    loss: Tensor
    host_seconds: float
    events: list[torch.cuda.Event]  # On CUDA, the events recorded before and after the step.


class StepLog:
    """Appends to `state.losses` and `state.seconds`. The losses stay on the device until `read_losses`."""

    def __init__(self, state: Checkpoint, device: torch.device, process_count: int) -> None:
        self.state, self.device, self.process_count = state, device, process_count
        self.read_interval = get_read_interval(device)
        self.divergence: str | None = None  # Describes the first loss read that was not finite.
        self._unread: list[_UnreadStep] = []

    def record_step(self, step: Callable[[], Tensor]) -> None:
        """Call `step`, which returns the sum of all processes' losses."""
        start_seconds, start_events = time.perf_counter(), self._record_events()
        loss = step()
        if self.read_interval == 1:
            loss = loss.cpu()  # On an accelerator with no events, the host's clock must include the wait.
        events = start_events + self._record_events()
        self._unread.append(_UnreadStep(loss, time.perf_counter() - start_seconds, events))

    def estimate_seconds(self) -> float:
        """Return the duration of all steps so far, using the host's clock for the unread ones."""
        return self.state.seconds + sum(step.host_seconds for step in self._unread)

    def read_losses(self) -> None:
        """Wait for the device, and move the unread steps into `state`."""
        for loss, host_seconds, events in self._unread:
            self.state.losses.append(value := loss.item() / self.process_count)
            if not math.isfinite(value) and self.divergence is None:
                self.divergence = f"the loss is {value} at step {len(self.state.losses)}"
            # The host's clock would miss the kernels that still run while it is in a callback between steps.
            self.state.seconds += events[0].elapsed_time(events[1]) / 1000 if events else host_seconds
        self._unread.clear()

    def _record_events(self) -> list[torch.cuda.Event]:
        if self.device.type != "cuda":
            return []
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return [event]
