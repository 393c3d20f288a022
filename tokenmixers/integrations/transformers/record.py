"""The swap record: the JSON description of a model's mixers, which is saved in its `config.json`."""

from collections.abc import Iterable
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from tokenmixers.errors import UsageError
from tokenmixers.integrations.swapping.plan import SwapPlan
from tokenmixers.integrations.swapping.record import KEY, assign_stored_mixer, serialize_mixer, validate_record
from tokenmixers.integrations.transformers.adapter import AttentionAdapter, TransformersSite

_VERSION = 1
_MAX_LAYER_COUNT = 4096  # transformers constructs every layer before it reads a weight.
_SITE_FIELDS = {"layer": int, "mixer": str, "options": dict}
_LOADING_MESSAGE = "This model has swapped mixers. Run `import tokenmixers`, then load it with an AutoModel class."


def create_record(config: PreTrainedConfig, adapters: Iterable[AttentionAdapter]) -> dict[str, Any]:
    """Sites are identified by layer index, which is the same under every task head."""
    entries = [
        {"layer": adapter.site.layer_index} | serialize_mixer(adapter.site, adapter.mixer_site) for adapter in adapters
    ]
    return {"version": _VERSION, "base": config.model_type, "sites": entries}


def plan_recorded_swap(sites: list[TransformersSite], record: dict[str, Any]) -> SwapPlan[TransformersSite]:
    validate_record(record, _VERSION, _SITE_FIELDS)
    sites_by_layer, selected = {site.layer_index: site for site in sites}, []
    for entry in record["sites"]:
        if entry["layer"] not in sites_by_layer:
            raise UsageError(
                f"The swap record has a mixer in layer {entry['layer']}, which has no site or is listed twice."
            )
        selected.append(assign_stored_mixer(sites_by_layer.pop(entry["layer"]), entry))
    return SwapPlan.from_selection(sites, selected)


def encode_config(values: dict[str, Any], config_class: type[PreTrainedConfig]) -> dict[str, Any]:
    """The saved form of a config's `values`, which transformers alone refuses to load.

    The Auto classes reject the `model_type`. A class such as `LlamaForCausalLM` ignores it, and would initialise
    attention layers at random, so the layer count moves into the record, and a message takes its position.
    """
    if values.get(KEY) is None:
        return values
    name = _get_layer_count_name(config_class)
    return values | {"model_type": KEY, name: _LOADING_MESSAGE, KEY: values[KEY] | {"num_layers": values[name]}}


def decode_config(values: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `encode_config`."""
    if values.get("model_type") != KEY:
        return values
    validate_record(values.get(KEY), _VERSION, _SITE_FIELDS)
    record = dict(values[KEY])
    if record["base"] not in CONFIG_MAPPING or record["base"] == KEY:
        raise UsageError(f"The saved model's base, {record['base']!r}, is not a model_type that transformers knows.")
    layer_count = record.pop("num_layers", None)
    if type(layer_count) is not int or not 1 <= layer_count <= _MAX_LAYER_COUNT:
        raise UsageError(
            f"The swap record's num_layers must be an integer from 1 to {_MAX_LAYER_COUNT}, got {layer_count!r}."
        )
    name = _get_layer_count_name(CONFIG_MAPPING[record["base"]])
    return values | {"model_type": record["base"], name: layer_count, KEY: record}


def _get_layer_count_name(config_class: type[PreTrainedConfig]) -> str:
    return config_class.attribute_map.get("num_hidden_layers", "num_hidden_layers")
