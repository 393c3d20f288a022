"""What a user gets from pip (docs/install.md)."""

import importlib
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

import tokenmixers
from tokenmixers.errors import MissingExtraError
from tokenmixers.experiments import EXTRA_PACKAGES

ROOT = Path(__file__).parents[1]
REPORT_PACKAGES = ["filelock", "jinja2", "matplotlib", "PIL", "scipy"]


def test_wheel_contains_exactly_the_package_files(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "tokenmixers", source / "tokenmixers", ignore=shutil.ignore_patterns("__pycache__"))
    expected = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert "tokenmixers/py.typed" in expected


@pytest.fixture
def import_without(monkeypatch):
    """A function that imports a module of `tokenmixers.experiments` anew, as if `packages` were not installed."""

    def import_module(module, packages):
        for name in list(sys.modules):
            if name.startswith("tokenmixers.experiments") or name.partition(".")[0] in packages:
                del sys.modules[name]
        sys.modules.update(dict.fromkeys(packages))
        return importlib.import_module(f"tokenmixers.experiments.{module}")

    monkeypatch.setattr(tokenmixers, "experiments", tokenmixers.experiments)  # The import rebinds this attribute.
    monkeypatch.setattr(sys, "executable", "/my env/python")
    importlib.import_module("tokenmixers.experiments.vision.compare")  # Extension modules cannot be imported twice.
    original_modules = dict(sys.modules)
    yield import_module
    for name in list(sys.modules):
        if name.startswith("tokenmixers.experiments") or sys.modules[name] is None:
            del sys.modules[name]
    sys.modules.update(original_modules)


@pytest.mark.parametrize(
    ("module", "package"),
    [
        ("atem.compare", "av"),
        ("atem.evaluate", "av"),
        ("atem.summary", "matplotlib"),
        ("report", "scipy"),
        ("runner", "filelock"),
        ("study", "filelock"),
        ("video", "av"),
    ],
)
def test_documented_import_names_missing_extra(import_without, module, package):
    hint = f'needs {package}.* Run: "/my env/python" -m pip install "tokenmixers\\[experiments\\]"'
    with pytest.raises(MissingExtraError, match=hint):
        import_without(module, [package])


@pytest.mark.parametrize(
    ("module", "used_packages"),
    [
        ("training", []),
        ("study", ["filelock"]),
        ("tasks.groups.compare", REPORT_PACKAGES),
        ("tasks.coinflip.compare", REPORT_PACKAGES),
        ("tasks.recall.compare", REPORT_PACKAGES),
        ("tasks.lm.compare", REPORT_PACKAGES),
        ("vision.compare", [*REPORT_PACKAGES, "natsort"]),
    ],
)
def test_module_imports_without_unused_packages(import_without, module, used_packages):
    assert import_without(module, set(EXTRA_PACKAGES) - set(used_packages)).__name__.endswith(module)


def test_extra_packages_lists_every_requirement():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for requirement in project["optional-dependencies"]["experiments"]:
        record = distribution(re.match(r"[\w-]+", requirement)[0]).read_text("RECORD")
        assert {line.partition("/")[0] for line in record.splitlines()} & set(EXTRA_PACKAGES), requirement


def test_workflow_matches_ci_script():
    script = re.findall(r"^make .*", (ROOT / ".ci" / "run").read_text(), re.MULTILINE)
    assert script and re.findall(r"run: (make .*)", (ROOT / ".github/workflows/ci.yml").read_text()) == script
