"""The base classes of a swap's plan. A site is the position of one token mixer in a model."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

NOT_SELECTED = "not selected"


@dataclass(frozen=True)
class SwapSite:
    """One token mixer of a model, and what a swap does with it.

    Attributes:
        path: The module's path in the model.
        dim: The input width.
        stage: The stage index in the block's path, or 0 in a model without stages.
        depth: The index among all the model's sites, in execution order.
        holds: The class name of the current module, or the name of the mixer from an earlier swap.
        mixer: The name of the new mixer.
        kept: The reason why the module is not replaced, or None.
        options: The keyword arguments of the new mixer.
    """

    path: str
    dim: int = 0
    stage: int = 0
    depth: int = 0
    holds: str = ""
    mixer: str | None = None
    kept: str | None = None
    options: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)

    def format_cells(self) -> dict[str, object]:
        """This site's row in the printed plan, by column name."""
        raise NotImplementedError


SiteType = TypeVar("SiteType", bound=SwapSite)


class SwapPlan(list[SiteType]):
    """All the sites of a model, in execution order. It prints as a table."""

    @classmethod
    def from_selection(cls, sites: Iterable[SiteType], selected: Iterable[SiteType]) -> Self:
        """The plan for all `sites`, in which those that are not among `selected` are kept."""
        selected_by_path = {site.path: site for site in selected}
        return cls(selected_by_path.get(site.path) or replace(site, kept=NOT_SELECTED) for site in sites)

    @property
    def swapped(self) -> list[SiteType]:
        return [site for site in self if site.kept is None]

    def __str__(self) -> str:
        cells = [site.format_cells() for site in self]
        rows = [*map(list, cells[:1]), *([str(value) for value in row.values()] for row in cells)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, f"{len(self.swapped)} of {len(self)} sites to swap."])
