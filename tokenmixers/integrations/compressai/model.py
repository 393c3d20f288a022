"""An image codec with a hyperprior and a mixer for its context model."""

import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from compressai.latent_codecs import HyperpriorLatentCodec
from compressai.models import MeanScaleHyperprior, SimpleVAECompressionModel
from compressai.registry import register_model
from torch import Tensor

from tokenmixers.errors import UsageError, require_int
from tokenmixers.integrations.coding import DecodeError
from tokenmixers.integrations.coding.weights import compute_weights_checksum
from tokenmixers.integrations.compressai.hyper import ExactHyperLatentCodec
from tokenmixers.integrations.compressai.initialization import create_resettable
from tokenmixers.integrations.compressai.latent_codec import MixerLatentCodec
from tokenmixers.integrations.compressai.stack_config import read_record
from tokenmixers.integrations.dry_run import dry_run_load
from tokenmixers.ops.validation import describe_value
from tokenmixers.state_dicts import match_keys, unwrap_keys, validate_storage
from tokenmixers.utils.records import EXTRA_STATE_KEY

STREAM_VERSION = 1
_CHECKSUMS = struct.Struct("<BII")  # the version, and the CRC-32s of the decoder's weights and of the image's data
_LATENT_STRIDE, _HYPER_STRIDE = 16, 64


@register_model("mixer-hyperprior")
class MixerHyperprior(SimpleVAECompressionModel):
    """The transforms of Minnen et al. 2018 (arXiv 1809.02736), with `MixerLatentCodec` for the masked convolution.

    It takes images of any size. `decompress` gives the encoder's symbols on any machine, or raises `DecodeError`.

    Args:
        N: The number of channels of the transforms, as in CompressAI's `mbt2018`.
        M: The number of channels of the latent.
        mixer: The spec of a causal mixer, such as "cnn:kernel_size=5", or a list of specs for a hybrid stack.
        **options: Passed to `MixerLatentCodec`, such as `dim`, `depth` and `window`.
    """

    def __init__(self, N: int = 192, M: int = 192, mixer: str | Sequence[str] = "finch", **options: Any) -> None:
        super().__init__()
        require_int(1, N=N, M=M)
        codec = MixerLatentCodec(M, mixer, side_channels=2 * M, **options)
        base_model = create_resettable(MeanScaleHyperprior, N, M)
        self.N, self.M, self.g_a, self.g_s = N, M, base_model.g_a, base_model.g_s
        self.latent_codec = HyperpriorLatentCodec(
            {"y": codec, "hyper": ExactHyperLatentCodec(N, base_model.h_a, base_model.h_s)}
        )

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Tensor]) -> "MixerHyperprior":
        """A new model with the sizes, mixers and weights of `state_dict`."""
        validate_storage(state_dict := unwrap_keys(state_dict), "The state dict")
        if (key := f"latent_codec.y.{EXTRA_STATE_KEY}") not in state_dict:
            raise UsageError(f"This is not the state dict of a {cls.__name__}: it lacks {key!r}.")

        def load_weights() -> "MixerHyperprior":
            record = read_record(state_dict[key])
            config, last_weight = record["recipe"], state_dict["g_a.6.weight"]
            sizes = {"M": last_weight.shape[0], "N": last_weight.shape[1], "dim": record["dim"]}
            model = cls(
                mixer=config["mixers"], depth=config["depth"], window=config["window"], **sizes, **config["options"]
            )
            model.to(last_weight.dtype).load_state_dict(match_keys(state_dict, model))
            return model

        dry_run_load(load_weights, state_dict)
        return load_weights()

    def forward(self, x: Tensor) -> dict[str, Any]:
        _validate_images(x)
        out = super().forward(x)
        return out | {"x_hat": out["x_hat"][:, :, : x.shape[2], : x.shape[3]]}

    @torch.no_grad()
    def compress(self, x: Tensor) -> dict[str, Any]:
        """x (B, 3, H, W) -> "strings", three lists of B (y, z and their checksums), and "shape", which is (H, W)."""
        _validate_images(x)
        out, size, decoder_checksum = super().compress(x), (x.shape[2], x.shape[3]), self._compute_decoder_checksum()
        checksums = [
            _CHECKSUMS.pack(STREAM_VERSION, decoder_checksum, _compute_data_checksum(y, z, size))
            for y, z in zip(*out["strings"], strict=True)
        ]
        return out | {"strings": [*out["strings"], checksums], "shape": size}

    @torch.no_grad()
    def decompress(self, strings: list[list[bytes]], shape: Sequence[int]) -> dict[str, Any]:
        self._verify_checksums(strings, shape)  # CompressAI's coder, which reads z, has no bounds checks.
        y_size, z_size = ([-(-length // stride) for length in shape] for stride in (_LATENT_STRIDE, _HYPER_STRIDE))
        y_hat = self.latent_codec.decompress(strings[:2], {"y": (self.M, *y_size), "hyper": z_size})["y_hat"]
        return {"x_hat": self.g_s(y_hat)[:, :, : shape[0], : shape[1]].clamp(0, 1), "y_hat": y_hat}

    def _verify_checksums(self, strings: list[list[bytes]], shape: Sequence[int]) -> None:
        decoder_checksum = self._compute_decoder_checksum()
        try:
            images = [
                (_CHECKSUMS.unpack(stored), _compute_data_checksum(y, z, shape))
                for y, z, stored in zip(*strings, strict=True)
            ]
        except (struct.error, TypeError, ValueError) as error:
            raise DecodeError("strings and shape are truncated, or are not as compress returned them.") from error
        for (version, stored_decoder_checksum, stored_data_checksum), data_checksum in images:
            if version != STREAM_VERSION:
                raise DecodeError(f"The strings are damaged, or have version {version} and need a newer tokenmixers.")
            if stored_data_checksum != data_checksum:
                raise DecodeError(f"The strings are damaged, or were not compressed with shape={shape}.")
            if stored_decoder_checksum != decoder_checksum:
                raise DecodeError("The strings were compressed by a model with other weights.")

    def _compute_decoder_checksum(self) -> int:
        return compute_weights_checksum(self, skip=("g_a.", "latent_codec.hyper.h_a."))


def _compute_data_checksum(y: bytes, z: bytes, size: Sequence[int]) -> int:
    return zlib.crc32(struct.pack("<III", *size, len(y)) + y + z)


def _validate_images(x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dim() != 4 or x.shape[1] != 3 or not x.is_floating_point() or not x.numel():
        raise UsageError(f"Images must be a floating-point tensor (B, 3, H, W) from 0 to 1, got {describe_value(x)}.")
