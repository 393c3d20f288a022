"""Saving, loading, and the errors for files that cannot be loaded."""

import gzip
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from rwkv_cases import DIM, create_config, create_model, create_tokens, create_weights, parametrize_versions
from safetensors.torch import load_file, save_file

from tokenmixers import UsageError
from tokenmixers.integrations.rwkv import create_rwkv, load_rwkv

VECTOR, ROW, HEADS = (DIM,), (1, 1, DIM), (3, 32)
OFFICIAL_SHAPES = {
    4: {"time_decay": VECTOR, "time_first": VECTOR, "time_mix_k": ROW},
    5: {"time_decay": HEADS, "time_faaaa": HEADS, "time_mix_g": ROW, "ln_x.bias": VECTOR},
    6: {"time_decay": ROW, "time_faaaa": HEADS, "time_maa_w1": (DIM, 35), "time_maa_w2": (5, 7, DIM)},
    7: {"w0": ROW, "k_a": ROW, "r_k": HEADS, "v1": (DIM, 11), "g2": (40, DIM)},
}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@parametrize_versions
def test_saved_shapes_match_official_format(version):
    weights, expected = create_model(version).official_weights(), OFFICIAL_SHAPES[version]
    assert {name: weights[f"blocks.1.att.{name}"].shape for name in expected} == expected


@pytest.mark.parametrize(("version", "suffix"), [(4, ".pth"), (5, ".safetensors"), (6, ".pth"), (7, ".safetensors")])
def test_bfloat16_checkpoint_round_trips_exactly(version, suffix, tmp_path):
    weights = {name: x.bfloat16() for name, x in create_weights(version).items()}
    if version == 7:
        weights |= {f"blocks.0.att.v{n}": weights[f"blocks.1.att.v{n}"].clone() for n in range(3)}
    path, is_torch = tmp_path / f"model{suffix}", suffix == ".pth"
    (torch.save if is_torch else save_file)(weights, path)
    model = load_rwkv(str(path))
    assert {x.dtype for x in model.parameters()} == {torch.float32}
    model.save(path)
    assert_identical((torch.load if is_torch else load_file)(path), weights)
    assert list(tmp_path.iterdir()) == [path]


def test_official_weights_round_only_with_explicit_dtype():
    model = load_rwkv({name: x.bfloat16() for name, x in create_weights(7).items()})
    model.head.weight.data += 1e-5
    assert_identical(load_rwkv(model.official_weights()).state_dict(), model.state_dict())
    assert {x.dtype for x in model.official_weights(torch.bfloat16).values()} == {torch.bfloat16}


def test_load_accepts_legacy_misnamed_prefixed_and_squeezed_weights(tmp_path):
    weights = create_weights(6)
    expected = load_rwkv(weights).state_dict()
    torch.save(weights, tmp_path / "legacy", _use_new_zipfile_serialization=False)
    save_file(weights, tmp_path / "misnamed.pth")
    for source in (
        tmp_path / "legacy",
        tmp_path / "misnamed.pth",
        tmp_path,
        {f"_forward_module.{name}": x for name, x in weights.items()},
        {name: x.squeeze() for name, x in weights.items()},
    ):
        assert_identical(load_rwkv(source).state_dict(), expected)


def test_model_shares_no_memory_with_source():
    weights = create_weights(4)
    before = {name: x.clone() for name, x in weights.items()}
    model = load_rwkv(weights)
    for x in model.official_weights().values():
        x.zero_()
    assert_identical(model.official_weights(), before)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_identical(weights, before)


def test_single_goose_layer_has_no_value_rank():
    assert create_model(7, depth=1).config == create_config(7, depth=1, value_rank=None)


