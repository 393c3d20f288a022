"""A frame transform and an entropy model, with the interface of CompressAI's models (docs/codec.md)."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from tokenmixers.errors import UsageError
from tokenmixers.integrations.coding import DecodeError, Distribution, SymbolReader
from tokenmixers.integrations.coding.weights import compute_weights_checksum, copy_as_float64
from tokenmixers.integrations.dry_run import create_on_cpu, dry_run_load
from tokenmixers.integrations.vct.blocks import ContextCache, get_group_size
from tokenmixers.integrations.vct.config import DCT, LEARNED, VCTConfig
from tokenmixers.integrations.vct.frames import FrameCoder, predict_frame
from tokenmixers.integrations.vct.model import EntropyModel
from tokenmixers.integrations.vct.samples import validate_chroma, validate_finite
from tokenmixers.integrations.vct.transform import Transform, create_dct
from tokenmixers.state_dicts import match_keys, unwrap_keys, unwrap_model, validate_storage
from tokenmixers.utils.records import EXTRA_STATE_KEY, tensor_to_text, text_to_tensor

MAX_SYMBOL_BITS = 24  # the range coder's cost for the least likely symbol
_IMAGE_MODEL_PREFIX = "transform.image_model."
_CLIP_HEADER = struct.Struct("<dI")  # in a clip's first string: the step, and the CRC-32 of the weights

Frames = Tensor | Sequence[Tensor]


class VideoModel(nn.Module):
    """A video compression model after VCT (Mentzer et al. 2022, arXiv 2206.07307).

    Frames are floats from 0 to 1, of any size. A tensor (T, 3, H, W) is one clip, and results have the format of
    CompressAI's image models. A list of T tensors (N, 3, H, W) is N clips, and results have the format of its video
    models. `quant_step` may be any step in the model's range, and defaults to the lower median of its steps.
    """

    def __init__(self, config: VCTConfig, transform: Transform | None = None) -> None:
        super().__init__()
        self.config = config
        self.transform = _create_transform(config) if transform is None else transform
        magnitude = create_on_cpu(lambda: self.transform.estimate_magnitude(config.central_step))
        self.entropy = EntropyModel(config, magnitude)
        self._clip_states: dict[str, tuple[Tensor, Any]] = {}  # by method prefix: the last x_hat and the context

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_clip_states": {}}

    @classmethod
    def from_image_model(cls, image_model: nn.Module, config: VCTConfig) -> "VideoModel":
        """Create a model with a copy of a CompressAI image model's g_a and g_s, which set `patch` and `channels`."""
        from tokenmixers.integrations.vct.learned import PretrainedTransform, get_architecture

        name, arguments = get_architecture(unwrap_model(image_model))
        transform = PretrainedTransform(name, arguments, unwrap_keys(image_model.state_dict()))
        config = replace(config, transform=name, transform_arguments=arguments, channels=transform.channels)
        return cls(replace(config, patch=transform.patch), transform)

    @classmethod
    def from_weights(cls, config: VCTConfig, weights: dict[str, Tensor]) -> "VideoModel":
        def load_weights() -> "VideoModel":
            transform = None
            if config.transform not in (DCT, LEARNED):
                from tokenmixers.integrations.vct.learned import PretrainedTransform

                image_keys = (key for key in weights if key.startswith(_IMAGE_MODEL_PREFIX))
                image_weights = {key.removeprefix(_IMAGE_MODEL_PREFIX): weights[key] for key in image_keys}
                transform = PretrainedTransform(config.transform, config.transform_arguments, image_weights)
            model = cls(config, transform)
            model.load_state_dict(match_keys(weights | {EXTRA_STATE_KEY: model.get_extra_state()}, model))
            return model

        dry_run_load(load_weights, weights)
        with torch.random.fork_rng([]):  # Loading must not advance the caller's random number generator.
            return load_weights()

    @classmethod
    def from_state_dict(cls, state_dict: dict[str, Tensor]) -> "VideoModel":
        """Rebuild a model from its `state_dict()`, which includes the configuration."""
        validate_storage(state_dict := unwrap_keys(state_dict), "The state dict")
        if EXTRA_STATE_KEY not in state_dict:
            raise UsageError("state_dict has no VideoModel configuration. To open a model file, call load_model.")
        config, _ = VCTConfig.from_json(tensor_to_text(state_dict[EXTRA_STATE_KEY]))
        return cls.from_weights(config, state_dict)

    def get_extra_state(self) -> Tensor:
        """The configuration as bytes, since the weights alone identify neither the mixers nor the quantizer steps."""
        return text_to_tensor(self.config.to_json())

    def set_extra_state(self, state: Tensor) -> None:
        config, _ = VCTConfig.from_json(tensor_to_text(state))
        if config != self.config:
            raise UsageError(f"The state dict is of another model: {config}. Use from_state_dict.")

    def update(self, *_: object, **__: object) -> bool:
        """Return False: there are no CDF tables to update, since the coder computes each probability."""
        return False

    def aux_loss(self) -> Tensor:
        """Return zero, of shape (1,): there is no entropy bottleneck."""
        return 0 * self.entropy.rate_direction[:1]

    def forward(self, frames: Frames, quant_step: float | None = None) -> dict[str, Any]:
        """Return `x_hat` and `likelihoods`. In training, a learned transform's rate is estimated with uniform noise."""
        clip = _to_frame_list(frames)
        cache = self._create_cache(clip[0], quant_step)
        x_hats, likelihoods = zip(*(self._estimate_frame(frame, cache) for frame in clip), strict=True)
        if isinstance(frames, Tensor):
            return {"x_hat": torch.cat(x_hats), "likelihoods": {"y": torch.cat(likelihoods)}}
        labels = ["keyframe"] + ["inter"] * (len(clip) - 1)
        return {"x_hat": list(x_hats), "likelihoods": list(map(_label_likelihoods, labels, likelihoods))}

    def compress(self, frames: Frames, quant_step: float | None = None) -> Any:
        """Return `{"strings", "shape"}` for a tensor, or the strings and the shape of each frame for a list."""
        clip = _to_frame_list(frames)
        coders = self._create_coders(len(clip[0]), clip[0].shape[2:], quant_step)
        strings = [
            [coder.encode_frame(levels).payload for coder, levels in zip(coders, self._to_levels(frame), strict=True)]
            for frame in clip
        ]
        strings[0] = self._prepend_clip_header(strings[0], coders[0].step)
        if isinstance(frames, Tensor):
            return {"strings": strings, "shape": coders[0].size}
        return [[frame] for frame in strings], [coders[0].size] * len(clip)

    def decompress(self, strings: Sequence[Any], shape: Sequence[Any]) -> Any:
        """Invert `compress`. Returns `{"x_hat"}` for a tensor, or a list of frames."""
        is_frame_list = isinstance(shape[0], Sequence)
        payloads = [list(frame[0] if is_frame_list else frame) for frame in strings]
        if not payloads or len(payloads[0][0]) < _CLIP_HEADER.size:
            raise DecodeError("strings is empty or truncated.")
        step, checksum = _CLIP_HEADER.unpack_from(payloads[0][0])
        if checksum != compute_weights_checksum(self):  # The symbol checksums cannot detect a change in g_s.
            raise DecodeError("strings was encoded with other weights, or is corrupt.")
        payloads[0] = [string[_CLIP_HEADER.size :] for string in payloads[0]]
        coders, frames = self._create_coders(len(payloads[0]), shape[0] if is_frame_list else shape, step), []
        for frame in payloads:
            levels = [
                coder.decode_frame(SymbolReader(payload))[1] for coder, payload in zip(coders, frame, strict=True)
            ]
            frames.append(self._from_levels(validate_finite(torch.stack(levels))).clamp(0, 1))
        return frames if is_frame_list else {"x_hat": torch.cat(frames)}

    # CompressAI's video evaluator calls the next four methods once per frame. It passes the last reconstruction as
    # x_ref, but this model needs symbols. So the model stores the context, and uses x_ref only to identify the clip.

    def forward_keyframe(self, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
        return self._forward_frame("keyframe", x, self._create_cache(_to_frame_list([x])[0], None))

    def forward_inter(self, x: Tensor, x_ref: Tensor) -> tuple[Tensor, dict[str, Any]]:
        return self._forward_frame("inter", x, self._get_clip_state("forward", x, x_ref))

    def encode_keyframe(self, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
        coders = self._create_coders(len(_to_frame_list([x])[0]), x.shape[2:], None)
        x_hat, strings = self._encode_frame(x, coders)
        return x_hat, {"strings": [self._prepend_clip_header(strings, coders[0].step)], "shape": x.shape[2:]}

    def encode_inter(self, x: Tensor, x_ref: Tensor) -> tuple[Tensor, dict[str, Any]]:
        x_hat, strings = self._encode_frame(x, self._get_clip_state("encode", x, x_ref))
        return x_hat, {"strings": {"inter": [strings]}, "shape": {"inter": x.shape[2:]}}

    def _forward_frame(self, label: str, x: Tensor, cache: ContextCache) -> tuple[Tensor, dict[str, Any]]:
        x_hat, likelihoods = self._estimate_frame(x, cache)
        self._clip_states["forward"] = x_hat.detach().clamp(0, 1), cache
        return x_hat, _label_likelihoods(label, likelihoods)

    def _encode_frame(self, x: Tensor, coders: list[FrameCoder]) -> tuple[Tensor, list[bytes]]:
        """Return the decoder's reconstruction of `x`, and one string for each clip."""
        coded = [
            coder.encode_frame(levels, reconstruct=True)
            for coder, levels in zip(coders, self._to_levels(x), strict=True)
        ]
        x_hat = self._from_levels(validate_finite(torch.stack([cast(Tensor, frame.levels) for frame in coded])))
        self._clip_states["encode"] = x_hat.clamp(0, 1), coders
        return x_hat.clamp(0, 1), [frame.payload for frame in coded]

    def _get_clip_state(self, prefix: str, x: Tensor, x_ref: Tensor) -> Any:
        last, context = self._clip_states.get(prefix, (torch.empty(0), None))
        if _to_frame_list([x])[0].shape != last.shape:
            raise UsageError(
                f"{prefix}_inter on a frame {tuple(x.shape)} must follow {prefix}_keyframe on one of that shape."
            )
        is_valid = isinstance(x_ref, Tensor) and x_ref.shape == last.shape
        if not is_valid or not torch.allclose(x_ref.to(last).clamp(0, 1), last, 0, 1 / 255, equal_nan=True):
            raise UsageError(
                f"x_ref is not the frame that the last {prefix}_keyframe or {prefix}_inter returned. The model codes "
                "one clip at a time, in order; put several clips in one batch."
            )
        return context

    def _create_cache(self, frame: Tensor, quant_step: float | None) -> ContextCache:
        step = self.config.resolve_quant_step(quant_step)
        return ContextCache(self.entropy, (len(frame), *frame.shape[2:]), step, get_group_size(self.config.dim))

    def _estimate_frame(self, frame: Tensor, cache: ContextCache) -> tuple[Tensor, Tensor]:
        """A frame's reconstruction, and the likelihoods (N, C, h, w) of its symbols."""
        likelihoods = []

        def append_likelihoods(predicted: Distribution, symbols: Tensor, scaled: Tensor) -> None:
            targets = scaled + torch.rand_like(scaled) - 0.5 if self.training and scaled.requires_grad else symbols
            likelihoods.append(predicted.compute_likelihoods(targets, MAX_SYMBOL_BITS))

        _, levels = predict_frame(cache, self.transform, self._to_levels(frame), append_likelihoods)
        return self._from_levels(cast(Tensor, levels)), cache.merge_blocks(likelihoods).movedim(-1, 1)

    def _create_coders(self, clip_count: int, size: Sequence[int], quant_step: float | None) -> list[FrameCoder]:
        step, entropy = self.config.resolve_quant_step(quant_step), copy_as_float64(self.entropy)
        group_size = get_group_size(self.config.dim)
        return [FrameCoder(entropy, self.transform, (size[0], size[1]), step, group_size) for _ in range(clip_count)]

    def _prepend_clip_header(self, strings: list[bytes], step: float) -> list[bytes]:
        header = _CLIP_HEADER.pack(step, compute_weights_checksum(self))
        return [header + string for string in strings]

    def _to_levels(self, frame: Tensor) -> Tensor:
        if self.config.color == "yuv420":
            validate_chroma("A frame", frame.movedim(1, -1))
        return frame.movedim(1, -1) * 255

    def _from_levels(self, levels: Tensor) -> Tensor:
        return (levels.movedim(-1, 1) / 255).to(self.entropy.cur_position)


def _create_transform(config: VCTConfig) -> Transform:
    if config.transform == DCT:
        return create_dct(config)
    if config.transform != LEARNED:
        raise UsageError(f"For the transform {config.transform!r}, call VideoModel.from_image_model.")
    from tokenmixers.integrations.vct.learned import LearnedTransform

    return LearnedTransform(config.patch, config.latent_channels, config.color)


def _to_frame_list(frames: Frames) -> list[Tensor]:
    clip = [frame[None] for frame in frames] if isinstance(frames, Tensor) else list(frames)
    shapes = {tuple(frame.shape) for frame in clip}
    if len(shapes) != 1 or clip[0].dim() != 4 or clip[0].shape[1] != 3 or not clip[0].is_floating_point():
        actual = tuple(frames.shape) if isinstance(frames, Tensor) else f"a list of {sorted(shapes)}"
        raise UsageError(
            f"Frames must be floats from 0 to 1: a tensor (T, 3, H, W) or a list of equal (N, 3, H, W); got {actual}."
        )
    return clip


def _label_likelihoods(label: str, likelihoods: Tensor) -> dict[str, Any]:
    """CompressAI's video tools also expect a hyperprior z. This model has none, so z has likelihood 1."""
    return {label: {"y": likelihoods, "z": likelihoods.new_ones(len(likelihoods), 1, 1, 1)}}
