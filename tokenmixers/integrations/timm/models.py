"""Importing this module lets `timm.create_model` create swapped models and load saved ones."""

import json
import re
from pathlib import Path
from typing import Any

import timm
from timm.models import PretrainedCfg, load_pretrained, load_state_dict, register_model, resolve_pretrained_cfg
from torch import Tensor, nn

from tokenmixers.errors import UsageError
from tokenmixers.integrations.dry_run import WeightMismatchError, dry_run_load
from tokenmixers.integrations.swapping.record import KEY, validate_record
from tokenmixers.integrations.timm.adapter import find_adapters
from tokenmixers.integrations.timm.plan import Plan
from tokenmixers.integrations.timm.record import ARCHITECTURE, SITE_FIELDS, VERSION, normalize_path, plan_recorded_swap
from tokenmixers.integrations.timm.swap import create_adapters, install_adapters, swap_mixers
from tokenmixers.integrations.weight_files import validate_archive_size
from tokenmixers.state_dicts import match_keys, unwrap_keys, validate_storage
from tokenmixers.utils.torch_private import tree_leaves

Options = dict[str, Any]
StateDict = dict[str, Tensor]

_SELECTORS = {"swap_stages": "stages", "swap_depths": "depths", "swap_names": "names"}
_BLOCK_COUNT_NAME = re.compile("depth|layers|blocks")
_MAX_PRUNED_BLOCKS = 1024
_NO_SOURCE = dict.fromkeys(("source", "file", "url", "hf_hub_id", "hf_hub_filename"))

default_cfgs: dict[str, Options] = {ARCHITECTURE: {}}  # `register_model` reads this. A model uses its base's config.


@register_model
def tokenmixers_swap(
    pretrained: bool = False,
    pretrained_cfg: Options | str | None = None,
    pretrained_cfg_overlay: Options | None = None,
    pretrained_model_args: Options | None = None,
    cache_dir: str | Path | None = None,
    **kwargs: Any,
) -> nn.Module:
    """The timm model `base`, with `mixer` swapped in. `pretrained=True` loads the base's weights before the swap.

    `swap_stages`, `swap_depths` and `swap_names` select sites, and `mixer_NAME` is the mixer's option NAME. All other
    keywords go to the base. A saved model passes its swap record instead, and its weights load after the swap.
    """
    swap_args, base_args = _split_arguments(kwargs)
    cfg = resolve_pretrained_cfg(ARCHITECTURE, pretrained_cfg, pretrained_cfg_overlay).to_dict()
    if KEY not in swap_args:
        # timm's scripts pass this entry point's default configuration, with the user's overrides merged into it.
        defaults = PretrainedCfg(architecture=ARCHITECTURE).to_dict()
        overrides = {key: value for key, value in cfg.items() if value != defaults.get(key)}
        return _create_and_swap(swap_args, base_args, pretrained, overrides | (pretrained_cfg_overlay or {}), cache_dir)

    saved_swap_args, saved_args = _split_arguments(pretrained_model_args or kwargs)
    if swap_args != saved_swap_args:
        raise UsageError("A saved model's base and mixers cannot be overridden. Load it, then call swap_mixers.")
    record = swap_args[KEY]
    validate_record(record, VERSION, SITE_FIELDS)
    if not timm.is_model(record["base"]) or record["base"] == ARCHITECTURE:
        raise UsageError(f"The saved model's base, {record['base']!r}, is not an architecture that timm knows.")
    cfg["architecture"] = record["base"]
    if not pretrained:
        model = timm.create_model(record["base"], pretrained_cfg=cfg, **base_args)
        _apply_record(model, record, base_args)
        return model
    weights = _read_weights(cfg, cache_dir)
    if _get_structural_arguments(base_args) != _get_structural_arguments(saved_args):
        return _load_adapted_model(record, cfg, saved_args, base_args, weights)
    return _load_saved_model(record, cfg, base_args, weights)[0]


def _split_arguments(kwargs: Options) -> tuple[Options, Options]:
    """The keywords that describe the swap, and those of the base."""
    swap_keys = {key for key in kwargs if key in (KEY, "base", "mixer") or key.startswith(("mixer_", "swap_"))}
    return {key: kwargs[key] for key in swap_keys}, {key: kwargs[key] for key in kwargs if key not in swap_keys}


def _get_structural_arguments(base_args: Options) -> Options:
    """The arguments that could change the keys or shapes of the state dict."""
    return {key: value for key, value in base_args.items() if not key.endswith(("_rate", "device", "dtype"))}


def _drop_device(base_args: Options) -> Options:
    return {key: value for key, value in base_args.items() if key != "device"}


