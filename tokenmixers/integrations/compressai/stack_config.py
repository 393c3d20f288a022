"""The configuration of a mixer stack, and how a module records it in its state dict."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_int, require_version
from tokenmixers.mixers import MixerStack, create_stack
from tokenmixers.mixers.spec import parse_mixer_specs
from tokenmixers.utils.records import tensor_to_text, text_to_tensor

RECORD_VERSION = 2


@dataclass(frozen=True)
class StackConfig:
    """The arguments of a mixer stack, other than its width and direction."""

    mixers: list[str]
    """The labels of the specs."""
    depth: int
    window: int | None
    options: dict[str, Any]

    @classmethod
    def from_arguments(
        cls, mixer: str | Sequence[str], depth: int | None, window: int | None, options: dict[str, Any]
    ) -> "StackConfig":
        """Validate a user's arguments, and resolve aliases and defaults."""
        if not (specs := parse_mixer_specs(mixer)):
            raise UsageError(f"mixer must name at least one mixer, got {mixer!r}.")
        classes = [spec.mixer_class for spec in specs]
        spec_options = {name for spec in specs for name in spec.options}
        depth = len(classes) if depth is None else depth
        require_int(1, depth=depth)
        if window is not None:
            require_int(2, window=window)
        for mixer_cls in classes:
            if mixer_cls.capabilities.has_max_len and window is None:
                raise UsageError(
                    f"{mixer_cls.get_label()} has a maximum sequence length, and a codec takes images of any size. "
                    "Pass window=8, for example, to mix within windows of 8 x 8 tokens."
                )
        if fixed := sorted((options.keys() | spec_options) & {"dim", "causal", "max_len"}):
            raise UsageError(f"The codec sets {' and '.join(fixed)}. Remove that option.")
        defaults = {} if "rotary" in options else {"rotary": True}  # These codecs have no position embedding.
        if "rotary" in spec_options:  # A shared default would conflict with that spec.
            specs = [replace(spec, options=spec.select_options(defaults) | spec.options) for spec in specs]
        elif any(spec.select_options(defaults) for spec in specs):
            options = defaults | options
        try:
            options = json.loads(json.dumps(options))
        except TypeError as error:
            raise UsageError(f"Mixer options are saved as JSON, so they must be JSON-serializable: {error}.") from error
        return cls([spec.label for spec in specs], int(depth), window and int(window), options)

    def build_stack(self, dim: int, causal: bool) -> MixerStack:
        return create_stack(self.mixers, dim, self.depth, causal, self.window and self.window**2, **self.options)


class RecordedModule(nn.Module):
    """A module whose state dict includes its configuration, `record`, as JSON in a uint8 tensor.

    The weights do not determine it: `identity` and `pooling` have the same ones, and `window` affects none.
    """

    record: dict[str, Any]

    def get_extra_state(self) -> Tensor:
        # Version 2 only adds options to the mixers' names, so earlier releases can open a model that has none.
        version = RECORD_VERSION if any(":" in mixer for mixer in self.record["recipe"]["mixers"]) else 1
        return text_to_tensor(json.dumps({"version": version} | self.record, sort_keys=True))

    def set_extra_state(self, state: Tensor) -> None:
        if (record := read_record(state)) != self.record:
            raise UsageError(f"The weights are for {record}, but this {type(self).__name__} is {self.record}.")


def read_record(state: Tensor) -> dict[str, Any]:
    record = json.loads(tensor_to_text(state))
    require_version("The model", record.pop("version"), RECORD_VERSION)
    return record
