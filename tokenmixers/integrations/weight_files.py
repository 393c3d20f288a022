"""The reader of third-party weight files, in PyTorch or safetensors format. It never executes code from a file."""

import pickle
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from tokenmixers.errors import UsageError
from tokenmixers.files import read_consistently
from tokenmixers.state_dicts import validate_declared_size

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
# The signatures of files that are commonly mistaken for weights, with their error messages.
_INVALID_SIGNATURES = {
    rb"\Z": "is empty",
    rb"(\xef\xbb\xbf)?version https://git-lfs": "is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": "is an HTML page. Download the raw file of weights",
    rb"GGUF|fmgg|lmgg": "is a ggml or GGUF file, which is not supported. Use the original .pth",
    rb"\x1f\x8b\x08": "is compressed with gzip. Unpack it first",
    rb"\x00{16}": "starts with zeros, as an unfinished download does",
}


def read_weight_file(path: Path) -> Any:
    """The contents of a safetensors or PyTorch file, detected by its signature. The tensors are memory-mapped."""
    return read_consistently(path, _read_by_signature)


def _read_by_signature(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            header = file.read(256)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    for pattern, problem in _INVALID_SIGNATURES.items():
        if re.match(pattern, header):
            raise UsageError(f"{path} {problem}.")
    if header[4:9] == b"\0\0\0\0{":  # The high bytes of the JSON header's length, and its first character.
        try:
            return load_file(path)
        except SafetensorError as error:
            raise UsageError(f"{path} is a truncated or damaged safetensors file: {error}") from error
    if header.startswith((_ZIP, _PICKLE)):
        return _read_torch_file(path, header.startswith(_ZIP))
    raise UsageError(f"{path} is neither a PyTorch nor a safetensors file. It starts with {header[:24]!r}.")


def _read_torch_file(path: Path, is_archive: bool) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive and _can_be_mapped(path))
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
            raise UsageError(
                f"{path} is a pickle with code in it ({code[1]}), which is never executed. Save only its state dict."
            ) from error
        raise UsageError(f"{path} is a truncated or damaged PyTorch file ({type(error).__name__}).") from error


def _can_be_mapped(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        records = archive.infolist()
    names = {record.filename.rpartition("/")[2] for record in records}
    if "data.pkl" not in names:
        raise UsageError(f"{path} is a zip archive, not a checkpoint. Unpack it first.")
    if "constants.pkl" in names:
        raise UsageError(f"{path} is a TorchScript program, not a state dict.")
    validate_archive_size(path)
    return all(record.compress_type == zipfile.ZIP_STORED for record in records)


def validate_archive_size(path: Path) -> None:
    """Raise UsageError for a zip archive that inflates to far more than its size. Any other path passes."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        validate_declared_size(sum(record.file_size for record in archive.infolist()), path.stat().st_size, path)


def verify_checksums(path: Path) -> None:
    """Raise UsageError if a .pth fails its CRC-32 checksums, which `torch.load` does not verify."""
    with path.open("rb") as file:
        if file.read(len(_ZIP)) != _ZIP:
            return
        try:
            with zipfile.ZipFile(file) as archive:
                for record in archive.infolist():
                    if record.CRC:  # `torch.save` can be configured to write no checksums.
                        with archive.open(record) as contents:
                            while contents.read(1 << 18):
                                pass
        except Exception as error:  # A damaged header can raise nearly anything.
            raise UsageError(f"{path} is damaged ({error}). Download or copy it again.") from error
