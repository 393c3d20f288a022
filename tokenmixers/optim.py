"""Muon for a model's matrices and AdamW for its other parameters, as one optimizer.

torch.optim.Muon accepts only 2-D parameters, and orthogonalizes them one at a time, which is slow for small models.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from tokenmixers.mixers.base import Mixer
from tokenmixers.utils.devices import copy_to_device

MOMENTUM = 0.9
# Five Newton-Schulz iterations with these coefficients bring every singular value close to 1 (Jordan et al. 2024).
_COEFFICIENTS, _ITERATION_COUNT = (3.4445, -4.7750, 2.0315), 5
# AdamW's updates have about this RMS. Matching it lets both share a learning rate (arXiv 2502.16982).
_UPDATE_RMS = 0.2
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class MatrixLayout(NamedTuple):
    """Converts a tensor with a parameter's shape to a stack of matrices (N, rows, columns), and back."""

    unpack: Callable[[Tensor], Tensor]
    pack: Callable[[Tensor], Tensor]


def find_matrices(model: nn.Module, linear_only: bool = False) -> dict[Tensor, MatrixLayout]:
    """Return the parameters that Muon orthogonalizes, by the rule in the docstring of `Muon`."""
    mixers = [] if linear_only else [module for module in model.modules() if isinstance(module, Mixer)]
    mixer_modules = {module for mixer in mixers for module in mixer.modules() if not isinstance(module, nn.Embedding)}
    layouts: dict[Tensor, MatrixLayout] = {}
    for module in model.modules():
        if module in mixer_modules:
            for name, parameter in module.named_parameters(recurse=False):
                if name == "weight" and hasattr(module, "unpack_matrices"):
                    layouts[parameter] = MatrixLayout(module.unpack_matrices, module.pack_matrices)  # type: ignore[arg-type]
                elif sum(size > 1 for size in parameter.shape) > 1:
                    layouts[parameter] = _create_dense_layout(parameter.shape, isinstance(module, _CONVOLUTIONS))
        if isinstance(module, nn.Linear):
            layouts[module.weight] = _create_dense_layout(module.weight.shape, is_convolution=False)
    return layouts


def _create_dense_layout(shape: torch.Size, is_convolution: bool) -> MatrixLayout:
    sizes = shape if len(shape) == 2 else [size for size in shape if size > 1]
    stack_shape = (1, sizes[0], -1) if is_convolution else (-1, *sizes[-2:])
    return MatrixLayout(partial(torch.reshape, shape=stack_shape), partial(torch.reshape, shape=shape))


