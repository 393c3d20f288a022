"""What all loaders share: declared sizes are checked before memory is allocated, and wrappers' keys are dropped."""

import copy
import json
import zipfile
from pathlib import Path

import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tokenmixers.integrations.timm.models  # noqa: F401
from tokenmixers import UsageError
from tokenmixers.integrations import vct
from tokenmixers.integrations.dry_run import dry_run_load
from tokenmixers.integrations.rwkv import create_rwkv, load_rwkv
from tokenmixers.state_dicts import match_keys, unwrap_keys

TEST_DIRECTORY = Path(__file__).parent
NESTED_KEY_FORMAT = "_orig_mod.module.{}._orig_mod.{}"


class AllocationLimit(TorchDispatchMode):
    """Fails the test once new tensors outside the meta device total 64 MiB."""

    allocated_bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        output = op(*args, **kwargs or {})
        if isinstance(output, torch.Tensor) and not output.is_meta and op._schema.returns[0].alias_info is None:
            self.allocated_bytes += output.numel() * output.element_size()
            if self.allocated_bytes > 64 << 20:
                pytest.fail(f"{op} brought the allocations to {self.allocated_bytes:,} bytes.")
        return output


def assert_rejected(load, source, message="do not fit"):
    with pytest.raises(UsageError, match=message), AllocationLimit():
        load(source)


def edit_model_file(source, path, edit):
    """`edit(description, weights)` changes a copy of the model file `source`."""
    with safe_open(source, "pt") as file:
        ((key, text),) = file.metadata().items()
    description, weights = json.loads(text), load_file(source)
    edit(description, weights)
    save_file(weights, path, {key: json.dumps(description)})
    return path


def edit_record(weights, changes):
    for key in [key for key in weights if key.endswith("_extra_state")]:
        record = json.loads(bytes(weights[key].tolist()))
        (record if "dim" in changes else record["recipe"]).update(changes)
        weights[key] = torch.tensor(list(json.dumps(record).encode()), dtype=torch.uint8)


def wrap_keys(state_dict, key_format=NESTED_KEY_FORMAT):
    prefix = key_format.partition("{}")[0]
    return {
        key_format.format(*key.split(".", 1)) if "." in key else prefix + key: value
        for key, value in state_dict.items()
    }


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


def load_timm(directory, **arguments):
    return timm.create_model(f"local-dir:{directory}", pretrained=True, **arguments)


def copy_timm_fixture(name, directory, edit=lambda config: None):
    config = json.loads((TEST_DIRECTORY / "timm/fixtures" / name / "config.json").read_text())
    edit(config)
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "model.safetensors").write_bytes(
        (TEST_DIRECTORY / "timm/fixtures" / name / "model.safetensors").read_bytes()
    )
    return directory


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def compressai():
    pytest.importorskip("compressai.models")
    return pytest.importorskip("tokenmixers.integrations.compressai")


@pytest.mark.parametrize(
    ("version", "changes"),
    [
        (2, {"dim": 1024}),
        (2, {"mlp_ratio": 1e7}),
        (2, {"cur": ["identity"] * 1000}),
        (2, {"patch": 64}),
        (2, {"sep": ["mlp"], "block": 32, "margin": 32}),
        (1, {"dim": 8192, "patch": 64}),
    ],
    ids=range(6),
)
def test_load_rejects_oversized_video_model(path, version, changes):
    source = TEST_DIRECTORY / f"vct/fixtures/model-v{version}.safetensors"
    assert_rejected(vct.load_model, edit_model_file(source, path, lambda header, _: header["config"].update(changes)))


@pytest.mark.parametrize(
    "arguments", [{"N": 600}, {"N": 10**8}, {"N": 10**30}, {"M": 4000, "groups": [1] * 4000}], ids=range(4)
)
def test_load_rejects_oversized_compressai_architecture(path, compressai, arguments):
    source = TEST_DIRECTORY / "compressai/fixtures/elic-v1.safetensors"
    edit_model_file(source, path, lambda header, _: header["arguments"].update(arguments))
    assert_rejected(compressai.load_model, path)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("elic", {"dim": 4096}),
        ("elic", {"options": {"mlp_ratio": 1e6}}),
        ("hyperprior", {"dim": 4096}),
        ("hyperprior", {"depth": 6 * 10**9}),
    ],
)
def test_load_rejects_oversized_compressai_record(path, compressai, name, changes):
    source = TEST_DIRECTORY / f"compressai/fixtures/{name}-v1.safetensors"
    edit_model_file(source, path, lambda _, weights: edit_record(weights, changes))
    assert_rejected(compressai.load_model, path)
    assert_rejected(
        lambda weights: compressai.restore(compressai.load_model(source), weights),
        load_file(path),
        "do not fit|weights are for",
    )


