import gc
import io
import os
import random
import struct
import subprocess
import sys
import zlib
from dataclasses import replace
from fractions import Fraction

import pytest
import torch
from vct_cases import VARIANTS, assert_decodes, create_clip, create_codec, create_config, create_random_model

from tokenmixers import list_mixers
from tokenmixers.errors import UsageError
from tokenmixers.integrations.vct import Codec, DecodeError, VCTConfig, VideoModel
from tokenmixers.integrations.vct.bitstream import write_bitstream
from tokenmixers.integrations.vct.blocks import MAX_GROUP_SIZE

FILE_HEADER, FRAME_HEADER, MAX_PADDING = 43, 9, 8


@pytest.fixture
def codec(tmp_path):
    return create_codec(create_random_model(create_config("attention")), tmp_path / "model")


def rewrite_bitstream(codec, data, payloads=None, **changes):
    """A bitstream with a valid CRC, and a modified header or payloads."""
    stream, file = codec.open(data), io.BytesIO()
    write_bitstream(file, replace(stream.header, **changes), list(stream) if payloads is None else payloads)
    return file.getvalue()


def test_every_mixer_decodes_with_other_instruction_set_and_thread_count(tmp_path):
    frames, expected = create_clip(3, 20, 40), {}
    configs = {mixer: create_config(mixer, dim=32) for mixer in list_mixers()}
    for name, config in (
        configs | {name: create_config("attention", **VARIANTS[name]) for name in ("plain", "grouped")}
    ).items():
        codec = create_codec(create_random_model(config), tmp_path / f"{name}.model")
        (tmp_path / f"{name}.atem").write_bytes(codec.encode(frames).data)
        expected[name] = torch.stack([codec.symbols(frame) for frame in frames])
    program = """
import sys, torch
from pathlib import Path
from tokenmixers.integrations.vct import Codec
directory, symbols = Path(sys.argv[1]), {}
for path in directory.glob("*.model"):
    frames = Codec(path).decode(path.with_suffix(".atem").read_bytes())
    symbols[path.stem] = torch.stack([frame.symbols for frame in frames])
torch.save(symbols, directory / "symbols")
"""
    environment = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "SSE41"}
    environment |= {"OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "PASSIVE", "NUMBA_NUM_THREADS": "3"}
    subprocess.run([sys.executable, "-c", program, tmp_path], env=os.environ | environment, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "symbols"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_model_variant_round_trips(tmp_path, variant):
    frames = create_clip(length=4)
    data = (
        create_codec(create_random_model(create_config("goose", **VARIANTS[variant])), tmp_path / "model")
        .encode(frames)
        .data
    )
    assert_decodes(Codec(tmp_path / "model"), data, frames)


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 17, 33), (3, 80, 80), (3, 30, 8 * MAX_GROUP_SIZE + 20)])
def test_any_frame_count_and_size_round_trips(codec, shape):
    frames = create_clip(*shape)
    assert_decodes(codec, codec.encode(frames).data, frames)


def test_custom_geometry_and_hybrid_mixers_round_trip(tmp_path):
    config = VCTConfig(("mlp",), ("cnn", "finch"), ("goose", "pooling"), dim=8, block=3, margin=0, patch=2)
    codec, frames = create_codec(create_random_model(config), tmp_path / "model"), create_clip()
    assert_decodes(codec, codec.encode(frames).data, frames)


def test_variable_rate_model_stores_step_in_bitstream(tmp_path):
    codec = create_codec(VideoModel(create_config("cnn", quant_step=(50, 8, 20))), tmp_path / "model")
    frames, sizes = create_clip(), []
    for step in (8, 12.3, None, 50):
        data = codec.encode(frames, quant_step=step).data
        assert_decodes(codec, data, frames, step or 20)
        sizes.append(len(data))
    assert sizes == sorted(set(sizes), reverse=True)
    with pytest.raises(UsageError, match="steps from 8 to 50, not for 51"):
        codec.encode(frames, quant_step=51)


@pytest.mark.parametrize("quant_step", [1.0, 255.0])
def test_extreme_frames_round_trip(tmp_path, quant_step):
    codec = create_codec(create_random_model(create_config("cnn", quant_step=quant_step)), tmp_path / "model")
    frames = torch.randint(2, (5, 16, 16, 3), dtype=torch.uint8) * 255
    frames[:2], frames[2] = 0, 255
    assert_decodes(codec, codec.encode(frames).data, frames)


