"""Specs: a mixer's name and options as text, such as `attention:head_size=16:bias=False`."""

import ast
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tokenmixers.errors import UsageError, create_unknown_name_error
from tokenmixers.mixers.base import Mixer
from tokenmixers.mixers.registry import get_mixer_class

# A quoted string, the start of a value up to the sign of its exponent (as in "=1e+6"), or one character.
_TOKEN = re.compile(r"""'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*"|=\s*\+?(?:-?[\d.]+[eE]\+)?|.""", re.DOTALL)
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}


@dataclass(frozen=True)
class MixerSpec:
    """A mixer's registered name, never an alias, and keyword arguments for its constructor."""

    name: str
    options: dict[str, Any]

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse `NAME[:OPTION=VALUE...]`. Values are parsed as Python literals, and never evaluated.

        Raises:
            UsageError: If the text is malformed, or the mixer or one of the options is unknown.
        """
        if not isinstance(text, str):
            raise UsageError(f"A mixer's name must be a string, got {text!r}.")
        name, *assignments = split_specs(text, ":")
        source = f"The spec {text!r}"
        if assignments and (not name or len(split_specs(text)) > 1):
            raise UsageError(f"{source} must name one mixer, as in 'cnn:kernel_size=5:expansion=1'.")
        mixer_class, options = get_mixer_class(name), parse_options(source, assignments)
        for option in sorted(options.keys() & {"dim", "causal"}):
            raise UsageError(f"{source} cannot set {option}, which is an argument of create_mixer or of the backbone.")
        validate_option_names(options, [mixer_class])
        return cls(mixer_class.name, options)

    @property
    def mixer_class(self) -> type[Mixer]:
        """The class that is registered as `name`."""
        return get_mixer_class(self.name)

    @property
    def label(self) -> str:
        """The canonical text, which names the mixer in results and stored models, and parses to an equal spec."""
        assignments = (f"{option}={_format_value(value)}" for option, value in sorted(self.options.items()))
        return ":".join([self.name, *assignments])

    def merge_options(self, options: Mapping[str, Any]) -> Self:
        """Return a spec that also has `options`.

        Raises:
            UsageError: If the mixer does not accept one of them, or this spec gives it another value.
        """
        validate_option_names(options, [self.mixer_class])
        for name, value in options.items():
            if name in self.options and _convert_tuples(value) != _convert_tuples(self.options[name]):
                raise UsageError(f"{name} is given twice: in the spec {self.label!r}, and as {name}={value!r}.")
        return type(self)(self.name, {**options, **self.options})

    def select_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of `options` that the mixer accepts."""
        names = self.mixer_class.get_option_names()
        return {name: value for name, value in options.items() if name in names}


def parse_mixer_specs(mixers: str | Sequence[str]) -> list[MixerSpec]:
    """Parse a list of specs, or a string of comma-separated specs."""
    if isinstance(mixers, str):
        mixers = split_specs(mixers)
    texts: Sequence[Any] = mixers if isinstance(mixers, list | tuple) else [mixers]
    return [MixerSpec.from_text(text) for text in texts]


def split_specs(text: str, separator: str = ",") -> list[str]:
    """Split at each `separator` outside brackets, quotes and numbers, and strip whitespace. Empty items are kept."""
    items, expected_brackets = [""], []
    for token in _TOKEN.findall(text):
        if token in _CLOSING_BRACKETS:
            expected_brackets.append(_CLOSING_BRACKETS[token])
        elif expected_brackets[-1:] == [token]:
            expected_brackets.pop()
        elif token in (*_CLOSING_BRACKETS.values(), "'", '"'):
            raise UsageError(f"The spec {text!r} has an unmatched {token}.")
        if token == separator and not expected_brackets:
            items.append("")
        else:
            items[-1] += token
    if expected_brackets:
        raise UsageError(f"The spec {text!r} lacks a closing {expected_brackets[-1]}.")
    return [item.strip() for item in items]


def parse_options(source: str, assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `NAME=VALUE` items, of which `source` is the flag or the spec. An unquoted word is a string."""
    options: dict[str, Any] = {}
    for assignment in assignments:
        name, separator, text = (part.strip() for part in assignment.partition("="))
        if not separator or not name.isidentifier():
            raise UsageError(f"{source} takes NAME=VALUE, got {assignment!r}.")
        if not is_literal(value := _parse_value(text)):
            raise UsageError(
                f"{source} gives {name} the value {text}. Use a finite number, a string, True, False or None, "
                "or a tuple, list or dict of them, in which strings are quoted."
            )
        if options.setdefault(name, value) != value:
            raise UsageError(f"{source} takes NAME=VALUE once for each name, got {name}={options[name]!r} and {text}.")
    return options


def validate_option_names(options: Mapping[str, Any], classes: Sequence[type[Mixer]]) -> None:
    """Raise UsageError for an option that none of `classes` accepts."""
    valid_names = set().union(*(cls.get_option_names() for cls in set(classes)))
    for option in options:
        if option not in valid_names:
            labels = " or ".join(dict.fromkeys(cls.get_label() for cls in classes))
            raise create_unknown_name_error(f"{labels} option", option, valid_names)


def is_literal(value: object) -> bool:
    """Whether a spec can contain `value`."""
    if isinstance(value, dict):
        return type(value) is dict and all(map(is_literal, value.items()))
    if isinstance(value, tuple | list):
        return type(value) in (tuple, list) and all(map(is_literal, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def _parse_value(text: str) -> Any:
    """The value of a literal or an unquoted string, or `NotImplemented` for a malformed literal."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's parser warns about words such as "1in".
            return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return NotImplemented if text.startswith(("'", '"', *_CLOSING_BRACKETS)) else text


def _format_value(value: object) -> str:
    if isinstance(value, str) and re.fullmatch(r"[\w./-]+", value) and _parse_value(value) == value:
        return value
    return "".join(token for token in _TOKEN.findall(repr(value)) if token != " ")


def _convert_tuples(value: object) -> object:
    """Tuples as lists, as they are after JSON serialization."""
    return [_convert_tuples(item) for item in value] if isinstance(value, tuple | list) else value
