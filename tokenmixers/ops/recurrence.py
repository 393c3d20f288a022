"""The loop over tokens in the definition of a scan. ONNX export records it as one `Scan` node, for any length."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops.backends import is_dynamic_in_onnx, is_exporting_onnx
from tokenmixers.utils.torch_private import record_scan, tree_flatten, tree_leaves, tree_map, tree_unflatten

StepFunction = Callable[..., tuple[Any, Any]]
"""Maps (state, *token, *constants) to (output, next state). Each of those is a tensor or a tuple of tensors."""


def run_recurrence(
    step: StepFunction,
    state: Any,
    tokens: Sequence[Tensor | None],
    constants: Sequence[Tensor | None] = (),
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Call `step` on each token. Return its outputs, stacked on axis 1 in the order of `tokens`, and the final state.

    Args:
        step: It must get every tensor that it uses as an argument, and must preserve the state's shapes and dtypes.
        state: The initial state.
        tokens: Tensors (B, T, ...), of which `step` gets the slices (B, ...). None is passed on as None.
        constants: The tensors that `step` gets unchanged, such as weights.
        reverse: Whether to start from the last token.
    """
    if reverse:
        outputs, state = run_recurrence(step, state, [None if x is None else x.flip(1) for x in tokens], constants)
        return tree_map(lambda y: y.flip(1), outputs), state
    length = next(x for x in tokens if x is not None).shape[1]
    if is_exporting_onnx() and (is_dynamic_in_onnx(length) or length > 1):  # A streaming step needs no loop.
        return _record_recurrence(step, state, tokens, constants)
    outputs = []
    for token in zip(*(x.unbind(1) for x in tokens if x is not None), strict=True):
        output, state = step(state, *_replace_tensors(tokens, token), *constants)
        outputs.append(output)
    if isinstance(outputs[0], Tensor):
        return torch.stack(outputs, dim=1), state
    return tuple(torch.stack(parts, dim=1) for parts in zip(*outputs, strict=True)), state


def compute_running_max(x: Tensor) -> Tensor:
    """`x.cummax(1).values`, which ONNX lacks."""
    if not is_exporting_onnx():
        return x.cummax(1).values
    return run_recurrence(lambda maximum, x_t: (maximum.maximum(x_t),) * 2, x[:, 0], [x])[0]


def _replace_tensors(values: Sequence[Tensor | None], replacements: Sequence[Tensor]) -> list[Tensor | None]:
    remaining = iter(replacements)
    return [None if x is None else next(remaining) for x in values]


def _record_recurrence(
    step: StepFunction, state: Any, tokens: Sequence[Tensor | None], constants: Sequence[Tensor | None]
) -> tuple[Any, Any]:
    """`run_recurrence` as PyTorch's scan operator, which takes flat lists of tensors, with the tokens on axis 0."""
    initial, state_structure = tree_flatten(state)
    count, output_structure = len(initial), None

    def run_flat_step(*tensors: Tensor) -> list[Tensor]:
        nonlocal output_structure
        arguments = _replace_tensors([*tokens, *constants], tensors[count:])
        output, next_state = step(tree_unflatten(tensors[:count], state_structure), *arguments)
        outputs, output_structure = tree_flatten(output)
        return [x.clone() for x in (*tree_leaves(next_state), *outputs)]  # The operator forbids aliases.

    # Without `detach`, the operator would also trace a backward pass.
    results = record_scan(
        run_flat_step,
        [x.detach().clone() for x in initial],
        [x.detach().transpose(0, 1).clone() for x in tokens if x is not None],
        tuple(x.detach() for x in constants if x is not None),
    )
    assert output_structure is not None
    outputs = tree_unflatten([y.transpose(0, 1) for y in results[count:]], output_structure)
    return outputs, tree_unflatten(results[:count], state_structure)
