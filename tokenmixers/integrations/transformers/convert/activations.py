"""Records the inputs and outputs of the teacher's attention modules, and replays them from a cache of bounded size."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenmixers.integrations.transformers.adapter import TransformersSite


class SiteActivations(NamedTuple):
    """One call of an attention module. Each tensor is (B, T, C)."""

    inputs: tuple[Tensor, ...]
    """The hidden states, and then the residual if the module takes one."""
    output: Tensor


class _StopForward(Exception):
    """Ends a forward pass from a hook."""


SiteHook = Callable[[TransformersSite, SiteActivations, Callable[..., Tensor]], None]
"""Its last argument repeats the call on other inputs."""


@contextmanager
def attach_site_hook(model: nn.Module, sites: list[TransformersSite], hook: SiteHook) -> Iterator[None]:
    def call_hook(site: TransformersSite, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        def repeat_call(*inputs: Tensor) -> Tensor:  # `forward` runs no hooks.
            if args:
                return module.forward(*inputs, *args[len(inputs) :], **kwargs)[0]
            return module.forward(**kwargs | {"hidden_states": inputs[0]})[0]

        inputs = args[: (site.family.residual_index or 0) + 1] or (kwargs["hidden_states"],)
        hook(site, SiteActivations(inputs, output[0]), repeat_call)

    with ExitStack() as hooks:
        for site in sites:
            module = model.get_submodule(site.path)
            hooks.enter_context(module.register_forward_hook(partial(call_hook, site), with_kwargs=True))
        yield


def replay_activations(
    record_next_batch: Callable[[], list[SiteActivations]], steps: int, epochs: int, cache_bytes: int
) -> Iterator[list[SiteActivations]]:
    """One batch's activations for each of `steps`. Each batch is recorded once, and is yielded `epochs` times."""
    while steps > 0:
        cache: list[list[SiteActivations]] = []
        byte_count = 0
        while len(cache) * epochs < steps and (not cache or byte_count + byte_count // len(cache) <= cache_bytes):
            cache.append(record_next_batch())
            byte_count += sum(x.nbytes for inputs, output in cache[-1] for x in (*inputs, output))
            yield cache[-1]
        for _ in range(epochs - 1):
            yield from (cache[index] for index in torch.randperm(len(cache)).tolist())
        steps -= len(cache) * epochs


@torch.no_grad()
def record_activations(
    teacher: nn.Module, sites: list[TransformersSite], run_teacher: Callable[[], object]
) -> list[SiteActivations]:
    """The activations of each of `sites`. The layers after the last one do not run."""
    recorded = []

    def record_site(site: TransformersSite, activations: SiteActivations, _: object) -> None:
        recorded.append(copy_activations(activations))
        if site is sites[-1]:
            raise _StopForward

    with attach_site_hook(teacher, sites, record_site), suppress(_StopForward):
        run_teacher()
    return recorded


def copy_activations(activations: SiteActivations) -> SiteActivations:
    """A detached copy, since some blocks add their residual to the output in place."""
    return SiteActivations(tuple(x.detach().clone() for x in activations.inputs), activations.output.detach().clone())
