"""The model file: safetensors, with its configuration in the metadata (docs/formats.md)."""

from pathlib import Path

from safetensors import SafetensorError

from tokenmixers.errors import UsageError
from tokenmixers.integrations.vct.config import VCTConfig
from tokenmixers.integrations.vct.version_1 import migrate_weights
from tokenmixers.integrations.vct.video_model import VideoModel
from tokenmixers.state_dicts import unwrap_keys, unwrap_model
from tokenmixers.utils.records import EXTRA_STATE_KEY, read_record_file, write_record_file

METADATA_KEY = "tokenmixers.vct"


def save_model(model: VideoModel, path: str | Path) -> None:
    """Save `model`, which may be wrapped by DDP or `torch.compile`, as one safetensors file."""
    model = unwrap_model(model)
    weights = {name: value for name, value in unwrap_keys(model.state_dict()).items() if name != EXTRA_STATE_KEY}
    write_record_file(path, METADATA_KEY, model.config.to_json(), weights)


def load_model(path: str | Path) -> VideoModel:
    """Load a model file of any version, in evaluation mode, in float32 and on the CPU."""
    if Path(path).is_dir():
        raise UsageError(f"{path} is a directory. Pass the model file, such as runs/finch-seed0/model.safetensors.")
    try:
        record, weights = read_record_file(path, METADATA_KEY)
        config, version = VCTConfig.from_json(record)
        weights = unwrap_keys(weights)
        return VideoModel.from_weights(config, migrate_weights(weights, config) if version == 1 else weights).eval()
    except KeyError as error:
        raise UsageError(f"{path} is not an ATEM model: it lacks {error}.") from error
    except (OSError, SafetensorError, ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"Cannot load the model {path}: {error}") from error
