"""Text files as one sequence of byte tokens, which is kept on disk so that memory does not grow with it."""

import glob
import hashlib
import string
import weakref
from collections.abc import Iterable, Iterator, Sequence
from io import TextIOWrapper
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.experiments.results import JsonObject

VOCABULARY_SIZE = 256
SEPARATOR = 0xFF  # It precedes each file and pads the last window. Valid UTF-8 never contains this byte.
CHUNK_SIZE = 1 << 20
PASSAGE_COUNT, PASSAGE_LENGTH = 16, 256
_WHITESPACE = string.whitespace.encode()


class Corpus:
    """The concatenation of text files, each preceded by `SEPARATOR`, in an anonymous temporary file.

    Attributes:
        byte_count: The size of the text, without separators.
        target_count: The number of tokens after the first separator.
        paths_by_digest: A path for each distinct file content, by a digest that ignores whitespace.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._file = TemporaryFile()  # noqa: SIM115 (The finalizer closes it.)
        weakref.finalize(self, self._file.close)
        self._hash = hashlib.sha256()
        self.byte_count = self.file_count = 0
        self.paths_by_digest: dict[bytes, Path] = {}
        for path in list_text_files(paths):
            self._append_file(path)
        if not self.byte_count:
            raise UsageError(f"There is no text in {', '.join(map(str, paths))}.")
        self.target_count = self.byte_count + self.file_count - 1

    def get_metadata(self) -> JsonObject:
        """Return the sizes and a fingerprint, which do not depend on the files' location."""
        return {"files": self.file_count, "bytes": self.byte_count, "sha256": self._hash.hexdigest()}

    def read_bytes(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(count)

    def read_windows(self, starts: Iterable[int], length: int) -> Tensor:
        """Return int64 tokens (N, length + 1). The inputs are `[:, :-1]`, and their targets `[:, 1:]`."""
        rows = (self.read_bytes(start, length + 1).ljust(length + 1, bytes([SEPARATOR])) for start in starts)
        return torch.frombuffer(bytearray().join(rows), dtype=torch.uint8).view(-1, length + 1).long()

    def sample_windows(self, count: int, length: int, seed: int, step: int) -> Tensor:
        """Return windows at uniformly random offsets, which depend only on the arguments."""
        starts = np.random.default_rng([seed, step]).integers(self.target_count - length + 1, size=count)
        return self.read_windows(starts.tolist(), length)

    def list_spaced_starts(self, max_count: int, length: int) -> list[int]:
        """Return the offsets of up to `max_count` evenly spaced windows that do not overlap, and of at least one."""
        count = max(1, min(max_count, self.target_count // length))
        return [index * self.target_count // count for index in range(count)]

    def _append_file(self, path: Path) -> None:
        content_hash, is_blank = hashlib.sha256(), True
        for index, chunk in enumerate(read_text_chunks(path)):
            tokens = chunk if index else bytes([SEPARATOR]) + chunk
            self._file.write(tokens)
            self._hash.update(tokens)
            self.file_count += index == 0
            self.byte_count += len(chunk)
            content_hash.update(content := chunk.translate(None, _WHITESPACE))
            is_blank &= not content
        if not is_blank:
            self.paths_by_digest.setdefault(content_hash.digest(), path)


def list_text_files(paths: Sequence[Path]) -> list[Path]:
    """Expand directories recursively, in sorted order and without hidden entries. A file is listed only once."""
    files: dict[Path, Path] = {}
    for root in map(Path, paths):
        names = sorted(glob.glob("**", root_dir=root, recursive=True)) if root.is_dir() else [""]
        for path in (root / name for name in names):
            if path.is_file():
                files.setdefault(path.resolve(), path)
            elif not path.is_dir():
                raise UsageError(f"{path} does not exist, or is not a regular file or a directory.")
    return list(files.values())


def read_text_chunks(path: Path) -> Iterator[bytes]:
    """Yield the file's UTF-8 bytes, without a byte order mark and with every line ending as LF."""
    with path.open("rb") as buffer, TextIOWrapper(buffer, encoding="utf-8-sig") as file:
        try:
            while chunk := file.read(CHUNK_SIZE):
                yield chunk.encode()
        except UnicodeDecodeError as error:
            offset = buffer.tell() - len(error.object) + error.start
            raise UsageError(
                f"{path} is not UTF-8 text: {error.reason} (0x{error.object[error.start]:02x}) at byte offset "
                f"{offset}. Convert the file to UTF-8, or leave it out."
            ) from error


def require_disjoint_files(train: Corpus, test: Corpus) -> None:
    """Raise UsageError if a test file has the content of a training file, apart from whitespace."""
    for digest, path in test.paths_by_digest.items():
        if digest in train.paths_by_digest:
            raise UsageError(
                f"The test file {path} has the same text as the training file {train.paths_by_digest[digest]}. "
                "A file cannot be in both sets: remove it from --train or from --test."
            )


def count_shared_passages(train: Corpus, test: Corpus) -> tuple[int, int]:
    """Return how many of a sample of test passages occur in the training text, and the size of the sample."""
    starts = test.list_spaced_starts(PASSAGE_COUNT, PASSAGE_LENGTH)
    unmatched = passages = [test.read_bytes(start + 1, PASSAGE_LENGTH) for start in starts]
    for start in range(0, train.target_count, CHUNK_SIZE):
        chunk = train.read_bytes(start, CHUNK_SIZE + PASSAGE_LENGTH)
        unmatched = [passage for passage in unmatched if passage not in chunk]
    return len(passages) - len(unmatched), len(passages)
