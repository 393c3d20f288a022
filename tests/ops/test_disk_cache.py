"""The disk cache of the Numba kernels."""

import ast
import errno
from importlib.util import find_spec
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core import caching

from tokenmixers.ops.cpu import disk_cache, launch


@pytest.fixture(autouse=True)
def temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    disk_cache._warn_uncached.cache_clear()


def create_dispatcher(sources=b""):
    dispatcher = numba.njit(lambda x: x + x)
    disk_cache.cache_on_disk(dispatcher, "double", sources)
    return dispatcher


def test_concurrent_compilations_are_both_cached(monkeypatch):
    with monkeypatch.context() as concurrent:
        concurrent.setattr(disk_cache._CacheFile, "load", lambda *_: None)  # Neither sees the other's entry.
        create_dispatcher()(np.float32(1.5))
        create_dispatcher()(2)
    reloaded = create_dispatcher()
    assert (reloaded(np.float32(1.5)), reloaded(2)) == (3, 4)
    assert (reloaded.stats.cache_hits.total(), reloaded.stats.cache_misses.total()) == (2, 0)


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda data: b"",
        lambda data: data[:40],
        lambda data: data[:-1],
        lambda data: bytes(len(data)),
        lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:],  # In the object code, so it still unpickles.
    ],
)
def test_corrupt_file_is_recompiled_and_replaced(corrupt_bytes, tmp_path):
    create_dispatcher()(2)
    (path,) = tmp_path.rglob("*.nb?")
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    for expected_hit_count in (0, 1):
        dispatcher = create_dispatcher()
        assert dispatcher(2) == 4 and dispatcher.stats.cache_hits.total() == expected_hit_count


def test_changed_sources_invalidate_cache():
    create_dispatcher(b"old")(2)
    reloaded = create_dispatcher(b"new")
    assert reloaded(2) == 4 and not reloaded.stats.cache_hits


@pytest.mark.parametrize(
    ("owner", "method", "error_number"),
    [
        (caching._CacheLocator, "ensure_cache_path", errno.EROFS),
        (disk_cache._CacheFile, "save", errno.ENOSPC),
        (disk_cache._CacheFile, "load", errno.EACCES),
    ],
)
def test_unusable_cache_directory_warns_once_and_compiles(owner, method, error_number, monkeypatch):
    def raise_os_error(*_):
        raise OSError(error_number, "injected failure")

    monkeypatch.setattr(owner, method, raise_os_error)
    dispatcher = create_dispatcher()
    with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR") as warned:
        assert (dispatcher(2), dispatcher(1.5)) == (4, 3)
    assert len(warned) == 1


def test_cache_key_covers_all_kernel_imports():
    """A change to a file outside the hash would load stale machine code."""
    ops_directory = Path(launch.__file__).parents[1]
    kernel_paths = [path for path in ops_directory.rglob("*.py") if "\n@kernel\n" in path.read_text(encoding="utf-8")]
    host_only = {ops_directory / name for name in ("linear.py", "tensors.py", "scan_order/boundaries.py")}
    assert len(kernel_paths) >= 9
    for path in kernel_paths:
        sources = launch.list_sources(path)
        assert path in sources and not any("gpu" in source.relative_to(ops_directory).as_posix() for source in sources)
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        imported = {Path(find_spec(module).origin) for module in modules if module.startswith("tokenmixers")}
        assert imported and imported <= {*sources, *host_only}
