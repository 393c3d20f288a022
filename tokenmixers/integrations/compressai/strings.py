"""A swapped model's strings, which decode to the encoder's symbols on any machine or raise (docs/formats.md).

The same strings, tables and table indexes give the same symbols, so a trailer holds checksums of those. A header marks
the strings as having a trailer: strings without either are CompressAI's own, which truncation must not imitate.
"""

import inspect
import json
import struct
import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from compressai.entropy_models import EntropyModel, GaussianConditional
from compressai.models import CompressionModel
from torch import Tensor

from tokenmixers.integrations.coding import DecodeError
from tokenmixers.integrations.compressai.float64_model import Float64Model
from tokenmixers.integrations.compressai.table_indexes import (
    DecoderTrace,
    EncoderTrace,
    IndexTrace,
    activate_trace,
    install_index_tracing,
)

VERSION = 2
_MAGIC = b"tmx"
# The magic, the version, and the complement of the number of boundary positions. The complement sets the top bit of
# byte 7, which is 0 in every rANS string: those start with the coder's little-endian state, which is below 2^63.
_HEADER = struct.Struct("<3sBi")
# The CRC-32s of the decoder's inputs and of the table indexes, the bit length of their count, the magic, the version.
_TRAILER = struct.Struct("<IIB3sB")
_ENCODER_ONLY = {"g_a", "h_a"}
_INDEX_MISMATCH = {
    1: "Strings of version 1 need the weights, machine, software, precision and thread count that encoded them.",
    2: "Decode with the weights that encoded, and check that compress and decompress call build_indexes alike.",
}


def install_checked_coding(model: CompressionModel) -> None:
    """Extend the methods of an image codec. Partials, unlike closures, survive deepcopy and pickle."""
    if not _is_image_codec(model):
        return
    vars(model).update(compress=partial(_compress, model), decompress=partial(_decompress, model))
    for module in model.modules():
        if isinstance(module, GaussianConditional):
            install_index_tracing(module)


def has_checked_coding(model: CompressionModel) -> bool:
    return "compress" in vars(model)


def _is_image_codec(model: Any) -> bool:
    """Whether it has the methods that CompressAI's image evaluator calls."""
    try:
        inspect.signature(type(model).decompress).bind(model, strings=[], shape=())
    except (AttributeError, TypeError):
        return False
    return True


