"""The calls that interfaces.py times."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

Value = TypeVar("Value")


@dataclass(frozen=True)
class Job:
    """One call at one size. It is timed before its generator creates the next job."""

    subject: str
    call: str
    size: str
    input_description: str
    run: Callable[[], object]


def label_sizes(small: Value, large: Value, tenfold: Value) -> Iterator[tuple[str, Value]]:
    return zip(("small", "large", "tenfold"), (small, large, tenfold), strict=True)