def create_parameter_groups(model: nn.Module, weight_decay: float, linear_only: bool = True) -> list[dict[str, Any]]:
    """Group the trainable parameters: matrices with weight decay, matrices without, and the rest, also without.

    The key `linear` marks the groups of matrices. Empty groups are omitted.
    """
    matrices = find_matrices(model, linear_only)
    undecayed = {
        parameter
        for mixer in model.modules()
        if isinstance(mixer, Mixer) and not linear_only
        for name, parameter in mixer.named_parameters()
        if name in getattr(mixer, "no_weight_decay", set)()
    }
    groups: list[dict[str, Any]] = [
        {"params": [], "linear": True, "weight_decay": weight_decay},
        {"params": [], "linear": True, "weight_decay": 0.0},
        {"params": [], "linear": False, "weight_decay": 0.0},
    ]
    for parameter in model.parameters():
        if parameter.requires_grad:
            groups[int(parameter in undecayed) if parameter in matrices else -1]["params"].append(parameter)
    return [group for group in groups if group["params"]]


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) for a model's matrices, and AdamW for its other trainable parameters.

    The matrices are the weights of all `nn.Linear` layers, and every parameter inside a `Mixer` that has two or more
    axes longer than 1, except embedding tables. Leading axes index a stack of matrices, and a convolution's weight is
    one matrix with a row for each output channel. A module whose `weight` has another layout defines
    `unpack_matrices(tensor)`, which returns (N, rows, columns), and its inverse `pack_matrices(matrices)`.

    A step makes no host synchronization, under `GradScaler` too, and can be captured in a CUDA graph.

    Args:
        model: The model whose trainable parameters are optimized.
        lr: To change it between replays of a CUDA graph, pass a scalar tensor on the device and update it in place.
        betas: For AdamW only.
        weight_decay: For the matrices only, except those that a mixer lists in `no_weight_decay()`.
        linear_only: Orthogonalize only the weights of `nn.Linear` layers.
    """

    # `GradScaler` then sets the attributes `grad_scale` and `found_inf` for each step, and reads neither on the host.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.95),
        weight_decay: float = 0.0,
        linear_only: bool = False,
    ) -> None:
        super().__init__(create_parameter_groups(model, weight_decay, linear_only), {"lr": lr, "betas": betas})
        self._layouts = find_matrices(model, linear_only)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_layouts": self._layouts}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            (self._step_muon if group["linear"] else self._step_adamw)(parameters, group)

    def _step_muon(self, weights: list[Any], group: dict[str, Any]) -> None:
        by_shape, grad_scale = defaultdict(list), getattr(self, "grad_scale", None)
        for weight in weights:
            gradient = weight.grad if grad_scale is None else weight.grad.div_(grad_scale)
            momentum = self._get_state(weight, "momentum")
            momentum.lerp_(self._replace_on_overflow(gradient, momentum), 1 - MOMENTUM)
            layout = self._layouts.get(weight) or _create_dense_layout(weight.shape, is_convolution=False)
            directions = layout.unpack(gradient.lerp(momentum, MOMENTUM))
            is_tall = directions.shape[1] > directions.shape[2]
            directions = directions.mT if is_tall else directions
            by_shape[directions.shape[1:]].append((weight, layout, is_tall, directions))
        lr, weight_decay = group["lr"], group["weight_decay"]
        decay_factor = self._replace_on_overflow(1 - lr * weight_decay, 1.0)
        for (_, column_count), entries in by_shape.items():
            stacks = [directions for *_, directions in entries]
            updates = self._replace_on_overflow(_orthogonalize(torch.cat(stacks)), 0.0).split(list(map(len, stacks)))
            step_size = -lr * _UPDATE_RMS * column_count**0.5
            for (weight, layout, is_tall, _), matrices in zip(entries, updates, strict=True):
                update = layout.pack(matrices.mT if is_tall else matrices)
                if weight_decay:
                    weight.mul_(decay_factor)
                if isinstance(step_size, Tensor):  # As `alpha`, it would be read on the host.
                    weight.add_(update * step_size)
                else:
                    weight.add_(update, alpha=step_size)

    def _step_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            state = self.state[parameter]
            if "step" not in state:
                state["step"] = parameter.new_zeros((), dtype=torch.float32)
            # `load_state_dict` leaves the step count on the CPU, and the fused kernel needs it on the device.
            state["step"] = copy_to_device(state["step"], parameter.device)
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            [self._get_state(parameter, "exp_avg") for parameter in parameters],
            [self._get_state(parameter, "exp_avg_sq") for parameter in parameters],
            [],
            [self.state[parameter]["step"] for parameter in parameters],
            fused=True,
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=getattr(self, "found_inf", None),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _replace_on_overflow(self, value: Any, replacement: Any) -> Any:
        """`value`, or `replacement` in a step that is skipped because `GradScaler` found a non-finite gradient."""
        found_inf = getattr(self, "found_inf", None)
        return value if found_inf is None else torch.where(found_inf > 0, replacement, value)

    def _get_state(self, parameter: Tensor, name: str) -> Tensor:
        """The named tensor of a parameter's state, which starts at zero."""
        state = self.state[parameter]
        if name not in state:
            state[name] = torch.zeros_like(parameter)
        return state[name]


def _orthogonalize(x: Tensor) -> Tensor:
    """Matrices (N, rows, columns), rows <= columns, with their singular values brought close to 1."""
    linear, cubic, quintic = _COEFFICIENTS
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(_ITERATION_COUNT):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
