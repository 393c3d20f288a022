"""The probe: one forward pass on a zero image that records each site's inputs and outputs, without side effects."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, saved_tensors_hooks

from tokenmixers.errors import UsageError, require_int
from tokenmixers.integrations.timm.naflex import is_naflex_embedding
from tokenmixers.mixers.base import Grid
from tokenmixers.utils.torch_private import tree_leaves

InputSize = tuple[int, int, int] | None


@dataclass(frozen=True)
class SiteCall:
    x: Tensor | None  # On the meta device, as `y` is. None if the value was not a tensor.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    y: Tensor | None
    map_sizes: list[tuple[str, Grid]]  # The path and output size of each earlier convolution outside the sites.
    input_node: Node | None
    output_node: Node | None


@dataclass
class ProbeResult:
    calls: dict[str, list[SiteCall]] = field(default_factory=dict)  # By site path, in execution order.
    output_nodes: list[Node] = field(default_factory=list)

    def find_orphans(self, swapped_paths: Iterable[str]) -> set[Tensor]:
        """The parameters that lose their gradient if the sites at `swapped_paths` depend only on their input."""
        shortcuts = {call.output_node: call.input_node for path in swapped_paths for call in self.calls[path]}
        return find_used_parameters(self.output_nodes, {}) - find_used_parameters(self.output_nodes, shortcuts)


def find_used_parameters(outputs: Iterable[Node | None], shortcuts: dict[Node | None, Node | None]) -> set[Tensor]:
    """The leaves of an autograd graph, in which each key of `shortcuts` leads only to its value."""
    pending, visited = list(outputs), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            has_shortcut = shortcuts.get(node, node) is not node
            pending += [shortcuts[node]] if has_shortcut else [source for source, _ in node.next_functions]
    return {node.variable for node in visited if hasattr(node, "variable")}


def run_probe(model: nn.Module, entry_points: dict[str, tuple[nn.Module, str]], input_size: InputSize) -> ProbeResult:
    """`entry_points` maps each site's path to the module and the name of the method whose calls are recorded."""
    result, site_prefixes = ProbeResult(), tuple(f"{path}." for path in entry_points)
    map_sizes: list[tuple[str, Grid]] = []

    def record_map_size(path: str, _: nn.Module, __: Any, output: Tensor | tuple[Tensor, Grid]) -> None:
        map_sizes.append((path, tuple(output.shape[-2:] if isinstance(output, Tensor) else output[1])))

    def record_call(path: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else None
        input_node, y = getattr(x, "grad_fn", None), method(*args, **kwargs)
        output_node = getattr(y, "grad_fn", None)
        call = SiteCall(_to_meta(x), args[1:], kwargs, _to_meta(y), map_sizes.copy(), input_node, output_node)
        result.calls.setdefault(path, []).append(call)
        return y

    with ExitStack() as cleanup:
        for path, module in model.named_modules():
            has_grid = isinstance(module, nn.Conv2d) or is_naflex_embedding(module)
            if has_grid and not f"{path}.".startswith(site_prefixes):
                cleanup.enter_context(module.register_forward_hook(partial(record_map_size, path)))
            for flag in ("training", "grad_checkpointing"):  # Checkpointing could hide parts of the autograd graph.
                if vars(module).get(flag) is True:
                    vars(module)[flag] = False
                    cleanup.callback(vars(module).update, {flag: True})
        for path, (module, method) in entry_points.items():
            cleanup.enter_context(patch.object(module, method, partial(record_call, path, getattr(module, method))))
        output = _run_model(model, get_default_input_size(model) if input_size is None else input_size)
    result.output_nodes = [y.grad_fn for y in tree_leaves(output) if isinstance(y, Tensor) and y.grad_fn]
    return result


def get_default_input_size(model: nn.Module) -> tuple[int, ...]:
    """(C, H, W). The patch embedding and first convolution take precedence, since `pretrained_cfg` can be stale."""
    modules: list[Any] = list(model.modules())
    sizes = [module.img_size for module in modules if isinstance(getattr(module, "img_size", None), tuple)]
    sizes += [size for module in modules if (size := getattr(module, "_traits", {}).get("img_size"))]
    configs = [cfg for module in modules if "input_size" in (cfg := getattr(module, "pretrained_cfg", {}))]
    sizes += [cfg["input_size"][1:] for cfg in configs]
    channels = next((module.in_channels for module in modules if isinstance(module, nn.Conv2d)), 3)
    has_linear_embedding = (configs and not configs[0].get("first_conv")) or any(map(is_naflex_embedding, modules))
    if has_linear_embedding:
        channels = next((module.in_chans for module in modules if hasattr(module, "in_chans")), channels)
    return channels, *(sizes[0] if sizes else (224, 224))


def _to_meta(x: object) -> Tensor | None:
    return torch.empty(x.shape, device="meta") if isinstance(x, Tensor) else None


def _run_model(model: nn.Module, input_size: tuple[int, ...]) -> Any:
    """Build the autograd graph for `find_orphans`, without saving any tensor for a backward pass."""
    if not isinstance(input_size, tuple | list) or len(input_size) != 3:
        raise UsageError(f"input_size must be (channels, height, width), got {input_size!r}.")
    require_int(1, channels=input_size[0], height=input_size[1], width=input_size[2])
    parameter = next(model.parameters(), torch.empty(0))
    try:
        with (
            torch.inference_mode(parameter.is_inference()),
            torch.set_grad_enabled(not parameter.is_inference()),
            saved_tensors_hooks(lambda _: None, lambda _: parameter),
        ):
            return model(parameter.new_zeros(1, *input_size))
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise UsageError(
            f"The model does not run on an image of size {input_size} ({error}). "
            "Pass input_size=(channels, height, width)."
        ) from error
