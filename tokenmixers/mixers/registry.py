"""The registry of mixers by name: built-in mixers, those that a program registers, and plugins."""

import fnmatch
import functools
import re
import warnings
from collections.abc import Callable, Iterable
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import TypeVar

from tokenmixers.errors import UsageError, create_unknown_name_error
from tokenmixers.mixers.base import MIXER_CLASSES, Mixer
from tokenmixers.mixers.plugin_files import PLUGINS_VARIABLE, import_plugin_files

ENTRY_POINT_GROUP = "tokenmixers.mixers"

MixerClass = TypeVar("MixerClass", bound=type[Mixer])

_plugin_errors: dict[str, str] = {}
"""The error message of each plugin that failed to load, by entry-point name."""


def register_mixer(name: str, aliases: Iterable[str] = ()) -> Callable[[MixerClass], MixerClass]:
    """Return a class decorator that registers a `Mixer` subclass under `name` and `aliases`.

    Raises:
        UsageError: If a name is invalid or already registered.
    """
    keys = [name, *([aliases] if isinstance(aliases, str) else aliases)]
    for key in keys:
        # Names appear in comma-separated lists, wildcards and file names.
        if not isinstance(key, str) or not re.fullmatch(r"\w[\w.-]*", key):
            raise UsageError(f"register_mixer takes a name made of letters, digits, '_', '.' and '-', got {key!r}.")

    def register_class(cls: MixerClass) -> MixerClass:
        if not (isinstance(cls, type) and issubclass(cls, Mixer)):
            raise UsageError(f"Mixer {name!r} must be a subclass of tokenmixers.Mixer, got {cls!r}.")
        for key in keys:
            if existing := MIXER_CLASSES.get(key):
                raise UsageError(f"{key!r} is already registered, to {existing.__module__}.{existing.__qualname__}.")
        if vars(cls).get("name") in MIXER_CLASSES:
            raise UsageError(f"{cls.__qualname__} is already registered as {cls.name!r}. Use aliases= or a subclass.")
        cls.name = name
        MIXER_CLASSES.update(dict.fromkeys(keys, cls))
        return cls

    return register_class


def _load_plugin(entry: EntryPoint) -> None:
    """An entry point names a mixer class, or a module that calls `register_mixer`."""
    target = entry.load()
    if isinstance(target, ModuleType) or MIXER_CLASSES.get(entry.name) is target:
        return
    if entry.name not in MIXER_CLASSES and target in MIXER_CLASSES.values():
        MIXER_CLASSES[entry.name] = target  # It registered itself under another name.
    else:
        register_mixer(entry.name)(target)


@functools.cache
def _load_plugins() -> None:
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            _load_plugin(entry)
        except (Exception, SystemExit) as error:
            package = entry.dist.name if entry.dist else entry.module
            _plugin_errors[entry.name] = (
                f"The mixer plugin {entry.name!r} ({entry.value}, from {package}) failed to load: "
                f"{type(error).__name__}: {error}"
            )


def load_plugin_files() -> None:
    """Import the files that `TOKENMIXERS_PLUGINS` lists, once. Raise UsageError if one is missing or fails."""
    import_plugin_files(MIXER_CLASSES)


def get_mixer_class(name: str) -> type[Mixer]:
    """Return the class registered under a name or alias. Installed plugins are imported only for an unknown name."""
    if not isinstance(name, str):
        raise UsageError(f"A mixer's name must be a string, got {name!r}.")
    load_plugin_files()
    if name not in MIXER_CLASSES:
        _load_plugins()
    if name in MIXER_CLASSES:
        return MIXER_CLASSES[name]
    if name in _plugin_errors:
        raise UsageError(_plugin_errors[name])
    error = create_unknown_name_error("mixer", name, MIXER_CLASSES)
    hint = f"For a plugin, install its package, pass --plugin FILE, or set {PLUGINS_VARIABLE}=FILE."
    raise UsageError("\n".join([f"{error} {hint}", *_plugin_errors.values()]))


def list_mixers(pattern: str = "*") -> list[str]:
    """Return the sorted names, without aliases, that match a wildcard. Warn of each plugin that failed to load."""
    load_plugin_files()
    _load_plugins()
    for message in _plugin_errors.values():
        warnings.warn(message, stacklevel=2)
    return sorted({cls.name for cls in MIXER_CLASSES.values() if fnmatch.fnmatchcase(cls.name, pattern)})


def list_aliases(name: str) -> list[str]:
    """Return the aliases of the mixer `name`."""
    cls = get_mixer_class(name)
    return sorted(key for key, value in MIXER_CLASSES.items() if value is cls and key != cls.name)
