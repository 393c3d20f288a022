"""Plans a swap without changing the model."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from tokenmixers.errors import UsageError
from tokenmixers.integrations.swapping import selection
from tokenmixers.integrations.swapping.plan import NOT_SELECTED, SwapPlan
from tokenmixers.integrations.timm.discovery import trace_sites
from tokenmixers.integrations.timm.probe import InputSize, ProbeResult
from tokenmixers.integrations.timm.sites import PlannedSite


class Plan(SwapPlan[PlannedSite]):
    """All the sites of a model, in execution order. It prints as a table.

    Attributes:
        orphans: The names of the parameters that only the replaced modules use. The swap freezes them.
    """

    def __init__(self, sites: Iterable[PlannedSite] = ()) -> None:
        super().__init__(sites)
        self.orphans: list[str] = []

    @property
    def unswappable(self) -> list[PlannedSite]:
        """The sites that were selected but cannot be swapped."""
        return [site for site in self if site.kept not in (None, NOT_SELECTED)]

    def __str__(self) -> str:
        orphans = f"\nUnused parameters to freeze: {', '.join(self.orphans)}." if self.orphans else ""
        return super().__str__() + orphans


def plan_swap(
    model: nn.Module,
    input_size: InputSize = None,
    *,
    mixer: selection.MixerAssignment = None,
    stages: selection.Indices = None,
    depths: selection.Indices = None,
    names: selection.Patterns = None,
    **options: Any,
) -> Plan:
    """Return what `swap_mixers` would do with the same arguments or, without `mixer`, which sites it could swap."""
    sites, probe = trace_sites(model, input_size)
    selected = selection.resolve_selection(sites, mixer, stages, depths, names, options)
    return create_plan(model, sites, selected, probe)


def create_plan(model: nn.Module, sites: list[PlannedSite], selected: list[PlannedSite], probe: ProbeResult) -> Plan:
    """The plan for all `sites`, in which those that are not among `selected` are kept."""
    plan = Plan.from_selection(sites, selected)
    if not plan.swapped:
        raise UsageError(f"Cannot swap {type(model).__name__}: {format_kept_sites(plan.unswappable)}.")
    orphans = probe.find_orphans(site.path for site in plan.swapped)
    prefixes = tuple(f"{site.path}." for site in plan.swapped)
    # A parameter that a site shares with another module stays in the model under its other name.
    named = model.named_parameters(remove_duplicate=False)
    names = {parameter: name for name, parameter in named if parameter in orphans and not name.startswith(prefixes)}
    plan.orphans = list(names.values())
    return plan


def format_kept_sites(sites: list[PlannedSite]) -> str:
    return "; ".join(f"{site.path} ({site.kept})" for site in sites)