@pytest.mark.parametrize("ends", ["guided", "plain"])
@pytest.mark.parametrize("content", ["pattern", "black", "noise"])
def test_payload_size_is_within_one_percent_of_estimate(tmp_path, content, ends):
    frames = create_clip(3, 96, 96)
    frames = {"pattern": frames, "black": 0 * frames, "noise": torch.randint_like(frames, 256)}[content]
    encoded = create_codec(VideoModel(create_config("cnn", ends=ends)), tmp_path / "model").encode(frames)
    payload, estimate = len(encoded.data) - FILE_HEADER - 3 * FRAME_HEADER, encoded.estimated_bits / 8
    assert 0.99 * estimate <= payload <= 1.01 * estimate + 3 * MAX_PADDING


def test_tensor_count_is_independent_of_clip_length(codec, tmp_path, request):
    gc.freeze()  # Excludes the objects of earlier tests, which take seconds to scan.
    request.addfinalizer(gc.unfreeze)

    def count_tensors():
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    counts = []

    def record_tensor_counts(items):
        for index, item in enumerate(items):
            if index in (4, 11):
                counts.append(count_tensors())
            yield item

    with (tmp_path / "clip").open("w+b") as file:
        codec.encode_to(file, record_tensor_counts(create_clip(1, 16, 16)[0] for _ in range(12)))
        assert sum(1 for _ in record_tensor_counts(codec.decode(file))) == 12
    assert 0 < counts[0] == counts[1] and counts[2] == counts[3]


def test_header_stores_frame_rate(codec):
    data = codec.encode(create_clip(1), Fraction(30000, 1001)).data
    assert codec.open(data).header.frame_rate == Fraction(30000, 1001)


def test_open_rejects_bit_flips_and_truncation(codec):
    data = codec.encode(create_clip(2, 4, 4)).data
    for offset in range(len(data)):
        flips = [data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :] for bit in range(8)]
        for corrupt in (data[:offset], data + data[: offset + 1], *flips):
            with pytest.raises(DecodeError):
                codec.open(corrupt)


def test_fuzzed_bitstream_with_valid_crc_never_decodes_to_wrong_symbols(tmp_path):
    codec = create_codec(create_random_model(create_config("identity", block=2, margin=0)), tmp_path / "model")
    frames = create_clip(2, 8, 16)
    body, expected_symbols = codec.encode(frames).data[:-4], [codec.symbols(frame) for frame in frames]
    rng, rejected_count = random.Random(0), 0
    for _ in range(200):
        fuzzed = bytearray(body)
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(rng.choice([FILE_HEADER + FRAME_HEADER, len(fuzzed)]))
            replacement = rng.choice([rng.randbytes(rng.randint(0, 4)), b"\0" * 4, b"\xff" * 4])
            fuzzed[offset : offset + rng.choice([len(replacement), len(replacement), rng.randint(0, 8)])] = replacement
        try:
            for expected, decoded in zip(
                expected_symbols, codec.decode(fuzzed + struct.pack("<I", zlib.crc32(fuzzed))), strict=True
            ):
                assert torch.equal(decoded.symbols, expected)
        except UsageError:
            rejected_count += 1
    assert rejected_count > 150


@pytest.mark.parametrize("payload", [b"\0" * 5, b"\0" * 5 + b"\xff" * 64, b"\0" * 5 + bytes(range(64))])
def test_decode_rejects_invalid_payload(codec, payload):
    with pytest.raises(DecodeError, match="probabilities differ"):
        next(codec.decode(rewrite_bitstream(codec, codec.encode(create_clip(1)).data, [payload])))


@pytest.mark.parametrize("size", [65535, 8192])
def test_open_rejects_oversized_frame(codec, size):
    with pytest.raises(DecodeError, match=f"{size}x{size}"):
        codec.open(rewrite_bitstream(codec, codec.encode(create_clip(1)).data, [bytes(40)], width=size, height=size))


def test_decode_rejects_wrong_model(codec, tmp_path):
    other = create_codec(create_random_model(codec.model.config), tmp_path / "other")
    with pytest.raises(DecodeError, match="encoded with the model"):
        next(other.decode(codec.encode(create_clip()).data))


def test_nan_output_raises_usage_error(codec):
    data = codec.encode(create_clip()).data
    codec.model.entropy.ends.correct.bias.data[0] = torch.nan
    with pytest.raises(UsageError, match="frame contains NaN"):
        next(codec.decode(data))
    codec.model.entropy.ends.head.bias.data[-1] = torch.nan
    with pytest.raises(UsageError, match="predicts NaN"):
        codec.encode(create_clip())


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([], "no frames"),
        (create_clip().float(), "float32"),
        (create_clip()[..., 0], r"\(20, 36\)"),
        ([create_clip()[0], create_clip()[0, :8]], "rame 1"),
        (torch.zeros(1, 1, 8193, 3, dtype=torch.uint8), "8193x1"),
    ],
)
def test_encode_rejects_invalid_frames(codec, frames, message):
    with pytest.raises(UsageError, match=message):
        codec.encode(frames)
