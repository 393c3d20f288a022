"""Swap every timm architecture on the meta device, and write docs/timm-coverage.md.

Each result is appended to a CSV file immediately, and a new run skips the architectures that are already in it.
"""

import csv
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import timm
import torch
import tyro
from torch import Tensor, nn

from tokenmixers import UsageError
from tokenmixers.integrations.timm import plan_swap
from tokenmixers.integrations.timm.probe import find_used_parameters, get_default_input_size
from tokenmixers.integrations.timm.swap import create_adapters, install_adapters
from tokenmixers.utils.torch_private import TorchDispatchMode, tree_leaves

ROOT = Path(__file__).parents[1]
COLUMNS = ("timm", "module", "architecture", "outcome", "swapped", "sites", "reason")
OUTCOMES = {
    "full": "Every site is swapped.",
    "partial": "Some sites keep their modules.",
    "refused": "The model has a token mixer that cannot be swapped.",
    "none": "The model has none of the supported blocks.",
    "failed": "After the swap, there is an error or a trainable parameter without a gradient.",
}
INTRODUCTION = """# timm coverage

This page shows which timm architectures `swap_mixers` supports. A *site* is the position of a token mixer in a model;
see [what is swapped](timm.md#what-is-swapped). To support another block, see
[adding a timm family](adding-a-timm-family.md).

`python benchmarks/timm_coverage.py` generates the page. It builds {count:,} architectures of timm {version} on the meta
device, swaps in `pooling`, runs a training pass, and checks that every trainable parameter that had a gradient still
has one. This verifies shapes and connectivity, not accuracy. `benchmarks/results/timm_coverage.csv` has one row for
each architecture.
"""


class ShapeCacheMode(TorchDispatchMode):
    """Runs each op once for each set of input shapes, since most meta kernels are slow and blocks repeat."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[Any, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, returns = kwargs or {}, op._schema.returns
        is_view = any(result.alias_info and not result.alias_info.is_write for result in returns)
        if is_view or not args or not isinstance(args[0], Tensor) or not args[0].is_meta:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            only_writes_values = torch.Tag.inplace_view not in op.tags and op.__name__.split(".")[0].endswith("_")
            return args[0] if only_writes_values else op(*args, **kwargs)
        key = (op, _get_cache_key(args), _get_cache_key(tuple(kwargs.items())))
        if key not in self.outputs:
            self.outputs[key] = op(*args, **kwargs)
        return _create_empty_like(self.outputs[key])


def _get_cache_key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_get_cache_key, value)) if isinstance(value, list | tuple) else (type(value), value)


def _create_empty_like(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return type(value)(map(_create_empty_like, value)) if isinstance(value, list | tuple) else value


def find_unused_parameters(model: nn.Module) -> set[str]:
    """The trainable parameters that a training pass does not reach."""
    outputs = tree_leaves(model.train()(torch.empty(2, *get_default_input_size(model), device="meta")))
    used = find_used_parameters((y.grad_fn for y in outputs if isinstance(y, Tensor)), {})
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad and parameter not in used}


def check_architecture(name: str) -> tuple[str, int, int, str]:
    """The outcome, the swapped site count, the total site count, and the reason for any difference."""
    model = timm.create_model(name, device="meta")
    try:
        plan = plan_swap(model, mixer="pooling")
    except UsageError as error:
        if "none of the supported blocks" in str(error):
            return "none", 0, 0, ""
        return "refused", 0, 0, str(error).split(": ", 1)[-1].rstrip(".")
    install_adapters(model, create_adapters(model, plan), plan.orphans)
    counts = len(plan.swapped), len(plan)
    try:
        unused = find_unused_parameters(model)
    except (RuntimeError, UsageError) as error:
        return "failed", *counts, str(error).splitlines()[0]
    if orphans := unused and unused - find_unused_parameters(timm.create_model(name, device="meta")):
        return "failed", *counts, f"no gradient for {min(orphans)}"
    reasons = sorted({site.kept.split(" from ")[0] for site in plan.unswappable if site.kept})
    return "partial" if reasons else "full", *counts, "; ".join(reasons)


def read_rows(results: Path) -> list[dict[str, str]]:
    with results.open(newline="", encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if row["timm"] == timm.__version__ and row["reason"] is not None]


def run_sweep(results: Path, pattern: str) -> None:
    completed_names = {row["architecture"] for row in read_rows(results)} if results.exists() else set()
    with results.open("a", newline="", encoding="utf-8", buffering=1) as file, ShapeCacheMode():
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(COLUMNS)
        for module in timm.list_modules():
            for name in timm.list_models(pattern.split(","), module=module):
                if name not in completed_names:
                    row = (timm.__version__, module, name, *check_architecture(name))
                    writer.writerow(row)
                    print(*row[2:])


def render_page(rows: list[dict[str, str]]) -> str:
    totals, modules = Counter(row["outcome"] for row in rows), defaultdict(list)
    for row in rows:
        modules[row["module"]].append(row)
    unsupported = [module for module, group in modules.items() if {row["outcome"] for row in group} == {"none"}]
    lines = [
        INTRODUCTION.format(count=len(rows), version=rows[0]["timm"]),
        "| outcome | meaning | architectures |",
        "|---|---|---:|",
        *(f"| {outcome} | {meaning} | {totals[outcome]} |" for outcome, meaning in OUTCOMES.items()),
        "",
        f"| timm module | {' | '.join(OUTCOMES)} | reason |",
        f"|---|{'---:|' * len(OUTCOMES)}---|",
    ]
    for module, group in sorted(modules.items()):
        if module not in unsupported:
            counts, reasons = Counter(row["outcome"] for row in group), {row["reason"] for row in group} - {""}
            cells = " | ".join(str(counts[outcome] or "") for outcome in OUTCOMES)
            lines.append(f"| `{module}` | {cells} | {'; '.join(sorted(reasons))} |")
    lines += [
        "",
        f"These timm modules have no supported block: {', '.join(f'`{name}`' for name in sorted(unsupported))}.",
    ]
    return "\n".join(lines) + "\n"


def main(
    models: str = "*",
    results: Path = ROOT / "benchmarks/results/timm_coverage.csv",
    page: Path = ROOT / "docs/timm-coverage.md",
) -> None:
    """Measure which timm architectures can be swapped.

    Args:
        models: Comma-separated wildcard patterns of architecture names.
        results: The CSV file. Its rows for this version of timm are reused; delete it to recompute them.
        page: The Markdown file to write.
    """
    warnings.simplefilter("ignore", UserWarning)
    run_sweep(results, models)
    page.write_text(render_page(read_rows(results)), encoding="utf-8")


if __name__ == "__main__":
    tyro.cli(main)
