"""The names and shapes that official checkpoints give to the model's parameters."""

import re
from collections.abc import Mapping

from torch import Tensor

UNUSED_IN_GOOSE = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")
"""The first layer has no value residual, but the official training code stores these for it."""
_MODULE_NAMES = {"norm1": "ln1", "mixer": "att", "norm2": "ln2", "channel_mix": "ffn"}


def to_official_name(name: str) -> str:
    """The official name for a key of the model's state dict."""
    if match := re.match(r"stack\.(blocks\.\d+)\.(\w+)(.*)", name):
        return f"{match[1]}.{_MODULE_NAMES.get(match[2], match[2])}{match[3]}"
    return f"blocks.0.{name}" if name.startswith("ln0.") else name


def to_official_layout(state_dict: Mapping[str, Tensor], version: int, head_count: int) -> dict[str, Tensor]:
    """Views of the tensors of the model's `state_dict`, under their official names and in their official shapes."""
    views = {}
    for name, x in state_dict.items():
        suffix = name.rpartition(".")[2]
        if suffix in ("time_faaaa", "r_k") or (suffix, version) == ("time_decay", 5):
            x = x.view(head_count, -1)
        elif x.dim() == 1 and suffix not in ("weight", "bias", "time_first") and (suffix, version) != ("time_decay", 4):
            x = x.view(1, 1, -1)
        views[to_official_name(name)] = x
    # The rwkv package reads the head count from these two keys, and only after other keys have given it the version.
    return dict(sorted(views.items(), key=lambda item: item[0].endswith(("time_decay", "time_faaaa"))))
