"""Creates a model from a checkpoint."""

import torch
from torch import Tensor

from tokenmixers.errors import UsageError, require_int
from tokenmixers.integrations.rwkv.checkpoint.detection import detect_config, detect_version
from tokenmixers.integrations.rwkv.checkpoint.from_transformers import convert_to_official, is_from_transformers
from tokenmixers.integrations.rwkv.checkpoint.layout import UNUSED_IN_GOOSE, to_official_name
from tokenmixers.integrations.rwkv.checkpoint.sources import CheckpointSource, open_checkpoint
from tokenmixers.integrations.rwkv.checkpoint.validation import (
    is_finite,
    validate_dense_floats,
    validate_finite,
    validate_shapes,
)
from tokenmixers.integrations.rwkv.config import OFFICIAL_NORM_EPS, validate_dtype
from tokenmixers.integrations.rwkv.model import RWKVLanguageModel
from tokenmixers.integrations.weight_files import verify_checksums
from tokenmixers.utils.devices import resolve_device


def load_rwkv(
    source: CheckpointSource,
    *,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
    norm_eps: float | None = None,
    rescaled_every: int | None = None,
) -> RWKVLanguageModel:
    """Load an RWKV-4, 5.2, 6 or 7 model. Its version and sizes are detected from the weights, which are copied.

    Args:
        source: an official .pth or safetensors file, or its state dict; or transformers' RWKV-4 as a directory, a file,
            a state dict or the model itself.
        dtype: float32, float64, bfloat16 or float16.
        device: the device of the parameters.
        norm_eps: transformers' `layer_norm_epsilon`, for weights that come without their config.json.
        rescaled_every: for weights taken from transformers after it ran in evaluation mode, its `rescale_every`,
            which is then undone. 0 loads them unchanged.

    Raises:
        UsageError: if `source` is damaged, incomplete or in an unsupported format.
    """
    validate_dtype(dtype)
    device = resolve_device(device)
    if rescaled_every is not None:
        require_int(0, rescaled_every=rescaled_every)
    checkpoint = open_checkpoint(source)
    weights, label, stored_eps = checkpoint.weights, checkpoint.label, OFFICIAL_NORM_EPS
    if is_from_transformers(weights):
        weights, stored_eps = convert_to_official(checkpoint, rescaled_every)
    elif rescaled_every:
        raise UsageError(f"rescaled_every={rescaled_every} applies only to weights from transformers, not to {label}.")
    version = detect_version(weights, label)
    unused = {name: weights.pop(name) for name in UNUSED_IN_GOOSE if version == 7 and name in weights}
    validate_dense_floats(weights, label)
    config = detect_config(weights, label, version, stored_eps if norm_eps is None else norm_eps)
    with torch.device("meta"):
        model = RWKVLanguageModel(config)
    validate_shapes(weights, model.get_official_views(), f"{label}, read as RWKV-{config.version},")
    for file in checkpoint.files:
        verify_checksums(file)

    def copy_weight(name: str, like: Tensor) -> Tensor:
        stored = weights[name]
        x = stored.reshape(like.shape).to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        if not is_finite(x):
            validate_finite(stored, f"{label}: {name}")
            raise UsageError(f"{label}: {name} has values too large for {dtype}.")
        return x

    state_dict = {name: copy_weight(to_official_name(name), x) for name, x in model.state_dict().items()}
    model.load_state_dict(state_dict, assign=True)
    model.stored_dtypes = {name: x.dtype for name, x in (weights | unused).items()}
    model.unused_weights = {name: x.to("cpu", copy=True) for name, x in unused.items()}
    return model.eval()
