"""Parsing, formatting and grouping of lists."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

Item = TypeVar("Item")


def split_list(text: str) -> list[str]:
    """Split at commas and strip whitespace. Empty items are kept, so that the caller can reject them."""
    return [part.strip() for part in text.split(",")]


def format_truncated_list(names: Iterable[str], max_count: int = 3) -> str:
    """Format the first names and a count of the others, as in "a, b, c and 4 more"."""
    items = list(names)
    return ", ".join(items[:max_count]) + (f" and {len(items) - max_count} more" if len(items) > max_count else "")


def group_by(items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    """Group by key, in order of first occurrence. Unlike `itertools.groupby`, it needs no sorted input."""
    groups: dict[Any, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
