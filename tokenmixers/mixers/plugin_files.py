"""Plugins in plain Python files, which the environment variable `TOKENMIXERS_PLUGINS` lists."""

import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import torch

from tokenmixers.errors import UsageError

PLUGINS_VARIABLE = "TOKENMIXERS_PLUGINS"

_imported_values: set[str] = set()
"""The values of the variable whose files have been imported, or are being imported."""


@contextmanager
def add_plugin_files(paths: Sequence[str]) -> Iterator[None]:
    """Append `paths` to the variable for the duration of the block, so that subprocesses import them too."""
    original = os.environ.get(PLUGINS_VARIABLE)
    absolute_paths = [str(Path(path).expanduser().absolute()) for path in paths]
    for path in absolute_paths:
        if os.pathsep in path:
            raise UsageError(f"The path of a plugin file must not contain {os.pathsep!r}, got {path}.")
    os.environ[PLUGINS_VARIABLE] = os.pathsep.join(filter(None, [original, *absolute_paths]))
    try:
        yield
    finally:
        del os.environ[PLUGINS_VARIABLE]
        os.environ.update({} if original is None else {PLUGINS_VARIABLE: original})


def import_plugin_files(registry: MutableMapping[str, Any]) -> None:
    """Import each listed file once, in order. If one fails, the names that it added to `registry` are removed."""
    value = os.environ.get(PLUGINS_VARIABLE, "")
    if value in _imported_values:
        return
    _imported_values.add(value)  # A plugin may look up a mixer, which calls this function again.
    try:
        for path in filter(None, value.split(os.pathsep)):
            _import_file(Path(path).expanduser().absolute(), registry)
    except BaseException:
        _imported_values.discard(value)
        raise


def _import_file(path: Path, registry: MutableMapping[str, Any]) -> None:
    if not path.is_file():
        raise UsageError(f"The plugin {path}, from --plugin or {PLUGINS_VARIABLE}, is not a file.")
    # Reading `__file__` as an attribute would trigger the imports of lazy modules.
    imported_files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    if any(_is_same_file(path, other) for other in imported_files):
        return
    name, previous_names = _choose_module_name(path), set(registry)
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # pickle looks classes up in `sys.modules`.
    try:
        # The first lookup may come after a seed is set, or while a model is created on the meta device.
        with torch.random.fork_rng([]), torch.device("cpu"):
            loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        for key in registry.keys() - previous_names:
            del registry[key]
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f" at line {frames[-1].lineno}" if frames else ""
        raise UsageError(f"The plugin {path} failed to load{location}: {type(error).__name__}: {error}") from error


def _is_same_file(path: Path, other: object) -> bool:
    return isinstance(other, str) and os.path.exists(other) and path.samefile(other)


def _choose_module_name(path: Path) -> str:
    """The file's own name if `import` would find it, so that it never runs twice. Otherwise an unused name."""
    if path.stem.isidentifier() and path.stem not in sys.modules:
        spec = importlib.util.find_spec(path.stem)
        if spec is not None and _is_same_file(path, spec.origin):
            return path.stem
    name = "_mixer_plugin_" + re.sub(r"\W", "_", path.stem)
    while name in sys.modules:
        name += "_"
    return name
