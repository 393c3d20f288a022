"""Atomic writes that survive a kill, a power failure and concurrent writers, and reads that tolerate them."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

Result = TypeVar("Result")

STAGING_SUFFIX = ".tokenmixers-tmp"
"""Ends the name of the hidden directory in which one writer prepares its output."""


def replace_file(path: Path, data: bytes) -> None:
    """`write_atomically` for contents that are in memory."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


@contextmanager
def write_atomically(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a private, empty file with the name of `path`, which replaces `path` if the block raises no exception.

    A reader sees one writer's whole output. A symbolic link is followed, and a replaced file keeps its permissions.
    With `overwrite=False`, FileExistsError is raised if `path` is not empty or was created while the block ran.
    """
    target = Path(os.path.realpath(path))
    is_new = not os.path.lexists(target)
    if not is_new and not target.is_file():  # A rename would destroy a device or a named pipe.
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    with _create_staging_directory(target.parent, target.name) as staging_directory:
        temporary_path = Path(staging_directory, path.name)
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        yield temporary_path
        flush_to_disk(temporary_path)
        if not overwrite and (is_new or target.stat().st_size):
            target.touch(exist_ok=False)
        if target.exists():
            _copy_permissions(target, temporary_path)
        elif temporary_path.stat().st_mode != default_mode:  # safetensors recreates its file with mode 0o600.
            temporary_path.chmod(default_mode)
        temporary_path.replace(target)
    flush_to_disk(target.parent)


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a private, empty directory whose files become those of `path` if the block raises no exception.

    `path` must be absent or empty. Of several concurrent writers one succeeds, and the others raise OSError.
    """
    target = Path(os.path.realpath(path))
    is_new = not target.exists()
    if not is_new and any(target.iterdir()):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(path))
    parent = target.parent if is_new else target
    with _create_staging_directory(parent, target.name) as staging_directory:
        temporary_directory = Path(staging_directory, "output")
        temporary_directory.mkdir()
        yield temporary_directory
        for written_path in (*temporary_directory.iterdir(), temporary_directory):
            flush_to_disk(written_path)
        if is_new:
            temporary_directory.rename(target)
        else:  # It may be a mount point or a working directory, so it is not replaced.
            _move_files(temporary_directory, target)
    flush_to_disk(parent)


def read_consistently(path: Path, read: Callable[[Path], Result]) -> Result:
    """`read(path)`, repeated if a writer replaced the file meanwhile. For readers that open the file more than once."""
    while True:
        file_id = _get_file_id(path)
        try:
            result = read(path)
        except Exception:
            if _get_file_id(path) == file_id:
                raise
        else:
            if _get_file_id(path) == file_id:
                return result


def flush_to_disk(path: Path) -> None:
    """Wait until a file's contents, or a directory's entries, are on the disk."""
    is_windows = os.name == "nt"  # Windows flushes only files, and only those open for writing.
    if is_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _create_staging_directory(parent: Path, name: str) -> TemporaryDirectory[str]:
    """Only its owner can enter it, so a private file is never readable while it is being written."""
    return TemporaryDirectory(STAGING_SUFFIX, f".{name[:40]}.", parent)


def _copy_permissions(source: Path, destination: Path) -> None:
    """The owner, group, mode and access control list, as far as the user and the file system can set them."""
    status = source.stat()
    for owner in (-1, status.st_uid) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(destination, owner, status.st_gid)
    with suppress(PermissionError):
        shutil.copystat(source, destination)
        os.utime(destination)  # copystat also copies the modification time.


def _move_files(source_directory: Path, target_directory: Path) -> None:
    """All writers create the names exclusively and in one order, so only one gets past the first shared name."""
    created_paths = []
    try:
        for source in sorted(source_directory.iterdir()):
            target = target_directory / source.name
            target.touch(exist_ok=False)
            created_paths.append(target)
            source.replace(target)
    except BaseException:
        for target in reversed(created_paths):
            target.unlink()
        raise


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """The inode number and the modification time, since a file system reuses inode numbers."""
    with suppress(OSError):
        status = path.stat()
        return (status.st_ino, status.st_mtime_ns) if path.is_file() else None
    return None
