"""Follows docs/adding-an-experiment.md, whose code blocks are files that import each other."""

import re
import runpy
import sys
from pathlib import Path

from tokenmixers import cli, experiments

GUIDE = Path(__file__).parents[2] / "docs" / "adding-an-experiment.md"


def test_guide_adds_working_command(tmp_path, monkeypatch):
    settings, compare, import_line, table_row, test = re.findall(r"```py\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    for code in (settings, compare, test):
        path = tmp_path / code.splitlines()[0].removeprefix("# ")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(code)
    monkeypatch.setattr(experiments, "__path__", [*experiments.__path__, str(tmp_path / "tokenmixers/experiments")])
    namespace = dict(vars(cli))
    try:
        exec(import_line, namespace)
        monkeypatch.setattr(cli, "COMMANDS", cli.COMMANDS | eval(f"{{{table_row}}}", namespace))
        runpy.run_path(path)["test_cnn_learns_delay_and_identity_does_not"](tmp_path / "out")
    finally:
        for name in [name for name in sys.modules if name.startswith("tokenmixers.experiments.delay")]:
            del sys.modules[name]
    assert (tmp_path / "out" / "results.html").exists()
