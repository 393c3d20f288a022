"""Errors for invalid input, and validators of arguments."""

import difflib
import inspect
import math
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from numbers import Real


class UsageError(ValueError):
    """Invalid input. The message names the cause, and the command line prints it without a traceback."""


class MissingExtraError(ModuleNotFoundError, UsageError):
    """A package from one of the project's extras is not installed."""


def create_missing_extra_error(feature: str, package: str | None, extra: str) -> MissingExtraError:
    """`feature` names what needs the package, as the start of a sentence."""
    # Run by this interpreter, pip keeps the installed tokenmixers, whatever its source, and adds only the extra.
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return MissingExtraError(
        f'{feature} needs {package}. Run: {python} -m pip install "tokenmixers[{extra}]"', name=package
    )


@contextmanager
def translate_import_error(feature: str, extra: str) -> Iterator[None]:
    """Convert a ModuleNotFoundError in the block to a `MissingExtraError`, whose message has the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise create_missing_extra_error(feature, error.name, extra) from error


def warn_at_caller(message: str, category: type[Warning]) -> None:
    """Issue a warning that is attributed to the innermost stack frame outside this package."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    frame_count = sum(1 for _ in takewhile(lambda name: name.startswith("tokenmixers."), modules))
    warnings.warn(message, category, stacklevel=frame_count + 1)


def create_unknown_name_error(category: str, name: object, valid_names: Iterable[str]) -> UsageError:
    """Return the error for a name that is not in `valid_names`, with the closest match."""
    choices = sorted(valid_names)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {category} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def require_int(minimum: int, **values: object) -> None:
    """Raise UsageError unless each of `values` is an integer of at least `minimum`."""
    for name, value in values.items():
        if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
            raise UsageError(f"{name} must be an integer of at least {minimum}, got {value!r}.")


def require_positive(**values: object) -> None:
    """Raise UsageError unless each of `values` is a finite number above 0."""
    for name, value in values.items():
        if not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise UsageError(f"{name} must be a positive number, got {value!r}.")


def require_non_negative(**values: object) -> None:
    """Raise UsageError unless each of `values` is a finite number of at least 0."""
    for name, value in values.items():
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise UsageError(f"{name} must be 0 or a positive number, got {value!r}.")


def require_version(label: object, version: object, max_version: int) -> None:
    """Raise UsageError unless the format `version` of the file or record `label` is from 1 to `max_version`."""
    if version not in range(1, max_version + 1):
        raise UsageError(
            f"{label} has format version {version} and this release reads up to {max_version}: upgrade tokenmixers."
        )


def require_bool(**values: object) -> None:
    """Raise UsageError unless each of `values` is a bool, since the string "False" would be truthy."""
    for name, value in values.items():
        if not isinstance(value, bool):
            raise UsageError(f"{name} must be True or False, got {value!r}.")
