import subprocess
import sys

import pytest

from tokenmixers import __version__, register_mixer
from tokenmixers.cli import main
from tokenmixers.contract import check
from tokenmixers.mixers import Identity


def test_version_option_imports_no_heavy_package():
    program = """
import runpy, sys, torch
preloaded = set(sys.modules)
try:
    runpy.run_module("tokenmixers")
finally:
    packages = {"timm", "transformers", "numba", "triton", "accelerate", "av", "matplotlib", "torch._dynamo"}
    print(packages & set(sys.modules) - preloaded)
"""
    output = subprocess.check_output([sys.executable, "-c", program, "--version"], text=True)
    assert output.splitlines() == [f"tokenmixers {__version__}", "set()"]


def test_list_filters_by_wildcard(capsys):
    assert main(["list", "f*"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["finch", "rwkv6", "yes", "yes", "yes", "yes", "any"]


def test_check_exits_with_1_for_non_causal_mixer(capsys, isolated_registry, monkeypatch):
    monkeypatch.setattr(check, "RULES", [rule for rule in check.RULES if rule.name == "causality"])

    @register_mixer("non_causal")
    class NonCausal(Identity):
        def mix(self, x, context, state):
            return super().mix(x.flip(1), context, state)

    assert main(["check", "non_causal"]) == 1
    assert "FAIL causality (causal=True)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check finch --length 0", "length must be an integer of at least 71"),
        ("check fintch", "Did you mean 'finch'?"),
        ("check [/red]", "Unknown mixer '[/red]'"),
        ("check finch --device cuda:99", "'cuda:99' is not available"),
        ("check finch --compile-backend inducter", "Did you mean 'inductor'?"),
        ("atem compare --out out --mixers finch,goos", "Did you mean 'goose'?"),
        ("atem compare --out out --train missing.mp4 --test missing.mp4", "missing.mp4"),
        ("atem compare --out out --steps 0", "steps"),
    ],
)
def test_invalid_input_prints_one_line_error(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_missing_extra_prints_install_command(capsys, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("tokenmixers.experiments.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "av", None)
    assert main(["atem", "compare", "--out", str(tmp_path)]) == 2
    assert f'{sys.executable} -m pip install "tokenmixers[experiments]"' in capsys.readouterr().err
