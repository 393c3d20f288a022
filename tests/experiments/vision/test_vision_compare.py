import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config

import tokenmixers.integrations.timm.models  # noqa: F401
from tokenmixers import UsageError
from tokenmixers.experiments import throughput
from tokenmixers.experiments.training import create_accelerator, loop
from tokenmixers.experiments.vision.backbone import Backbone, save_model
from tokenmixers.experiments.vision.batches import BatchLoader
from tokenmixers.experiments.vision.compare import compare_mixers
from tokenmixers.experiments.vision.settings import VisionSettings

COLORS = ("red", "green", "blue")
SMALL = ("patch_size=4", "embed_dim=16", "depth=1", "num_heads=1")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Tinted noise. One test image of seven is mislabeled, so a trained model classifies six correctly."""
    root, generator = tmp_path_factory.mktemp("vision"), np.random.default_rng(0)
    images = [(s, c, c) for s, count in (("train", 6), ("test", 2)) for c in range(3) for _ in range(count)]
    for index, (split, label, tint) in enumerate([*images, ("test", 0, 1)]):
        path = root / "data" / split / COLORS[label] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((generator.integers(0, 60, (8, 8, 3)) + 190 * np.eye(3)[tint]).astype(np.uint8)).save(path)
    options = {"steps": 12, "seeds": 1, "batch_size": 3, "learning_rate": 0.01, "device": "cpu", "image_size": 8}
    return VisionSettings(data=root / "data", out=root / "out", mixers="stock,mlp", backbone_args=SMALL, **options)


@pytest.fixture(scope="module")
def results(settings):
    compare_mixers(settings)
    return json.loads((settings.out / "results.json").read_text())


def test_saved_models_reproduce_reported_metrics(settings, results):
    assert [run["mixer"] for run in results["runs"]] == ["stock", "mlp"]
    assert results["complete"]
    assert str(settings.data.parent) not in json.dumps(results)
    paths = sorted(settings.data.glob("test/*/*.png"))
    for run in results["runs"]:
        model = timm.create_model(f"local-dir:{settings.out / run['model']}", pretrained=True).eval()
        transform = create_transform(**resolve_model_data_config(model))
        logits = model(torch.stack([transform(Image.open(path)) for path in paths]))
        labels = torch.tensor([model.pretrained_cfg["label_names"].index(path.parent.name) for path in paths])
        assert run["accuracy"] == pytest.approx(600 / 7)
        assert run["test_loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), rel=1e-5)
        assert run["parameters"] == sum(parameter.numel() for parameter in model.parameters())
        assert f"{run['parameters']:,}" in (settings.out / "results.md").read_text()


def test_interrupted_study_resumes_to_same_weights(settings, results, tmp_path, monkeypatch):
    moved = replace(settings, out=tmp_path, mixers="mlp")
    steps, batch_at = [], BatchLoader.get_training_batch

    def get_batch_or_interrupt(self, seed, augment, step):
        steps.append(step)
        if steps == list(range(6)):
            raise KeyboardInterrupt
        return batch_at(self, seed, augment, step)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(BatchLoader, "get_training_batch", get_batch_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        compare_mixers(moved)
    compare_mixers(moved)
    assert steps == [*range(6), *range(5, 12)]
    weights = f"{results['runs'][1]['model']}/model.safetensors"
    assert (tmp_path / weights).read_bytes() == (settings.out / weights).read_bytes()


def test_changed_settings_or_labels_are_rejected(settings, results, tmp_path):
    shutil.copytree(settings.data, tmp_path / "data")
    (tmp_path / "data/test/red/24.png").rename(tmp_path / "data/test/green/24.png")
    changes = {"data": tmp_path / "data", "steps": 13, "augment": "none", "mixer_args": ("groups=2",), "holdout": 0.5}
    for key, value in changes.items():
        with pytest.raises(UsageError, match="other settings"):
            compare_mixers(replace(settings, **{key: value}))
    assert json.loads((settings.out / "results.json").read_text()) == results


def test_arms_share_initial_weights_and_use_average_pooling(settings):
    backbone = Backbone(replace(settings, mixers="stock, rwkv6,identity", mixer_args=("head_size=8",)))
    assert backbone.mixers == ["stock", "finch", "identity"]
    models = []
    for mixer in backbone.mixers:
        torch.manual_seed(0)
        models.append(backbone.create_model(mixer, 3))
    stock = models[0].state_dict()
    for model in models[1:]:
        assert all(torch.equal(model.state_dict()[key], stock[key]) for key in stock if ".attn." not in key)
    assert models[1].blocks[0].attn.mixer.num_heads == 2
    assert not torch.allclose(*models[2](torch.randn(2, 3, 8, 8)))
    assert Backbone(replace(settings, backbone_args=(*SMALL, "global_pool=token"))).reads_class_token


def test_spec_options_override_mixer_args(settings):
    backbone = Backbone(replace(settings, mixers="attention,attention:head_size=4", mixer_args=("head_size=8",)))
    assert [backbone.create_model(mixer, 3).blocks[0].attn.mixer.num_heads for mixer in backbone.mixers] == [2, 4]


def test_saved_backbone_keeps_image_size(settings, tmp_path):
    options = {"backbone": "test_convnext", "backbone_args": ("depths=1,1,1,1", "dims=[8,8,8,8]"), "image_size": 64}
    model = Backbone(replace(settings, **options)).create_model("mlp", 2)
    save_model(model, tmp_path, ["a", "b"])
    images = torch.randn(2, 3, 64, 64)
    assert torch.equal(timm.create_model(f"local-dir:{tmp_path}", pretrained=True)(images), model(images))


def test_unswapped_sites_are_reported(settings):
    arguments = ("embed_dim=[16,32]", "num_heads=[1,1]", "depth=[1,1]", "key_dim=8")
    backbone = Backbone(replace(settings, backbone="levit_128s", backbone_args=arguments, image_size=64))
    assert "stages.1.downsample.attn_downsample" in backbone.describe_unswapped_sites()
    assert not Backbone(settings).describe_unswapped_sites()


def test_throughput_uses_median_step(monkeypatch):
    wall, cpu = iter([0, 60, 61, 62]), iter([0, 30, 30.5, 31])
    monkeypatch.setattr(
        throughput, "time", type("Clocks", (), {"perf_counter": wall.__next__, "process_time": cpu.__next__})
    )
    meter, accelerator = throughput.ThroughputMeter("images"), create_accelerator("cpu")
    assert set(meter.compute_metrics("test", accelerator).values()) == {None}
    for _ in range(4):
        meter.record_step(8)
    assert meter.compute_metrics("test", accelerator) == {"test_images_per_second": 8, "test_images_per_cpu_second": 16}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mixers": "fnch"}, "finch"),
        ({"mixers": "mlp,mlp"}, "2 times"),
        ({"mixer_args": ("head_size=8",)}, "head_size"),
        ({"mixer_args": ("groups=5",)}, "does not divide"),
        ({"backbone": "vit_tiny"}, "no architecture"),
        ({"backbone": "vit_tiny_patch16_224.nothing"}, "nothing"),
        ({"backbone": "test_resnet", "backbone_args": ()}, "Cannot swap"),
        ({"backbone_args": ("depth",)}, "NAME=VALUE"),
        ({"backbone_args": ("dept=1",)}, "dept"),
        ({"backbone_args": ("pretrained=True",)}, "from scratch"),
        ({"backbone_args": (*SMALL, "global_pool=")}, "one row of logits"),
        ({"image_size": 2}, "fails at image_size=2"),
        ({"image_size": 10**6}, "at most"),
        ({"holdout": 1.0}, "holdout"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"seeds": 0}, "seeds"),
    ],
)
def test_invalid_settings_are_rejected_before_writing(settings, tmp_path, change, message):
    with pytest.raises(UsageError, match=message):
        compare_mixers(replace(settings, out=tmp_path / "out", **change))
    assert not (tmp_path / "out").exists()
