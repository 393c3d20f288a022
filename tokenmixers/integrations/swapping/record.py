"""The swap record: the JSON description of a saved model's mixers, with one entry for each swapped site."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmixers.errors import UsageError, require_version
from tokenmixers.integrations.swapping.plan import SiteType, SwapSite
from tokenmixers.mixers.base import Site
from tokenmixers.mixers.spec import MixerSpec, is_literal

KEY = "tokenmixers"  # The name under which a `config.json` has the record.


def serialize_mixer(site: SwapSite, mixer_site: Site) -> dict[str, Any]:
    """The fields "mixer" and "options" of the entry for `site`, whose mixer was created from `mixer_site`."""
    spec = MixerSpec(str(site.mixer), {})
    # These derive from the input size and the site count, either of which may differ when the model is loaded.
    derived_names = {"max_len", "layer_index", "num_layers"} & spec.mixer_class.get_option_names()
    options = {name: getattr(mixer_site, name) for name in sorted(derived_names)} | site.options
    options = {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}
    # JSON would turn tuples into lists and integer keys into strings, so those options are stored in the spec.
    spec_names = [name for name, value in options.items() if is_literal(value) and _is_changed_by_json(value)]
    return {"mixer": replace(spec, options={name: options.pop(name) for name in spec_names}).label, "options": options}


def assign_stored_mixer(site: SiteType, entry: dict[str, Any]) -> SiteType:
    """`site` with the mixer and the options of an entry from `serialize_mixer`."""
    spec = MixerSpec.from_text(entry["mixer"]).merge_options(entry["options"])
    if spec.options.get("dim", site.dim) != site.dim:  # A constructor's time can grow with `dim`, even on meta.
        raise UsageError(f"The swap record has dim={spec.options['dim']!r} at {site.path}, which has dim={site.dim}.")
    return replace(site, mixer=spec.name, options=spec.options)


def validate_record(record: object, max_version: int, site_fields: dict[str, type]) -> None:
    """Raise UsageError unless `record` has a readable version, a base, and entries with the types of `site_fields`."""
    if not isinstance(record, dict) or not isinstance(record.get("version"), int):
        raise UsageError(f"The swap record is malformed: {KEY!r} must be an object with a version.")
    require_version("The swap record", record["version"], max_version)

    def is_entry(entry: object) -> bool:
        return isinstance(entry, dict) and all(isinstance(entry.get(name), cls) for name, cls in site_fields.items())

    sites = record.get("sites")
    if not (isinstance(record.get("base"), str) and isinstance(sites, list) and sites and all(map(is_entry, sites))):
        raise UsageError(f"The swap record is malformed: it needs a base, and sites with {', '.join(site_fields)}.")


def _is_changed_by_json(value: object) -> bool:
    return json.loads(json.dumps(value, skipkeys=True)) != value
