"""Specs in each integration's stored models. An earlier release wrote the fixtures: never regenerate them."""

import json
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file
from timm.models._hub import save_for_hf

import tokenmixers.integrations.timm.models  # noqa: F401
from tokenmixers import UsageError, register_mixer, swap_mixers
from tokenmixers.integrations import vct
from tokenmixers.mixers import Pooling

FIXTURES = Path(__file__).parent / "fixtures"
VIT_SIZES = {"img_size": 8, "patch_size": 4, "embed_dim": 4, "depth": 2, "num_heads": 1, "num_classes": 2}
IMAGE = (torch.arange(3 * 8 * 8) % 7 / 7).view(1, 3, 8, 8)


class ScaledPooling(Pooling):
    def __init__(self, dim=4, causal=True, scales=(1, 1), **options):
        super().__init__(dim, causal, **options)
        self.scales = scales


@pytest.fixture
def scaled_pooling(isolated_registry):
    register_mixer("scaled")(type("Scaled", (ScaledPooling,), {}))


def create_vit(mixer, **options):
    return swap_mixers(timm.create_model("vit_tiny_patch16_224", **VIT_SIZES), mixer, **options)


def test_timm_model_reloads_with_tuple_options(scaled_pooling, tmp_path):
    save_for_hf(create_vit("scaled:scales=(2,3):kernel_size=5, scaled:scales=[4]"), tmp_path, safe_serialization=True)
    for directory in (tmp_path, FIXTURES / "timm-v2"):
        model = timm.create_model(f"local-dir:{directory}", pretrained=True)
        mixers = [block.attn.mixer for block in model.blocks]
        assert [(mixer.scales, mixer.kernel_size) for mixer in mixers] == [((2, 3), 5), ([4], 3)]
    torch.testing.assert_close(model(IMAGE), load_file(FIXTURES / "spec-outputs.safetensors")["timm"])


def test_timm_spec_conflicts_with_other_spellings_of_its_option():
    assert create_vit(("pooling", {"kernel_size": 5}), kernel_size=7).blocks[0].attn.mixer.kernel_size == 5
    with pytest.raises(UsageError, match="kernel_size is given twice"):
        create_vit("pooling:kernel_size=5", kernel_size=7)
    with pytest.raises(UsageError, match="kernel_size is given twice"):
        create_vit(("pooling:kernel_size=5", {"kernel_size": 7}))


def test_video_model_stores_specs_and_they_override_heads(tmp_path):
    specs = ["pooling:kernel_size=5", "attention:head_size=2", "attention"]
    config = vct.VCTConfig.preset("small", specs, dim=8, heads=2, patch=1, ends="guided", depths=(1, 1, 1))
    vct.save_model(vct.VideoModel(config), tmp_path / "model")
    assert json.loads(config.to_json())["version"] == 3
    assert json.loads(vct.VCTConfig.preset("small", "cnn", ends="guided").to_json())["version"] == 2
    for path in (tmp_path / "model", FIXTURES / "vct-v3.safetensors"):
        model = vct.load_model(path)
        sep, joint, cur = (
            stack.blocks[0].mixer for stack in (model.entropy.sep, model.entropy.joint, model.entropy.cur)
        )
        assert (sep.kernel_size, joint.num_heads, cur.num_heads) == (5, 4, 2)
    likelihoods = model(torch.cat([IMAGE, IMAGE.flip(3)]))["likelihoods"]["y"]
    torch.testing.assert_close(likelihoods, load_file(FIXTURES / "spec-outputs.safetensors")["vct"])


def test_compressai_model_stores_specs_and_they_override_rotary(tmp_path):
    pytest.importorskip("compressai.models")
    from tokenmixers.integrations import compressai

    specs = ["attention:rotary=False", "attention", "pooling:kernel_size=5"]
    compressai.save_model(compressai.MixerHyperprior(2, 2, specs, dim=4), tmp_path / "model")
    for path in (tmp_path / "model", FIXTURES / "compressai-v2.safetensors"):
        codec = compressai.load_model(path).latent_codec["y"]
        first, second, third = (block.mixer for block in codec.context.stack.blocks)
        assert (first.rotary, second.rotary, third.kernel_size) == (False, True, 5)
    mean = codec.predict(IMAGE[:, :2], IMAGE[:, :1].expand(1, 4, 8, 8)).mean
    torch.testing.assert_close(mean, load_file(FIXTURES / "spec-outputs.safetensors")["compressai"])


def test_compressai_swap_restores_specs():
    models = pytest.importorskip("compressai.models")
    from tokenmixers.integrations import compressai

    model = compressai.swap_mixers(models.Elic2022Official(4, 4, [2, 2]), "pooling:kernel_size=5", "attention")
    restored = compressai.restore(models.Elic2022Official(4, 4, [2, 2]), model.state_dict())
    assert {module.kernel_size for module in restored.modules() if isinstance(module, Pooling)} == {5}
    with pytest.raises(UsageError, match="The codec sets max_len"):
        compressai.swap_mixers(model, "mlp:max_len=4", window=2)
