import importlib
import os
import pickle
import subprocess
import sys

import pytest
import torch

from tokenmixers import UsageError, create_mixer, list_mixers
from tokenmixers.cli import main
from tokenmixers.integrations.vct import VCTConfig, VideoModel, save_model
from tokenmixers.mixers import plugin_files, registry
from tokenmixers.mixers.plugin_files import PLUGINS_VARIABLE, add_plugin_files

SOURCE = """\
import torch
from tokenmixers import register_mixer
from tokenmixers.mixers import get_mixer_class

@register_mixer("{name}")
class FilePlugin(get_mixer_class("cnn")):
    noise = torch.rand(2)
"""


@pytest.fixture
def write_plugin(tmp_path, monkeypatch, isolated_registry):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(PLUGINS_VARIABLE, raising=False)
    monkeypatch.setattr(plugin_files, "_imported_values", set())

    def write_plugin(file_name, name, suffix=""):
        (tmp_path / file_name).parent.mkdir(exist_ok=True)
        (tmp_path / file_name).write_text(SOURCE.format(name=name) + suffix)
        return file_name

    return write_plugin


def test_plugin_option_is_repeatable_and_shadows_no_module(write_plugin, capsys):
    first, second = write_plugin("a/torch.py", "own_a"), write_plugin("b/torch.py", "own_b")
    assert main(["--plugin", first, "list", "own*", f"--plugin={second}", "--plugin", first]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == ["own_a", "own_b"]
    assert sys.modules["torch"] is torch
    assert PLUGINS_VARIABLE not in os.environ
    for name in ("own_a", "own_b"):
        assert pickle.loads(pickle.dumps(create_mixer(name, 4))).name == name


def test_first_lookup_changes_neither_seeded_weights_nor_plugin_device(write_plugin, monkeypatch):
    monkeypatch.setenv(PLUGINS_VARIABLE, write_plugin("lazy.py", "own"))
    expected_state = torch.get_rng_state()
    with torch.device("meta"):
        mixer = create_mixer("own:kernel_size=5")
    assert not mixer.noise.is_meta
    assert torch.equal(torch.get_rng_state(), expected_state)


@pytest.mark.parametrize("imports_first", [False, True])
def test_file_that_program_also_imports_runs_once(write_plugin, tmp_path, monkeypatch, imports_first):
    module_name = f"own_plugin_{imports_first}"
    monkeypatch.setenv(PLUGINS_VARIABLE, write_plugin(f"{module_name}.py", "own"))
    monkeypatch.syspath_prepend(tmp_path)
    if imports_first:
        importlib.import_module(module_name)
    assert type(create_mixer("own", 4)) is importlib.import_module(module_name).FilePlugin


@pytest.mark.parametrize(
    ("suffix", "expected_message"),
    [
        ("1 / 0", "at line 8: ZeroDivisionError"),
        ("import timm.missing", "at line 8: ModuleNotFoundError"),
        ("raise SystemExit(0)", "at line 8: SystemExit"),
        ("def", "SyntaxError"),
        ("register_mixer('cnn')(FilePlugin)", "'cnn' is already registered"),
    ],
)
def test_failing_plugin_gives_same_error_on_every_attempt(write_plugin, capsys, suffix, expected_message):
    path = write_plugin("broken.py", "own", suffix)
    assert main(["list", "--plugin", path]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "broken.py failed to load" in line
    assert expected_message in line
    with add_plugin_files([path]), pytest.raises(UsageError, match=expected_message):
        list_mixers()
    assert "own" not in list_mixers()


@pytest.mark.parametrize(
    ("values", "expected_message"), [(["missing.py"], "missing.py"), (["."], "is not a file"), ([], "takes the path")]
)
def test_missing_plugin_gives_error(write_plugin, capsys, values, expected_message):
    assert main(["list", "--plugin", *values]) == 2
    assert expected_message in capsys.readouterr().err


def test_stored_model_loads_in_subprocess_only_with_its_plugin(write_plugin, tmp_path, monkeypatch, capsys):
    path = write_plugin("codec_plugin.py", "own")
    program = "from tokenmixers.integrations.vct import load_model\n"
    program += "print(load_model('../m').entropy.cur.blocks[0].mixer.kernel_size)"
    with add_plugin_files([path]):
        save_model(VideoModel(VCTConfig.preset("small", "own:kernel_size=5", dim=8)), "m")
        (tmp_path / "elsewhere").mkdir()
        assert subprocess.check_output([sys.executable, "-c", program], cwd="elsewhere", text=True) == "5\n"
    monkeypatch.delitem(registry.MIXER_CLASSES, "own")
    (tmp_path / "clip.atem").touch()
    assert main(["atem", "decode", "m", "clip.atem", "clip.y4m"]) == 2
    assert "pass --plugin FILE" in capsys.readouterr().err
