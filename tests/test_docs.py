"""The Python examples in the docs run, with substitutes for the files that a reader would have."""

import re
import shutil
import sys
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import timm
import torch
from PIL import Image

import tokenmixers
from tokenmixers.experiments.vision.backbone import save_model

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
EXAMPLES = {
    f"{page.name} {number}": code
    for page in [README, *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL), 1)
}


def copy_study_results(monkeypatch):
    Path("runs/mine").mkdir(parents=True)
    shutil.copy(ROOT / "benchmarks/results/atem/real.json", "runs/mine/results.json")


def set_up_short_conversion(monkeypatch):
    Path("photos").mkdir()
    for color in ("red", "blue"):
        Image.new("RGB", (40, 30), color).save(f"photos/{color}.png")
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create_model(name, depth=1))
    shorten_conversion(monkeypatch)


def set_up_language_conversion(monkeypatch):
    transformers = pytest.importorskip("transformers")
    Path("corpus.txt").write_text("A short text.")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 16}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **sizes))

    def tokenize_text(text):
        return SimpleNamespace(input_ids=list(text.encode()))

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda name: model)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: tokenize_text)
    shorten_conversion(monkeypatch)


def shorten_conversion(monkeypatch):
    convert_briefly = partial(tokenmixers.convert_mixers, site_steps=1, model_steps=1, batch_size=2)
    monkeypatch.setattr(tokenmixers, "convert_mixers", convert_briefly)


def save_classifier(monkeypatch):
    model = tokenmixers.swap_mixers(timm.create_model("test_vit", num_classes=2), "finch")
    save_model(model, Path("results/runs/finch-seed0/model"), ["cat", "dog"])


def protect_global_settings(monkeypatch):
    """Importing CompressAI's evaluation script changes the thread count and a cuDNN flag."""
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)


SETUP_FUNCTIONS = {
    "README.md 2": set_up_language_conversion,
    "atem-report.md 1": copy_study_results,
    "compressai.md 3": protect_global_settings,
    "conversion.md 1": set_up_short_conversion,
    "conversion.md 2": set_up_language_conversion,
    "vision.md 1": save_classifier,
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_example_runs(example, isolated_registry, monkeypatch, tmp_path):
    if "compressai" in EXAMPLES[example]:
        pytest.importorskip("compressai")
    monkeypatch.chdir(tmp_path)
    if example in SETUP_FUNCTIONS:
        SETUP_FUNCTIONS[example](monkeypatch)
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    exec(EXAMPLES[example], vars(module))  # The test fails if the example raises, or if one of its assertions does.


def test_readme_links_exist():
    """`make docs` checks the links of the other pages."""
    links = re.findall(r"\]\((?!http)([^)#]+)", README.read_text(encoding="utf-8"))
    assert "docs/quickstart.md" in links
    assert [link for link in links if not (ROOT / link).exists()] == []


@pytest.mark.parametrize("page", ["README.md", "docs/mixers.md"])
def test_every_built_in_mixer_is_documented(page):
    rows = [line.split("|")[1] for line in (ROOT / page).read_text(encoding="utf-8").splitlines() if line[:1] == "|"]
    assert [name for name in tokenmixers.list_mixers() if f"`{name}`" not in "".join(rows)] == []


def test_changelog_has_current_version():
    assert f"\n## {tokenmixers.__version__}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
