"""The swap record: the JSON description of a model's mixers, which timm saves among the model's arguments."""

from dataclasses import replace
from typing import Any

from torch import nn

from tokenmixers.errors import UsageError
from tokenmixers.integrations.swapping.record import KEY, assign_stored_mixer, serialize_mixer
from tokenmixers.integrations.timm.adapter import MixerAdapter, find_adapters
from tokenmixers.integrations.timm.discovery import trace_sites
from tokenmixers.integrations.timm.plan import Plan, create_plan

ARCHITECTURE = "tokenmixers_swap"  # The name of the timm entry point.
VERSION = 2
SITE_FIELDS = {"path": str, "mixer": str, "options": dict, "adds_position": bool}


def write_record(model: Any) -> None:
    """Store a timm model's base architecture and current mixers in the arguments that timm saves."""
    arguments = getattr(model, "_model_args", {})
    base = arguments[KEY]["base"] if KEY in arguments else model.pretrained_cfg["architecture"]
    entries = []
    for path, adapter in find_adapters(model).items():
        entries.append({"path": path} | _serialize_adapter(adapter))
        adapter.record_entries.append(entries[-1])
    model._model_args = arguments | {KEY: {"version": VERSION, "base": base, "sites": entries}}
    model.pretrained_cfg = model.default_cfg = model.pretrained_cfg | {"architecture": ARCHITECTURE}


def transfer_record_entries(old: MixerAdapter, new: MixerAdapter) -> None:
    """Update the records of the enclosing models, which a swap of one of their submodules cannot reach."""
    new.record_entries = old.record_entries
    for entry in new.record_entries:
        entry.update(_serialize_adapter(new))


def _serialize_adapter(adapter: MixerAdapter) -> dict[str, Any]:
    return serialize_mixer(adapter.site, adapter.mixer_site) | {"adds_position": adapter.adds_position}


def plan_recorded_swap(model: nn.Module, record: dict[str, Any], is_pruned: bool) -> Plan:
    """The plan that gives the base model its recorded mixers. If `is_pruned`, it may lack some of the sites."""
    sites, probe = trace_sites(model, None)
    sites_by_path = {normalize_path(site.path): site for site in sites if site.kept is None}
    selected = []
    for entry in record["sites"]:
        if site := sites_by_path.get(normalize_path(entry["path"])):
            selected.append(replace(assign_stored_mixer(site, entry), needs_position=entry["adds_position"]))
        elif not is_pruned:
            raise UsageError(f"The swap record has a mixer at {entry['path']}, which is not a site of this model.")
    return create_plan(model, sites, selected, probe) if selected else Plan()


def normalize_path(path: str) -> str:
    """A form of `path` that is the same in timm's feature extractors, which wrap or flatten a model."""
    return path.removeprefix("model.").removeprefix("body.").replace(".", "_")