def _create_and_swap(
    swap_args: Options, base_args: Options, pretrained: bool, overlay: Options, cache_dir: str | Path | None
) -> nn.Module:
    if not isinstance(swap_args.get("base"), str) or "mixer" not in swap_args:
        raise UsageError(f"{ARCHITECTURE} needs base= and mixer=, such as base='vit_tiny_patch16_224', mixer='finch'.")
    try:
        json.dumps(swap_args)
    except TypeError as error:
        raise UsageError(
            f"timm saves these arguments as JSON ({error}). Use strings, numbers, lists and dicts, or call swap_mixers."
        ) from error
    base, mixer = swap_args.pop("base"), swap_args.pop("mixer")
    options = {_SELECTORS.get(key, key.removeprefix("mixer_")): value for key, value in swap_args.items()}
    model = timm.create_model(base, pretrained, pretrained_cfg_overlay=overlay, cache_dir=cache_dir, **base_args)
    swap_mixers(model, mixer, **options)
    if pretrained:
        _validate_base_weights(model, overlay)
    return model


def _validate_base_weights(model: nn.Module, overlay: Options) -> None:
    """Reject base weights that contain mixers: timm ignores unexpected keys whenever it also drops a classifier."""
    has_file = "file" in overlay and not overlay.get("custom_load")
    base_weights = unwrap_keys(overlay.get("state_dict") or (load_state_dict(overlay["file"]) if has_file else {}))
    keys = (f"{path}.{key}" for path, adapter in find_adapters(model).items() for key in adapter.state_dict())
    if any(".mixer." in key and key in base_weights for key in keys):
        raise UsageError(
            "Pretrained weights load before the swap, so the mixer weights in this state dict would be discarded. "
            "Pass it as checkpoint_path= (--initial-checkpoint), or load a saved model with 'local-dir:'."
        )


def _apply_record(model: nn.Module, record: Options, base_args: Options, plan: Plan | None = None) -> Plan:
    """Swap `model` as recorded. Pass the `plan` of an identical model to skip the probe."""
    if plan is None:
        plan = plan_recorded_swap(model, record, is_pruned=bool(base_args.get("features_only")))
    install_adapters(model, create_adapters(model, plan), plan.orphans)
    return plan


def _read_weights(cfg: Options, cache_dir: str | Path | None) -> StateDict:
    """timm resolves the source, which may be a hub or a URL, and passes the state dict to `filter_fn`."""
    weights: StateDict = {}

    def capture_weights(state_dict: StateDict, _: nn.Module) -> StateDict:
        weights.update(unwrap_keys(state_dict))
        return {}

    if cfg.get("file"):  # A local file, or the directory of a "local-dir:" model.
        location = Path(cfg["file"])
        for path in (location, *location.glob("*.bin"), *location.glob("*.pt*")):
            validate_archive_size(path)
    source_cfg = cfg | {"classifier": None, "first_conv": None, "custom_load": False}
    load_pretrained(nn.Module(), source_cfg, filter_fn=capture_weights, cache_dir=cache_dir)
    validate_storage(weights, "The saved model")
    return weights


def _load_saved_model(
    record: Options, cfg: Options, base_args: Options, weights: StateDict
) -> tuple[nn.Module, StateDict]:
    """The saved model, and the state dict of its base, which shares memory with it outside the swapped sites."""

    def load_model(base_args: Options, plan: Plan | None) -> tuple[nn.Module, StateDict, Plan]:
        model = timm.create_model(record["base"], pretrained_cfg=cfg, **base_args)
        base_weights = model.state_dict()
        plan = _apply_record(model, record, base_args, plan)
        model.load_state_dict(match_keys(weights, model))
        return model, base_weights, plan

    # timm's constructors allocate a list item for each block before any tensor, which a dry run cannot limit.
    for name in filter(_BLOCK_COUNT_NAME.search, base_args):
        block_count = sum(abs(count) for count in tree_leaves(base_args[name]) if isinstance(count, int | float))
        if block_count > len(weights) + _MAX_PRUNED_BLOCKS:
            raise WeightMismatchError(f"{name} sums to {block_count:,}, but {len(weights):,} tensors are stored.")
    *_, plan = dry_run_load(lambda: load_model(_drop_device(base_args), None), weights)
    return load_model(base_args, plan)[:2]


def _load_adapted_model(
    record: Options, cfg: Options, saved_args: Options, base_args: Options, weights: StateDict
) -> nn.Module:
    """Let timm adapt the base's weights to a new image size or head, then swap and copy the mixers' weights."""
    saved_model, base_weights = _load_saved_model(record, cfg, saved_args, weights)
    base_cfg = cfg | _NO_SOURCE | {"state_dict": base_weights}
    model = timm.create_model(record["base"], True, base_cfg, pretrained_model_args=saved_args, **base_args)
    for module in model.modules():
        getattr(module, "pretrained_cfg", {}).pop("state_dict", None)

    def plan_on_meta() -> Plan:  # The probe runs at the file's input size, which no stored weight limits.
        meta_model = timm.create_model(record["base"], pretrained_cfg=cfg, **_drop_device(base_args))
        return _apply_record(meta_model, record, base_args)

    _apply_record(model, record, base_args, dry_run_load(plan_on_meta, model.state_dict() | weights))
    saved_adapters = {normalize_path(path): adapter for path, adapter in find_adapters(saved_model).items()}
    for path, adapter in find_adapters(model).items():
        adapter.load_state_dict(saved_adapters[normalize_path(path)].state_dict())
    return model
