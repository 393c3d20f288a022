"""JSON records stored beside weights: in safetensors metadata, or as a tensor of a state dict (docs/formats.md)."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.files import read_consistently, replace_file

EXTRA_STATE_KEY = "_extra_state"
"""The state dict key under which PyTorch stores a module's `get_extra_state()`."""


def write_record_file(path: str | Path, key: str, record: str, tensors: Mapping[str, Tensor]) -> None:
    """Atomically write a safetensors file whose only metadata entry is `record`, under `key`.

    safetensors orders metadata keys at random, so a single key is what makes equal models give equal files.
    """
    # safetensors rejects tensors that share storage, as tied weights do.
    copies = {name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()}
    try:
        replace_file(Path(path), save(copies, metadata={key: record}))
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error}") from error


def read_record_file(path: str | Path, key: str) -> tuple[str, dict[str, Tensor]]:
    """Return the record under `key`, and the tensors, which are memory-mapped: clone those that you will modify.

    Raises:
        KeyError: if the metadata lacks `key`.
        OSError, SafetensorError: if the file is unreadable or corrupt.
    """

    def read_once(path: Path) -> tuple[str, dict[str, Tensor]]:
        with safe_open(path, framework="pt") as file:
            return (file.metadata() or {})[key], {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    return read_consistently(Path(path), read_once)


def is_record_file(path: str | Path, key: str) -> bool:
    """Whether `path` is a safetensors file whose metadata has `key`."""
    try:
        with safe_open(path, framework="pt") as file:
            return key in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def text_to_tensor(text: str) -> Tensor:
    """UTF-8 bytes as uint8 (N,) on the CPU. For `get_extra_state`, since safetensors stores only tensors."""
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def tensor_to_text(tensor: Tensor) -> str:
    """The inverse of `text_to_tensor`."""
    return bytes(tensor.flatten().tolist()).decode()
