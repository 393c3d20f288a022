"""Writes a report's files without replacing any that a user created or edited (docs/formats.md#report-manifest)."""

import base64
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tokenmixers.errors import UsageError, require_version
from tokenmixers.files import replace_file
from tokenmixers.utils.lists import format_truncated_list

MARKDOWN, PAGE, PLOT = "results.md", "results.html", "results.png"
REPORT_FILES = (MARKDOWN, PAGE, PLOT)
MANIFEST = ".report-manifest.json"
VERSION = 1

# Reports of releases that wrote no manifest are recognized by these bytes.
_PAGE_SIGNATURE = b"default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_CURVE_SIGNATURE = b'"description": "All test clips pooled, with one MSE over all RGB samples.'

Digests = dict[str, list[str]]


def validate_report_files(directory: Path, names: Iterable[str]) -> None:
    """Raise UsageError if one of the relative paths `names` holds anything but the unedited output of a report."""
    _hash_replaceable_files(directory, names, _read_manifest(directory))


def write_report_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Write `contents`, keyed by relative path. Nothing is written if `validate_report_files` would raise."""
    manifest = _read_manifest(directory)
    old_digests = _hash_replaceable_files(directory, contents, manifest)
    digests = (manifest or {}) | {name: [_hash_bytes(data)] for name, data in contents.items()}
    for name in contents:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
    # The manifest accepts both versions of each file until all are written, so a kill leaves none unrecognized.
    _write_manifest(directory, digests | {name: [*digests[name], old] for name, old in old_digests.items()})
    for name, data in contents.items():
        replace_file(directory / name, data)
    _write_manifest(directory, digests)


def _hash_replaceable_files(directory: Path, names: Iterable[str], manifest: Digests | None) -> dict[str, str]:
    """The SHA-256 of each of `names` that exists. Raises UsageError if a report did not write all of them."""
    digests, conflicts = {}, set()
    for name in names:
        path = directory / name
        if path.is_file():
            digests[name] = _hash_bytes(data := path.read_bytes())
            if manifest is None:
                is_replaceable = _is_legacy_report_file(directory, name, data)
            else:
                is_replaceable = digests[name] in manifest.get(name, ())
            if not is_replaceable:
                conflicts.add(path)
        elif os.path.lexists(path):
            conflicts.add(path)
        elif os.path.lexists(path.parent) and not path.parent.is_dir():
            conflicts.add(path.parent)
    if conflicts:
        paths = format_truncated_list(map(str, sorted(conflicts)))
        raise UsageError(
            f"The report would replace {paths}, which it did not write or which was edited since. "
            "Move or remove each such file and run the command again, or choose another directory."
        )
    return digests


def _is_legacy_report_file(directory: Path, name: str, data: bytes) -> bool:
    page = (directory / PAGE).read_bytes() if (directory / PAGE).is_file() else b""
    if name in (MARKDOWN, PAGE):
        return _PAGE_SIGNATURE in page
    return _CURVE_SIGNATURE in data or b'base64,%s"' % base64.b64encode(data) in page


def _read_manifest(directory: Path) -> Digests | None:
    path = directory / MANIFEST
    if not path.exists():
        return None
    try:
        manifest = json.loads(path.read_bytes())
        version, digests = manifest["version"], {name: list(value) for name, value in manifest["sha256"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not a report manifest ({error!r}). Move or remove it.") from error
    require_version(path, version, VERSION)
    return digests


def _write_manifest(directory: Path, digests: Digests) -> None:
    replace_file(directory / MANIFEST, json.dumps({"version": VERSION, "sha256": digests}, indent=1).encode())


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
