"""Numba's disk cache, made safe against concurrent processes, corrupt files and a read-only directory."""

import functools
import hashlib
import pickle
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.serialize import dumps

from tokenmixers.files import replace_file

_DIGEST_SIZE = hashlib.sha256().digest_size


class _CacheFile:
    """One compilation, prefixed by its SHA-256. Numba's format has no checksum, so corrupt code would be run."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def load(self, key: object) -> object:
        """The stored compilation, or None, in which case Numba compiles and calls `save`."""
        try:
            contents = self.path.read_bytes()
        except FileNotFoundError:
            return None
        digest, payload = contents[:_DIGEST_SIZE], contents[_DIGEST_SIZE:]
        if digest != hashlib.sha256(payload).digest():
            return None
        stored_key, compilation = pickle.loads(payload)
        return compilation if stored_key == key else None

    def save(self, key: object, compilation: object) -> None:
        payload = dumps((key, compilation))
        replace_file(self.path, hashlib.sha256(payload).digest() + payload)


def cache_on_disk(dispatcher: Any, name: str, sources: bytes) -> None:
    """Cache each compilation in its own file, keyed by all its `sources`. Numba itself tracks only one file.

    Numba numbers a function's files sequentially, so two processes that compile for two dtypes or CPUs at once can
    take the same number, and every later process then loads the wrong code.
    """
    compile_signature = dispatcher.compile

    def compile_cached(signature: object) -> object:
        variant = repr((signature, numba.__version__, dispatcher.targetctx.codegen().magic_tuple()))
        dispatcher.py_func.__qualname__ = f"{name}_{hashlib.sha256(sources + variant.encode()).hexdigest()[:12]}"
        try:
            dispatcher.enable_caching()
        except RuntimeError:  # No cache directory is writable.
            _warn_uncached()
            return compile_signature(signature)
        cache = dispatcher._cache
        cache._cache_file = _CacheFile(Path(cache.cache_path, f"{cache._impl.filename_base}.nbc"))
        with suppress(OSError):  # The disk is full, or another user owns the files.
            return compile_signature(signature)
        _warn_uncached()
        cache.disable()
        return compile_signature(signature)

    dispatcher.compile = compile_cached


@functools.cache
def _warn_uncached() -> None:
    warnings.warn(
        "The CPU kernels cannot be cached on disk, so each process recompiles them. "
        "Set NUMBA_CACHE_DIR to a writable directory.",
        stacklevel=1,
    )
