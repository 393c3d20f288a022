"""A mixer's forward pass, streaming and compiled forward pass."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from interface_jobs import Job, label_sizes
from tokenmixers import Mixer, Site, mixer_factory
from tokenmixers.mixers import get_mixer_class

BATCH, DIM, STREAMED_TOKENS = 2, 96, 24
GRIDS = (6, 7), (19, 27), (61, 84)  # With a class token: 43, 514 and 5,125 tokens.


def create_inputs(name: str, causal: bool) -> Iterator[tuple[Callable[..., Job], Mixer, Tensor, Tensor, dict]]:
    """For each size: a job factory, the mixer, tokens, a mask with left and right padding, and the grid arguments."""
    capabilities = get_mixer_class(name).capabilities
    if not (capabilities.causal if causal else capabilities.bidirectional):
        return
    for size, grid in label_sizes(*GRIDS):
        length = 1 + grid[0] * grid[1]
        mixer = mixer_factory(name)(Site(DIM, causal, max_len=length))
        positions = torch.arange(length)
        mask = torch.stack([positions >= length // 5, positions < length - length // 7])
        create_job = partial(Job, name, size=size, input_description=f"{length} tokens")
        yield create_job, mixer, torch.randn(BATCH, length, DIM), mask, {"grid": grid, "num_prefix": 1}


@torch.enable_grad()
def run_training_step(mixer: Mixer, x: Tensor, mask: Tensor) -> None:
    mixer(x.detach().requires_grad_(), mask).sum().backward()
    mixer.zero_grad()


def create_forward_jobs(name: str) -> Iterator[Job]:
    for direction in ("causal", "bidirectional"):
        for create_job, mixer, x, mask, grid in create_inputs(name, direction == "causal"):
            yield create_job(direction, run=partial(mixer, x))
            yield create_job(f"{direction}, masked", run=partial(mixer, x, mask))
            yield create_job(f"{direction}, on a grid", run=partial(mixer, x, **grid))
            if mixer.causal:
                yield create_job("causal, masked, with backward", run=partial(run_training_step, mixer, x, mask))


def stream_last_tokens(mixer: Mixer, x: Tensor, state: Any, **grid: Any) -> None:
    for token in x[:, -STREAMED_TOKENS:].split(1, dim=1):
        _, state = mixer.stream(token, state, **grid)


def create_streaming_jobs(name: str) -> Iterator[Job]:
    if not get_mixer_class(name).capabilities.streams:
        return
    for create_job, mixer, x, mask, grid in create_inputs(name, causal=True):
        for suffix, prefill_options, step_options in (
            ("", {}, {}),
            (" after padding", {"mask": mask[:, :-STREAMED_TOKENS]}, {}),
            (" on a grid", grid, grid),
        ):
            state = mixer.stream(x[:, :-STREAMED_TOKENS], **prefill_options)[1]
            run = partial(stream_last_tokens, mixer, x, state, **step_options)
            yield create_job(f"stream {STREAMED_TOKENS} tokens{suffix}", run=run)
        prefix, suffix_tokens = x.tensor_split([x.shape[1] // 3], dim=1)
        run = partial(mixer.stream, suffix_tokens, mixer.stream(prefix)[1])
        yield create_job("stream the last two thirds", run=run)


def create_compiled_jobs(name: str, backend: str) -> Iterator[Job]:
    for create_job, mixer, x, _, _ in create_inputs(name, get_mixer_class(name).capabilities.causal):
        compiled = torch.compile(mixer, backend=backend, fullgraph=True, dynamic=True)
        yield create_job(backend, run=partial(compiled, x))
