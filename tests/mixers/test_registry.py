import functools
import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tokenmixers import Capabilities, Mixer, UsageError, create_mixer, list_mixers, register_mixer
from tokenmixers.cli import main
from tokenmixers.mixers import Finch, registry

BUILT_IN = [
    "attention",
    "cnn",
    "deltaproduct",
    "eagle",
    "finch",
    "gated_deltanet",
    "gla",
    "goose",
    "gru",
    "identity",
    "kda",
    "mamba",
    "mamba2",
    "mlp",
    "pooling",
    "rnn",
    "rwkv4",
    "s4d",
]
INVALID_ENTRY_POINTS = """
[tokenmixers.mixers]
import_error = invalid_plugin:Missing
not_a_mixer = json:loads
finch = running_mean:RunningMean
"""


def test_list_mixers_filters_by_wildcard():
    assert list_mixers() == BUILT_IN
    assert list_mixers("*o*g") == ["pooling"]
    assert list_mixers("rwkv*") == ["rwkv4"]


@pytest.mark.parametrize(("alias", "name"), [("rwkv5", "eagle"), ("rwkv6", "finch"), ("rwkv7", "goose")])
def test_alias_resolves_to_registered_name(alias, name):
    assert create_mixer(alias, dim=8).name == name


def test_unknown_name_or_option_suggests_closest_match():
    with pytest.raises(UsageError, match=r"Unknown mixer 'Fintch'\. Did you mean 'finch'"):
        create_mixer("Fintch")
    with pytest.raises(UsageError, match=r"Unknown finch option 'heads'\. Did you mean 'num_heads'"):
        create_mixer("finch", heads=2)


def test_registered_subclass_accepts_base_options(isolated_registry):
    @register_mixer("narrow_finch", aliases=["nf"])
    class NarrowFinch(Finch):
        def __init__(self, **options):
            super().__init__(head_size=8, **options)

    assert create_mixer("nf", dim=32, mix_rank=4).num_heads == 4
    assert list_mixers("*finch") == ["finch", "narrow_finch"]


@pytest.mark.parametrize(
    ("name", "aliases", "cls", "message"),
    [
        ("finch", (), type("New", (Mixer,), {}), "'finch' is already registered"),
        ("new", ["rwkv6"], type("New", (Mixer,), {}), "'rwkv6' is already registered"),
        ("new", (), Finch, "already registered as 'finch'"),
        ("new", (), torch.nn.Linear, "subclass of tokenmixers.Mixer"),
        ("../new", (), type("New", (Mixer,), {}), "letters, digits"),
    ],
)
def test_invalid_registration_leaves_registry_unchanged(name, aliases, cls, message, isolated_registry):
    with pytest.raises(UsageError, match=message):
        register_mixer(name, aliases)(cls)
    assert list_mixers() == BUILT_IN


def test_missing_capability_error_lists_alternatives(isolated_registry):
    @register_mixer("causal_only")
    class CausalOnly(Mixer):
        capabilities = Capabilities(bidirectional=False)

    with pytest.raises(UsageError, match=r"causal_only lacks the capability 'bidirectional'.*attention, .*finch"):
        create_mixer("causal_only", causal=False)
    with pytest.raises(UsageError, match=r"'streams'.*finch"):
        create_mixer("causal_only").stream(torch.zeros(1, 1, 512))


@pytest.fixture
def plugin_directory(tmp_path, isolated_registry, monkeypatch):
    """A directory on `sys.path`. The registry loads its plugins again, and forgets them after the test."""
    (directory := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(registry, "_plugin_errors", {})
    monkeypatch.setattr(registry, "_load_plugins", functools.cache(registry._load_plugins.__wrapped__))
    yield directory
    sys.modules.pop("running_mean", None)


def test_installed_plugin_works_beside_invalid_plugins(plugin_directory, tmp_path, capsys):
    source = shutil.copytree(Path(__file__).parents[2] / "examples" / "plugin", tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", plugin_directory, source], check=True)
    (metadata_directory := plugin_directory / "invalid_mixers-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: invalid-mixers\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(INVALID_ENTRY_POINTS)
    (plugin_directory / "invalid_plugin.py").write_text("import a_missing_library")
    importlib.invalidate_caches()

    assert main(["list"]) == 0
    output, errors = capsys.readouterr()
    assert [line.split()[0] for line in output.splitlines()[1:]] == sorted([*BUILT_IN, "running_mean"])
    assert "'import_error' (invalid_plugin:Missing, from invalid-mixers)" in errors
    assert "'not_a_mixer'" in errors
    assert "'finch' is already registered" in errors

    assert main(["check", "running_mean"]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == "running_mean satisfies the contract."
    assert main(["check", "import_error"]) == 2
    assert "No module named 'a_missing_library'" in capsys.readouterr().err
