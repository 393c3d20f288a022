"""Files that an earlier release wrote must open in this one. Never regenerate the fixtures."""

import io
import json
import struct
import zlib
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from vct_cases import assert_decodes, create_clip, create_config, create_random_model, create_yuv_clip

from tokenmixers.errors import UsageError
from tokenmixers.integrations.vct import ColorTags, Playback
from tokenmixers.integrations.vct.bitstream import Bitstream, DecodeError
from tokenmixers.integrations.vct.checkpoint import METADATA_KEY, load_model, save_model
from tokenmixers.integrations.vct.codec import Codec

FIXTURES = Path(__file__).parent / "fixtures"


def test_version_1_model_decodes_version_1_bitstream():
    # The model has a block of each of the first nine mixers, both causal and bidirectional.
    codec = Codec(FIXTURES / "model-v1.safetensors")
    assert_decodes(codec, (FIXTURES / "clip-v1.atem").read_bytes(), create_clip(3, 50, 42))


@pytest.mark.parametrize(("name", "squared_error"), [("v2", 1.3827), ("v2-plain", 358.57)])
def test_version_2_files_decode_to_same_frames(name, squared_error):
    # The second has the plain embedding and heads, cross-attention and a learned transform.
    if name == "v2-plain":
        pytest.importorskip("compressai")
    frames = Codec(FIXTURES / f"model-{name}.safetensors").decode((FIXTURES / f"clip-{name}.atem").read_bytes())
    error = torch.stack([frame.pixels for frame in frames]).double() - create_clip(3, 18, 28)
    assert error.square().mean().item() == pytest.approx(squared_error, rel=1e-3)


def test_version_3_bitstream_stores_playback():
    codec, data = Codec(FIXTURES / "model-v2.safetensors"), (FIXTURES / "clip-v3.atem").read_bytes()
    assert_decodes(codec, data, create_clip(3, 8, 8))
    header = codec.open(data).header
    assert (header.version, header.frame_rate) == (3, Fraction(30, 13))
    assert header.playback == Playback(Fraction(4, 3), (1, 10, 2))


@pytest.mark.parametrize("name", ["clip-v1.atem", "clip-v2.atem"])
def test_older_bitstreams_have_default_playback(name):
    assert Bitstream(io.BytesIO((FIXTURES / name).read_bytes())).header.playback == Playback()


@pytest.mark.parametrize("value", [0, 2**32 - 5])
@pytest.mark.parametrize("offset", [39, 43, 47, 51], ids=["numerator", "denominator", "count", "duration"])
def test_invalid_playback_fields_are_rejected(offset, value):
    data = bytearray((FIXTURES / "clip-v3.atem").read_bytes()[:-4])
    struct.pack_into("<I", data, offset, value)
    with pytest.raises(DecodeError, match="malformed"):
        Bitstream(io.BytesIO(data + struct.pack("<I", zlib.crc32(data))))


def test_version_4_bitstream_stores_source_format_and_intra_period():
    codec, data = Codec(FIXTURES / "model-v4-yuv.safetensors"), (FIXTURES / "clip-v4.atem").read_bytes()
    header, frames = codec.open(data).header, create_yuv_clip(4, 5, 7, bit_depth=10)
    assert (header.version, header.intra_period, header.bit_depth) == (4, 3, 10)
    assert header.playback == Playback(color_tags=ColorTags(9, 1, 16, 2, 3))
    assert data[51:62] == struct.pack("<I7B", 3, 10, 1, 9, 1, 16, 2, 3)  # as docs/formats.md specifies
    assert_decodes(codec, data, frames)
    assert zlib.crc32(torch.stack([frame.pixels for frame in codec.decode(data)]).numpy().tobytes()) == 3282537867


@pytest.mark.parametrize(
    ("offset", "values"), [(55, [9]), (56, [0]), (55, [8, 0]), (60, [3])], ids=["depth", "10-bit rgb", "color", "range"]
)
def test_invalid_format_fields_are_rejected(offset, values):
    data = bytearray((FIXTURES / "clip-v4.atem").read_bytes()[:-4])
    data[offset : offset + len(values)] = values
    with pytest.raises(DecodeError, match="malformed"):
        Codec(FIXTURES / "model-v4-yuv.safetensors").open(data + struct.pack("<I", zlib.crc32(data)))


def test_version_1_model_encodes_and_saves_as_version_2(tmp_path):
    old = Codec(FIXTURES / "model-v1.safetensors")
    save_model(load_model(FIXTURES / "model-v1.safetensors"), tmp_path / "model")
    new, frames = Codec(tmp_path / "model"), create_clip(3, 8, 8)
    assert_decodes(old, old.encode(frames).data, frames)
    assert list(new.open(new.encode(frames).data)) == list(old.open(old.encode(frames).data))


def test_newer_bitstream_version_is_rejected():
    data = (FIXTURES / "clip-v1.atem").read_bytes()
    with pytest.raises(DecodeError, match=r"version 5.*upgrade"):
        Bitstream(io.BytesIO(data[:4] + b"\x05" + data[5:]))


def test_load_and_save_preserve_model_file(tmp_path):
    save_model(create_random_model(create_config("finch")), tmp_path / "first")
    save_model(load_model(tmp_path / "first"), tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (None, "not an ATEM model"),
        ({"version": 5}, r"version 5.*upgrade"),
        ({"version": 1, "config": asdict(create_config("no_such_mixer"))}, "no_such_mixer"),
        ({"version": 1, "config": asdict(create_config("cnn"))}, "Missing key"),
    ],
)
def test_load_rejects_other_safetensors_files(tmp_path, record, message):
    metadata = record and {METADATA_KEY: json.dumps(record)}
    save_file({"weight": torch.zeros(1)}, tmp_path / "model", metadata)
    with pytest.raises(UsageError, match=message):
        load_model(tmp_path / "model")


def test_load_rejects_pickle_and_missing_file(tmp_path):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "pickle")
    for name in ("pickle", "missing"):
        with pytest.raises(UsageError, match=f"annot load the model .*{name}"):
            load_model(tmp_path / name)
