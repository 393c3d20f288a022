"""Writes a report's files, and builds the sections that every report ends with."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from tokenmixers.experiments.report.document import Document, PngImage, Section, escape_unprintable
from tokenmixers.experiments.report.render import print_document, to_html, to_markdown
from tokenmixers.experiments.report_files import MARKDOWN, PAGE, write_report_files
from tokenmixers.experiments.results import Results


def write_report(
    out: Path, document: Document, console: Console, attachments: Mapping[str, bytes] | None = None
) -> None:
    """Print `document`, and write results.md, results.html, its images and `attachments` (by relative path) to `out`.

    Raises:
        UsageError: If that would replace a file other than the unedited output of an earlier report.
    """
    print_document(document, console)
    blocks = (block for section in document.sections for block in section.blocks)
    images = {block.file: block.png for block in blocks if isinstance(block, PngImage)}
    pages = {MARKDOWN: to_markdown(document).encode(), PAGE: to_html(document).encode()}
    write_report_files(out, {**(attachments or {}), **images, **pages})
    console.print(Text(f"\nThe full report is {escape_unprintable(str(out / PAGE))}"), soft_wrap=True)


def create_closing_sections(results: Results, notes: Sequence[str] = ()) -> list[Section]:
    """Return the sections on failed runs, on `results["notes"]` and `notes`, and on the settings and machine."""
    failures = [
        ", ".join(_format_entry(key, value) for key, value in failure.items() if key != "error")
        + f": {failure['error']}"
        for failure in results.get("failures", [])
    ]
    if failures:
        failures.append("Means exclude failed runs, which may favor a mixer that fails on some seeds.")
    setup = [
        f"{part.capitalize()}: " + "; ".join(_format_entry(*entry) for entry in results[part].items()) + "."
        for part in ("settings", "machine")
        if results.get(part)
    ]
    if results.get("several_machines"):
        notes = [*notes, "The study was resumed on another machine or set-up, so its times are not comparable."]
    sections = [
        Section("Failed runs", failures),
        Section("Notes", list(dict.fromkeys([*results.get("notes", []), *notes]))),
        Section("Set-up", setup, detail=True),
    ]
    return [section for section in sections if section.blocks]


def _format_entry(key: str, value: object) -> str:
    return f"{key} {', '.join(map(str, value)) if isinstance(value, list | tuple) else value}"
