"""The files that docs/adding-an-op.md lists form a working op."""

import re
import runpy
from pathlib import Path

import tokenmixers.ops
from tokenmixers.ops.cpu import launch

GUIDE = Path(__file__).parents[2] / "docs" / "adding-an-op.md"


def test_example_op_passes_its_test(tmp_path, monkeypatch):
    for name, code in re.findall(r"```py\n# (\S+)\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code, encoding="utf-8")
    monkeypatch.setattr(tokenmixers.ops, "__path__", [*tokenmixers.ops.__path__, str(tmp_path / "tokenmixers/ops")])
    monkeypatch.setattr(launch, "list_sources", lambda kernel_path: [kernel_path])
    example_test = runpy.run_path(str(tmp_path / "tests/ops/test_decay_scan.py"))["test_decay_scan_matches_definition"]
    for backend in ("numba", "torch"):
        example_test(backend)