def test_load_rejects_coding_table_longer_than_storage(path, compressai):
    def lengthen_tables(_, weights):
        next(value for key, value in weights.items() if key.endswith("_cdf_length")).add_(10**6)

    edit_model_file(TEST_DIRECTORY / "compressai/fixtures/elic-v1.safetensors", path, lengthen_tables)
    assert_rejected(compressai.load_model, path, "coding tables")


def test_load_rejects_sizes_declared_by_empty_tensors(path, compressai):
    from tokenmixers.integrations.vct.learned import read_image_model

    save_file({"g_a.0.weight": torch.empty(10**8, 0), "g_a.6.weight": torch.empty(8, 0)}, path)
    assert_rejected(lambda path: read_image_model("bmshj2018-factorized", path), path)


@pytest.mark.parametrize(
    ("edit", "arguments"),
    [
        (lambda args: args.update(embed_dim=1536), {}),
        (lambda args: args.update(embed_dim=1536), {"num_classes": 7}),
        (lambda args: args.update(depth=10**5), {}),
        (lambda args: args.update(depth=10**9), {"num_classes": 7}),
        (lambda args: args.update(img_size=16_000), {"num_classes": 7}),
        (lambda args: args["tokenmixers"]["sites"][0].update(mixer="mlp", options={"max_len": 10**5}), {}),
    ],
)
def test_load_rejects_oversized_timm_model(tmp_path, edit, arguments):
    copy_timm_fixture("vit-v1", tmp_path, lambda config: edit(config["model_args"]))
    assert_rejected(lambda directory: load_timm(directory, **arguments), tmp_path, "do not fit|at most 17 tokens")


@pytest.mark.parametrize("arguments", [{}, {"num_classes": 7}], ids=["exact", "adapted"])
def test_large_input_size_allocates_no_activations(tmp_path, arguments):
    copy_timm_fixture(
        "convnext-v1", tmp_path, lambda config: config["pretrained_cfg"].update(input_size=[3, 4096, 4096])
    )
    with AllocationLimit():
        assert load_timm(tmp_path, **arguments).pretrained_cfg["input_size"][1] == 4096