def test_failed_save_preserves_existing_file(tmp_path):
    model, path = create_model(4), tmp_path / "model.pth"
    model.save(path)
    before = path.read_bytes()
    with pytest.raises(UsageError, match="suffix of path"):
        model.save(tmp_path / "model.gguf")
    with pytest.raises(UsageError, match="Cannot write"):
        model.save(path / "inside.pth")
    model.head.weight.data[0, 0] = 1e6
    with pytest.raises(UsageError, match=r"head\.weight has non-finite"):
        model.save(path, torch.float16)
    model.head = torch.nn.Linear(DIM, 2)
    with pytest.raises(UsageError, match=r"altered.*head\.bias"):
        model.save(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("part", "setting", "value"),
    [
        ("mixer", "double_removal", True),
        ("mixer", "num_heads", 1),
        ("mixer", "value_residual", False),
        ("channel_mix", "causal", False),
        ("norm1", "eps", 0.1),
    ],
)
def test_official_weights_reject_unstorable_setting(part, setting, value):
    model = create_model(7)
    setattr(model.stack.blocks[1].get_submodule(part), setting, value)
    with pytest.raises(UsageError, match=f"blocks.1.{part} has {setting}={value}"):
        model.official_weights()


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors"])
def test_saved_file_has_default_permissions(name, tmp_path):
    create_model(4).save(tmp_path / name)
    (tmp_path / "other").touch()
    assert (tmp_path / name).stat().st_mode == (tmp_path / "other").stat().st_mode


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "HTML page"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (gzip.compress(b"weights", mtime=0), "gzip"),
        (bytes(64), "unfinished download"),
        (b"Some notes.", "neither a PyTorch nor a safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_rejects_non_weight_file(contents, cause, tmp_path):
    (path := tmp_path / "model.pth").write_bytes(contents)
    with pytest.raises(UsageError, match=f"model.pth .*{cause}"):
        load_rwkv(path)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_load_rejects_truncated_file(suffix, tmp_path):
    create_model(4, depth=1).save(path := tmp_path / f"model{suffix}")
    full = path.read_bytes()
    for length in (20, 1000, len(full) // 2, len(full) - 1):
        path.write_bytes(full[:length])
        with pytest.raises(UsageError, match="truncated or damaged"):
            load_rwkv(path)


def test_load_detects_flipped_bit_in_pth(tmp_path):
    torch.save(weights := create_weights(4, depth=1), path := tmp_path / "model.pth")
    full = path.read_bytes()
    for pattern in (weights["head.weight"].numpy().tobytes(), b"data/9", b"blocks.0.ln1"):
        contents = bytearray(full)
        contents[full.index(pattern)] ^= 0x80
        path.write_bytes(contents)
        with pytest.raises(UsageError, match="damaged"):
            load_rwkv(path)


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_load_does_not_execute_pickled_code(tmp_path):
    contents = {"emb.weight": FileCreatingPickle(marker_path := tmp_path / "marker_path")}
    torch.save(contents, tmp_path / "archive.pth")
    (tmp_path / "plain.pth").write_bytes(pickle.dumps(contents, 2))
    for name in ("archive.pth", "plain.pth"):
        with pytest.raises(UsageError, match="pickle with code"):
            load_rwkv(tmp_path / name)
    assert not marker_path.exists()


def test_load_rejects_missing_ambiguous_and_non_checkpoint_paths(tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        load_rwkv(tmp_path / "absent.pth")
    with pytest.raises(UsageError, match="has no weights"):
        load_rwkv(tmp_path)
    with zipfile.ZipFile(tmp_path / "a.pth", "w") as archive:
        archive.writestr("model.pth", "")
    with pytest.raises(UsageError, match="zip archive"):
        load_rwkv(tmp_path)
    torch.save([torch.ones(1)], tmp_path / "b.pth")
    with pytest.raises(UsageError, match="not a state dict"):
        load_rwkv(tmp_path / "b.pth")
    with pytest.raises(UsageError, match=r"Pass one of a\.pth, b\.pth"):
        load_rwkv(tmp_path)


def drop_keys(weights, *parts):
    return {name: x for name, x in weights.items() if not any(part in name for part in parts)}


def reduce_to_scalar_decays(weights):
    return {name: x[:, 0] if name.endswith(("time_decay", "time_faaaa")) else x for name, x in weights.items()}


PLACEHOLDER = torch.ones(2, 2)
UNSUPPORTED_WEIGHTS = {
    "is empty": (4, lambda w: {}),
    "another architecture.*wte": (4, lambda w: {"transformer.wte.weight": PLACEHOLDER}),
    r"\['state_dict'\]": (4, lambda w: {"state_dict": w, "epoch": 3}),
    "LoRA": (6, lambda w: w | {"blocks.0.att.key.lora_A": PLACEHOLDER}),
    "state-tuned": (6, lambda w: w | {"blocks.0.att.time_state": PLACEHOLDER}),
    "DeepEmbed": (7, lambda w: w | {"blocks.0.ffn.s_emb.weight": PLACEHOLDER}),
    "flash-linear-attention": (7, lambda w: {"model.layers.0.attn.r_proj.weight": PLACEHOLDER}),
    "RWKV-5 or later": (5, lambda w: {f"rwkv.{name.replace('.att.', '.attention.')}": x for name, x in w.items()}),
    "converted by the rwkv package": (4, lambda w: w | {"_strategy": "cpu fp32"}),
    "own state_dict": (4, lambda w: load_rwkv(w).state_dict()),
    r"RWKV-5\.1": (5, reduce_to_scalar_decays),
    r"RWKV-5\.0": (5, lambda w: drop_keys(reduce_to_scalar_decays(w), "gate", "time_mix_g")),
    "missing emb.weight": (4, lambda w: drop_keys(w, "emb")),
    "RWKV-7, is missing blocks.2.att.k_k": (7, lambda w: drop_keys(w, "blocks.2.att.k_k")),
    "missing all of blocks.1": (5, lambda w: drop_keys(w, "blocks.1.")),
    "unexpected.*head_q": (4, lambda w: w | {"head_q.weight": PLACEHOLDER}),
    r"blocks.0.ffn.key.weight is \(2, 2\)": (6, lambda w: w | {"blocks.0.ffn.key.weight": PLACEHOLDER}),
    r"blocks.1.att.r_k is \(32, 3\)": (7, lambda w: w | {"blocks.1.att.r_k": w["blocks.1.att.r_k"].T}),
    "head.weight is torch.int8": (4, lambda w: w | {"head.weight": w["head.weight"].to(torch.int8)}),
    "head.weight is an empty": (4, lambda w: w | {"head.weight": torch.empty(0)}),
    "ln_out.bias has non-finite": (4, lambda w: w | {"ln_out.bias": w["ln_out.bias"].log()}),
}


@pytest.mark.parametrize("cause", UNSUPPORTED_WEIGHTS)
def test_load_rejects_unsupported_weights_with_cause(cause):
    version, change = UNSUPPORTED_WEIGHTS[cause]
    with pytest.raises(UsageError, match=cause):
        load_rwkv(change(create_weights(version)))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: load_rwkv(7), "takes a path"),
        (lambda: load_rwkv(create_weights(4), dtype=torch.int8), "dtype must be"),
        (lambda: load_rwkv(create_weights(4), device="nowhere"), "not available"),
        (lambda: load_rwkv(create_weights(4), rescaled_every=6), "from transformers"),
        (
            lambda: load_rwkv(create_weights(4) | {"ln_out.bias": torch.full((DIM,), 1e6)}, dtype=torch.half),
            "too large",
        ),
        (lambda: create_rwkv("gose"), "goose"),
        (lambda: create_rwkv(7, dept=2), "depth"),
        (lambda: create_rwkv(4, head_size=32), "has no head_size"),
    ],
)
def test_load_and_create_reject_invalid_arguments(call, cause):
    with pytest.raises(UsageError, match=cause):
        call()


@torch.no_grad()
def test_loaded_model_round_trips_through_pickle():
    model, tokens = create_model(7), create_tokens(1, 2)
    state = model.read(tokens)
    expected = model.stream(tokens[:, :1], state)
    assert_identical(pickle.loads(pickle.dumps(model)).stream(tokens[:, :1], state), expected)
