"""Concurrent writers are nested blocks here, so that every interleaving is deterministic."""

import os
import stat

import pytest
import torch
from safetensors.torch import save_file

from tokenmixers.files import read_consistently, replace_file, write_atomically, write_directory_atomically

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions and links")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.bin"


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_concurrent_writes_do_not_interleave(path):
    with write_atomically(path) as temporary_path, temporary_path.open("wb", buffering=0) as file:
        file.write(b"first ")
        replace_file(path, b"the second writer")
        assert path.read_bytes() == b"the second writer"
        file.write(b"writer")
    assert read_directory(path.parent) == {path.name: b"first writer"}


def test_failed_write_leaves_target_unchanged(path):
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"partial")
        replace_file(path, b"complete")
        raise KeyboardInterrupt
    assert read_directory(path.parent) == {path.name: b"complete"}


@pytest.mark.parametrize("starts_empty", [False, True])
def test_overwrite_false_rejects_second_writer(path, starts_empty):
    if starts_empty:
        path.touch()
    with pytest.raises(FileExistsError), write_atomically(path, overwrite=False) as slow_path:
        slow_path.write_bytes(b"slow")
        with write_atomically(path, overwrite=False) as fast_path:
            fast_path.write_bytes(b"fast")
    assert read_directory(path.parent) == {path.name: b"fast"}


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_write_preserves_permissions_and_symlinks(path, mode):
    link = path.with_name("latest.bin")
    link.symlink_to(path.name)
    replace_file(link, b"old")
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    os.utime(path, (0, 0))
    path.chmod(mode)
    replace_file(link, b"new")
    status = path.stat()
    assert link.is_symlink() and path.read_bytes() == b"new" and status.st_mtime > 0
    assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (mode, *owner)


def test_new_file_has_default_mode(path):
    with write_atomically(path) as temporary_path:
        save_file({"x": torch.zeros(1)}, temporary_path)
    (reference := path.with_name("reference")).touch()
    assert path.stat().st_mode == reference.stat().st_mode


@posix_only
def test_write_rejects_fifo_and_symlink_cycle(path):
    os.mkfifo(path)
    (cycle := path.with_name("cycle")).symlink_to("cycle")
    for target in (path, cycle):
        with pytest.raises(OSError, match="Not a regular file"):
            replace_file(target, b"data")
    assert path.is_fifo() and cycle.is_symlink()


def test_write_accepts_maximum_name_length(tmp_path):
    replace_file(tmp_path / ("x" * 255), b"data")
    assert read_directory(tmp_path) == {"x" * 255: b"data"}


@pytest.mark.parametrize("exists", [False, True])
def test_concurrent_directory_writes_do_not_interleave(path, exists):
    if exists:
        path.mkdir()
    with pytest.raises(OSError), write_directory_atomically(path) as temporary_directory:
        for name in "abc":
            (temporary_directory / name).write_bytes(b"slow")
        path.mkdir(exist_ok=True)
        (path / "b").write_bytes(b"fast")
    assert read_directory(path) == {"b": b"fast"} and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("raises", [False, True])
def test_read_retries_after_concurrent_replace(path, raises):
    def read_twice(path):
        header = path.read_bytes()
        if header == b"old":
            replace_file(path, b"new")
            if raises:
                raise ValueError("The header does not match the data.")
        return header, path.read_bytes()

    path.write_bytes(b"old")
    assert read_consistently(path, read_twice) == (b"new", b"new")