@torch.no_grad()
def _compress(model: Any, x: Tensor, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Each image is coded separately, so that it decodes without the rest of its batch."""
    float64_model, results = Float64Model(model), []
    model_checksum = _compute_model_checksum(float64_model.copy)
    for image in x.split(1):
        with activate_trace(EncoderTrace()) as trace:
            result = float64_model.call_method("compress", image, *args, **kwargs)
        strings, positions = [string for (string,) in result["strings"]], trace.boundary_positions
        header = _HEADER.pack(_MAGIC, VERSION, ~len(positions)) + struct.pack(f"<{len(positions)}I", *positions)
        strings[0] = header + strings[0]
        count_bits = trace.count.bit_length()
        input_checksum = _compute_input_checksum(model_checksum, strings, result["shape"], count_bits)
        strings[-1] += _TRAILER.pack(input_checksum, trace.checksum, count_bits, _MAGIC, VERSION)
        results.append(result | {"strings": strings})
    batched_strings = zip(*(result["strings"] for result in results), strict=True)
    return _concatenate_results(results) | {"strings": list(map(list, batched_strings))}


@torch.no_grad()
def _decompress(model: Any, strings: list[list[bytes]], shape: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    if not strings or len(set(map(len, strings))) != 1 or not strings[0]:
        raise DecodeError("The strings are not as compress returned them: each list needs one string for each image.")
    images = [list(image_strings) for image_strings in zip(*strings, strict=True)]
    versions = list(map(_read_version, images))
    decode_natively = partial(type(model).decompress, model)
    if not any(versions):
        return _decode_unchecked(partial(decode_natively, strings, shape, *args, **kwargs))
    if not all(versions):
        raise DecodeError("The strings are damaged or truncated: only some images have a checksum trailer.")

    get_float64_model, compute_model_checksum = cache(partial(Float64Model, model)), cache(_compute_model_checksum)
    results = []
    for version, image_strings in zip(versions, images, strict=True):
        input_checksum, index_checksum, count_bits, _, _ = _TRAILER.unpack(image_strings[-1][-_TRAILER.size :])
        image_strings[-1] = image_strings[-1][: -_TRAILER.size]
        model_checksum = compute_model_checksum(get_float64_model().copy if version > 1 else model)
        if input_checksum != _compute_input_checksum(model_checksum, image_strings, shape, count_bits):
            raise DecodeError("The strings are damaged, or are of another shape, other weights or other coding tables.")
        trace, decode = IndexTrace(), decode_natively
        if version > 1:
            positions, image_strings[0] = _split_header(image_strings[0])
            trace = DecoderTrace(boundary_positions=positions)
            decode = partial(get_float64_model().call_method, "decompress")
        # With a wrong table, the rANS decoder reads up to 2 bytes a symbol, and it crashes past a string's end.
        padding = bytes(2 << count_bits if count_bits else 0)
        with activate_trace(trace):
            results.append(decode([[string + padding] for string in image_strings], shape, *args, **kwargs))
        if trace.checksum != index_checksum:
            raise DecodeError(f"The decoder's probabilities differ from the encoder's. {_INDEX_MISMATCH[version]}")
    return _concatenate_results(results)


def _read_version(strings: Sequence[bytes]) -> int:
    """Of one image's strings: 0 for CompressAI's own, 1 with a trailer, and 2 with a header too."""
    first, last = strings[0], strings[-1]
    # Every prefix of a header counts as one, so that no truncation removes it.
    has_header = _MAGIC.startswith(first[: len(_MAGIC)]) and (len(first) < _HEADER.size or first[7] >= 0x80)
    has_trailer = last[-4:-1] == _MAGIC
    if not (has_header or has_trailer):
        return 0
    if has_trailer and last[-1] > VERSION:
        raise DecodeError(f"The strings are damaged, or have version {last[-1]} and need a newer tokenmixers.")
    if not has_trailer or len(last) < _TRAILER.size or last[-1] != (2 if has_header else 1):
        raise DecodeError("The strings are damaged or truncated: the header or the checksum trailer is missing.")
    return last[-1]


def _split_header(string: bytes) -> tuple[list[int], bytes]:
    """The boundary positions, and CompressAI's string."""
    positions = struct.Struct(f"<{~_HEADER.unpack_from(string)[-1]}I")
    return list(positions.unpack_from(string, _HEADER.size)), string[_HEADER.size + positions.size :]


def _decode_unchecked(decode: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    warnings.warn(
        "These strings have no checksum trailer, so nothing shows whether they decode correctly. They "
        "need the machine, thread count, batch size and release of PyTorch that made them.",
        stacklevel=4,
    )
    result = decode()
    if any(isinstance(value, Tensor) and value.isnan().any() for value in result.values()):
        raise DecodeError("The strings decode to NaN: they are damaged, or come from another model or machine.")
    return result


def _compute_model_checksum(model: CompressionModel) -> int:
    """Of the decoder's vectors and tables. Its matrices are slow to read, and masked convolutions alter theirs."""
    weights = sorted(model.named_parameters(), key=lambda item: item[0])
    tensors = [weight for name, weight in weights if weight.dim() == 1 and not _ENCODER_ONLY & set(name.split("."))]
    for _, coder in sorted(model.named_modules(), key=lambda item: item[0]):
        if isinstance(coder, EntropyModel):
            tensors += [coder.quantized_cdf, coder.cdf_length, coder.offset]
    return zlib.crc32(torch.cat([tensor.detach().flatten().float() for tensor in tensors]).cpu().numpy().data)


def _compute_input_checksum(model_checksum: int, strings: Sequence[bytes], shape: Any, count_bits: int) -> int:
    """JSON makes a shape the same whether it holds tuples, lists or arrays."""
    layout = json.dumps([shape, count_bits, *map(len, strings)], sort_keys=True, default=lambda x: x.tolist())
    return zlib.crc32(b"".join([layout.encode(), *strings]), model_checksum)


def _concatenate_results(results: list[dict[str, Any]]) -> dict[str, Any]:
    """One result for the batch. What is not a batch of one tensor, such as the shape, is the first image's."""
    batched_keys = [key for key, value in results[0].items() if isinstance(value, Tensor) and value.dim() == 4]
    return results[0] | {key: torch.cat([result[key] for result in results]) for key in batched_keys}