def test_zero_strides_are_rejected_by_every_loader(tmp_path, compressai):
    from tokenmixers.integrations.vct.learned import read_image_model

    weights = {"emb.weight": torch.zeros(()).expand(1 << 20, 256)}
    torch.save(weights, path := copy_timm_fixture("vit-v1", tmp_path) / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    for load, source in [
        (load_rwkv, path),
        (load_rwkv, weights),
        (load_timm, tmp_path),
        (lambda path: read_image_model("mbt2018", path), path),
        (vct.VideoModel.from_state_dict, weights),
        (compressai.MixerHyperprior.from_state_dict, weights),
        (lambda weights: compressai.restore(nn.Module(), weights), weights),
    ]:
        assert_rejected(load, source, "declares 1,073,741,824 bytes")


def test_load_rejects_overshared_storage_and_zip_bomb(tmp_path):
    torch.save(dict.fromkeys(map(str, range(100)), torch.zeros(1 << 18)), path := tmp_path / "model.pth")
    assert_rejected(load_rwkv, path, "declares 104,857,600 bytes")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", bytes(1 << 25))
    for load, source in ((load_rwkv, path), (load_timm, copy_timm_fixture("vit-v1", tmp_path))):
        assert_rejected(load, source, "declares 33,554,432 bytes")


def test_rwkv_layers_declared_by_one_key_each_are_not_built():
    weights = create_rwkv(4, vocab_size=32, dim=16, depth=1).official_weights()
    weights |= {f"blocks.{index}.ln1.bias": torch.zeros(1) for index in range(1, 2000)}
    assert_rejected(load_rwkv, weights, "for 2000 layers")


def test_partly_compiled_hyperprior_decodes_same_strings(compressai):
    model = compressai.MixerHyperprior(4, 4, "identity", dim=8).eval()
    coded = model.compress(torch.rand(1, 3, 16, 16))
    model.latent_codec = torch.compile(model.latent_codec)
    assert torch.equal(model.decompress(coded["strings"], coded["shape"])["y_hat"], coded["y_hat"])


def test_tied_weights_load():
    weights = create_rwkv(4, vocab_size=32, dim=16, depth=1).official_weights()
    model = load_rwkv(weights | {"head.weight": weights["emb.weight"]})
    assert torch.equal(model.head.weight, model.emb.weight)


def test_dry_run_limits_constructor_that_reads_values():
    def create_layers(count):
        return [nn.Linear(int(torch.ones(()) * 512), 512) for _ in range(count)]

    assert len(dry_run_load(lambda: create_layers(2), {})) == 2
    with pytest.raises(UsageError, match="do not fit"):
        dry_run_load(lambda: create_layers(10**6), {})


@pytest.mark.parametrize("key_format", ["module.{}.{}", "_orig_mod.{}.{}", "module._orig_mod.{}.{}", NESTED_KEY_FORMAT])
def test_unwrap_keys_removes_wrapper_segments(key_format):
    state_dict = {"scale": 1, "stem.weight": 2, "stem.bias": 3, "blocks.0.weight": 4}
    assert unwrap_keys(wrap_keys(state_dict, key_format)) == state_dict


def test_wrapped_video_rwkv_and_timm_weights_load(tmp_path):
    video_model = vct.VideoModel(vct.VCTConfig.preset("small", "cnn", dim=8))
    assert_same_weights(vct.VideoModel.from_state_dict(wrap_keys(video_model.state_dict())), video_model)
    rwkv = create_rwkv(4, vocab_size=32, dim=16, depth=1)
    assert_same_weights(load_rwkv(wrap_keys(rwkv.official_weights())), rwkv)
    expected = load_timm(copy_timm_fixture("vit-v1", tmp_path))
    save_file(wrap_keys(expected.state_dict()), tmp_path / "model.safetensors")
    assert_same_weights(load_timm(tmp_path), expected)


def test_wrapped_compressai_weights_load(tmp_path, compressai):
    from compressai.models import Cheng2020AnchorCheckerboard, FactorizedPrior

    from tokenmixers.integrations.vct.learned import read_image_model

    def read_checkpoint(weights):
        torch.save({"state_dict": weights}, tmp_path / "checkpoint.pth")
        return read_image_model("bmshj2018-factorized", tmp_path / "checkpoint.pth")

    for model, load in [
        (compressai.MixerHyperprior(4, 4, "cnn", dim=8), compressai.MixerHyperprior.from_state_dict),
        (FactorizedPrior(4, 4), read_checkpoint),
        (
            compressai.swap_mixers(Cheng2020AnchorCheckerboard(4), "cnn"),
            lambda weights: compressai.restore(Cheng2020AnchorCheckerboard(4), weights),
        ),
    ]:
        assert_same_weights(load(wrap_keys(model.state_dict())), model)


def test_wrapped_models_are_saved_and_restored(path, compressai):
    from compressai.models import Cheng2020AnchorCheckerboard

    def wrap_model(model, child_name):
        model = copy.deepcopy(model)
        model.set_submodule(child_name, torch.compile(model.get_submodule(child_name)))
        return torch.compile(nn.DataParallel(model))

    video_model = vct.VideoModel(vct.VCTConfig.preset("small", "cnn", dim=8))
    vct.save_model(wrap_model(video_model, "entropy"), path)
    assert_same_weights(vct.load_model(path), video_model)

    codec = compressai.swap_mixers(Cheng2020AnchorCheckerboard(4), "cnn")
    codec.update([0.5, 2.0])
    restored = compressai.restore(wrap_model(Cheng2020AnchorCheckerboard(4), "latent_codec"), codec.state_dict())
    compressai.save_model(restored, path)
    assert_same_weights(compressai.load_model(path), codec)


def test_unwrap_keys_keeps_submodule_named_module():
    siblings = {"module.weight": 1, "weight": 2, "block.module": 3}
    assert unwrap_keys(siblings) == siblings
    only_child = nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)})
    assert match_keys({"_orig_mod.module.weight": 1}, only_child) == {"module.weight": 1}
