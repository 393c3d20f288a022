"""The contract's rule for ONNX: exported graphs match PyTorch in onnxruntime, on other inputs than their examples."""

import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from tokenmixers.contract.mixer_under_test import PREFIXED_GRID, MixerUnderTest, assert_true
from tokenmixers.mixers import Mixer, MixerStack
from tokenmixers.mixers.context import State
from tokenmixers.utils.torch_private import tree_leaves, tree_map

TOLERANCE = 1e-4
"""Absolute, or relative to the largest value if that exceeds 1."""


def find_onnx_skip_reason() -> str | None:
    """Why the rule cannot run in this environment, or None if it can."""
    missing = [name for name in ("onnxruntime", "onnxscript") if importlib.util.find_spec(name) is None]
    return f'needs {" and ".join(missing)}: pip install "tokenmixers[onnx]"' if missing else None


class _ModelCall(nn.Module):
    """`function`, which calls `model`, as a module. A tuple of arguments keeps a trailing dict from becoming kwargs."""

    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, arguments: tuple[Any, ...]) -> Any:
        return self.function(*arguments)


class OnnxSession:
    """`function`, which calls `model`, exported on the arguments `example` and loaded in onnxruntime."""

    def __init__(self, model: nn.Module, function: Callable[..., Any], example: tuple[Any, ...], axes: Any) -> None:
        import onnxruntime

        with warnings.catch_warnings(action="ignore"):
            module = _ModelCall(model, function).eval()
            program = torch.onnx.export(module, (example,), dynamic_shapes=(axes,), verbose=False)
        assert program is not None
        self.function, self.graph = function, program.model.graph
        self.runtime = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    @torch.no_grad()
    def check_outputs(self, arguments: tuple[Any, ...], description: str) -> Any:
        """Compare onnxruntime with `function` on `arguments`. Return its outputs, nested as in PyTorch."""
        inputs = zip(self.runtime.get_inputs(), tree_leaves(arguments), strict=True)
        outputs = iter(self.runtime.run(None, {node.name: x.numpy() for node, x in inputs}))

        def check_output(expected: Tensor) -> Tensor:
            actual, message = torch.from_numpy(next(outputs)), f"onnxruntime differs from PyTorch {description}"
            assert_true(actual.shape == expected.shape, f"{message} (shape {actual.shape}, expected {expected.shape})")
            if expected.numel():
                error, scale = (float(x.abs().max()) for x in (actual.double() - expected.double(), expected.double()))
                assert_true(error <= TOLERANCE * max(scale, 1), f"{message} (maximum error {error:.2g})")
            return actual

        return tree_map(check_output, self.function(*arguments))


def sample_arguments(batch_size: int, length: int, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Random tokens (B, T, dim), a mask and `seq_idx`."""
    mask, is_start = torch.rand(2, batch_size, length) < torch.tensor([0.75, 0.2])[:, None, None]
    return torch.randn(batch_size, length, dim), mask.clone(), is_start.cumsum(1)


def check_forward_export(
    model: Mixer | MixerStack, function: Callable[..., Any], length: int, has_grid: bool = False
) -> OnnxSession:
    """Export `function(x, mask, seq_idx)` with a dynamic batch size, and a dynamic length if possible."""
    axes = ({0: Dim.DYNAMIC, 1: Dim.STATIC if has_grid else Dim.AUTO},) * 3
    session = OnnxSession(model, function, sample_arguments(2, length, model.dim), axes)
    is_fixed = any(isinstance(node.shape[1], int) for node in session.runtime.get_inputs())
    for batch_size, token_count in [(1, length), (5, length)] if is_fixed else [(1, 71), (5, length), (3, 2)]:
        arguments = sample_arguments(batch_size, token_count, model.dim)
        session.check_outputs(arguments, f"with B={batch_size} and T={token_count}")
    return session


@torch.no_grad()
def check_step_export(model: Mixer | MixerStack, step_count: int = 20) -> None:
    """Export one streaming step, and run it on its own states from the state after one padding token."""

    def create_arguments(batch_size: int, past_length: int) -> tuple[Tensor, Tensor, State]:
        x, mask, _ = sample_arguments(batch_size, past_length, model.dim)
        return *sample_arguments(batch_size, 1, model.dim)[:2], model.stream(x, mask=torch.zeros_like(mask))[1]

    def find_dynamic_axes(first: Tensor, second: Tensor) -> dict[int, Any]:
        return {axis: Dim.DYNAMIC for axis in range(first.dim()) if first.shape[axis] != second.shape[axis]}

    example, (*_, state) = create_arguments(2, 3), (other := create_arguments(3, 1))
    axes = tree_map(find_dynamic_axes, example, other)
    session = OnnxSession(model, lambda x, mask, state: model.stream(x, state, mask=mask), example, axes)
    for index in range(step_count):
        _, state = session.check_outputs((*sample_arguments(3, 1, model.dim)[:2], state), f"in streaming step {index}")


def check_onnx_export(case: MixerUnderTest) -> None:
    mixer = case.create_perturbed_mixer().cpu()

    def mix_sequences(x: Tensor, mask: Tensor, seq_idx: Tensor) -> list[Tensor]:
        packed = [mixer(x, mask=mask, seq_idx=seq_idx)] if mixer.capabilities.packs else []
        return [mixer(x), mixer(x, mask=mask, num_prefix=1), *packed]

    check_forward_export(mixer, mix_sequences, 9)
    if mixer.capabilities.uses_grid:
        grid = PREFIXED_GRID
        check_forward_export(mixer, lambda x, mask, _: mixer(x, mask, **grid.kwargs), grid.length, has_grid=True)
    if case.can_stream:
        check_step_export(mixer)
