"""The training checkpoint: a safetensors file with the training's progress in its metadata (docs/experiments.md)."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.optim import Optimizer

from tokenmixers.errors import UsageError
from tokenmixers.experiments.config_diff import describe_changes
from tokenmixers.experiments.recipe import migrate_optimizer_names
from tokenmixers.experiments.results import JsonObject
from tokenmixers.experiments.training.distributed import Accelerator
from tokenmixers.state_dicts import match_keys
from tokenmixers.utils.records import read_record_file, write_record_file

VERSION = 2
METADATA_KEY = "tokenmixers.training"


@dataclass
class Checkpoint:
    recipe: JsonObject
    precision: str
    launch: JsonObject  # `describe_launch`
    seed: int  # from which each step's seed is derived
    seconds: float = 0.0
    scaler: JsonObject = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)  # one for each step done
    tensors: dict[str, Tensor] = field(default_factory=dict)  # model.NAME and optimizer.INDEX.NAME

    @property
    def is_finished(self) -> bool:
        return len(self.losses) == self.recipe["steps"]

    def write_file(self, path: Path, model: nn.Module, optimizer: Optimizer) -> None:
        tensors = {f"model.{name}": value for name, value in model.state_dict().items()}
        if not self.is_finished:
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer.{index}.{name}": value for name, value in state.items()}
        tensors["losses"] = torch.tensor(self.losses, dtype=torch.float64)
        fields = {name: value for name, value in vars(self).items() if name not in ("losses", "tensors")}
        write_record_file(path, METADATA_KEY, json.dumps({"version": VERSION, **fields}), tensors)

    @classmethod
    def from_file(cls, path: Path, with_tensors: bool = True) -> Self:
        try:
            record, tensors = read_record_file(path, METADATA_KEY)
            fields = json.loads(record)
            if (version := fields.pop("version")) in range(1, VERSION + 1):
                fields = migrate_optimizer_names(fields) if version == 1 else fields
                losses = tensors.pop("losses").flatten().tolist()
                copies = {name: tensor.clone() for name, tensor in tensors.items() if with_tensors}
                return cls(**fields, losses=losses, tensors=copies)
        except (OSError, SafetensorError, KeyError, ValueError, TypeError) as error:
            raise UsageError(f"Cannot read the checkpoint {path} ({error}). Remove it to restart.") from error
        raise UsageError(
            f"{path} has format version {version} and this release reads 1 to {VERSION}: upgrade tokenmixers."
        )

    def check_launch(self, path: Path, accelerator: Accelerator) -> None:
        """Reject a process count or device type that would change the remaining steps' rounding or random numbers."""
        if not self.is_finished and (changes := describe_changes(self.launch, describe_launch(accelerator))):
            raise UsageError(
                f"{path} is of an unfinished training, and {changes}. Launch as before, or remove it to restart."
            )

    def restore_tensors(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Move the tensors into the model and its optimizer."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        weights: dict[str, Tensor] = {}
        states: dict[int, dict[str, Tensor]] = {}
        for key, tensor in self.tensors.items():
            owner, name = key.split(".", 1)
            if owner == "model":
                weights[name] = tensor
                continue
            index, name = name.split(".", 1)
            parameter = parameters[int(index)]
            if tensor.shape == parameter.shape:  # Fused optimizers assume that a state has its parameter's strides.
                tensor = torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)
            elif (name, tensor.shape) != ("step", ()):  # They would access a smaller state out of bounds.
                raise RuntimeError(f"{key} has shape {tuple(tensor.shape)}, expected {tuple(parameter.shape)}.")
            states.setdefault(int(index), {})[name] = tensor
        model.load_state_dict(match_keys(weights, model))
        optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
        self.tensors = {}


def describe_launch(accelerator: Accelerator) -> JsonObject:
    return {"processes": accelerator.num_processes, "device": accelerator.device.type}
