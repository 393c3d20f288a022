import shutil
from pathlib import Path

import pytest
from rich.console import Console
from toy_study import Killed, read_directory

from tokenmixers.errors import UsageError
from tokenmixers.experiments.report import Document, PngImage, Section, write_report
from tokenmixers.experiments.report_files import MANIFEST, write_report_files
from tokenmixers.files import replace_file

NAMES = ("results.md", "results.html", "plot.png", "compressai/cnn.json")
LEGACY_CURVE = b'{"description": "All test clips pooled, with one MSE over all RGB samples.", "results": {"bpp": [%d]}}'


def write_numbered_report(directory, number):
    document = Document(f"Report {number}", [Section("Results", [PngImage("plot.png", "A plot.", b"png %d" % number)])])
    write_report(directory, document, Console(quiet=True), {"compressai/cnn.json": LEGACY_CURVE % number})


def assert_rejected(directory, message):
    expected = read_directory(directory)
    with pytest.raises(UsageError, match=message):
        write_numbered_report(directory, 2)
    assert read_directory(directory) == expected


@pytest.mark.parametrize("has_report", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_created_or_edited_file_is_not_replaced(tmp_path, name, has_report):
    if has_report:
        write_numbered_report(tmp_path, 1)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    with (tmp_path / name).open("ab") as file:
        file.write(b"user data")
    assert_rejected(tmp_path, f"would replace .*{Path(name).name},")


@pytest.mark.parametrize("write_count", range(len(NAMES) + 2))
@pytest.mark.parametrize("has_manifest", [False, True])
def test_earlier_report_is_replaced_after_kill_at_any_write(tmp_path, monkeypatch, write_count, has_manifest):
    actual, expected, written_paths = tmp_path / "actual", tmp_path / "expected", []

    def replace_until_killed(path, data):
        if len(written_paths) == write_count:
            raise Killed
        written_paths.append(path)
        replace_file(path, data)

    write_numbered_report(actual, 1)
    if not has_manifest:
        (actual / MANIFEST).unlink()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(f"{write_report_files.__module__}.replace_file", replace_until_killed)
        write_numbered_report(actual, 2)
    for directory in (actual, expected):
        write_numbered_report(directory, 3)
    assert read_directory(actual) == read_directory(expected)


@pytest.mark.parametrize("name", NAMES[2:])
def test_user_file_beside_legacy_report_is_not_replaced(tmp_path, name):
    write_numbered_report(tmp_path, 1)
    (tmp_path / MANIFEST).unlink()
    (tmp_path / name).write_bytes(b"png")
    assert_rejected(tmp_path, "would replace")


@pytest.mark.parametrize(
    ("text", "message"), [("[]", "not a report manifest"), ('{"version": 2, "sha256": {}}', "upgrade tokenmixers")]
)
def test_unreadable_manifest_is_not_replaced(tmp_path, text, message):
    (tmp_path / MANIFEST).write_text(text)
    assert_rejected(tmp_path, message)


def test_version_1_manifest_is_accepted(tmp_path):
    shutil.copy(Path(__file__).parent / "fixtures" / "report-manifest-v1.json", tmp_path / MANIFEST)
    (tmp_path / "results.md").write_bytes(b"test")
    write_report_files(tmp_path, {"results.md": b"new"})
    assert (tmp_path / "results.md").read_bytes() == b"new"
