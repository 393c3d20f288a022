"""The report of a compression study, generated from its results alone (docs/atem-report.md)."""

from collections.abc import Iterable
from pathlib import Path

from rich.console import Console

from tokenmixers.errors import translate_import_error
from tokenmixers.experiments.report import Document, Section, create_closing_sections, write_report
from tokenmixers.experiments.report_files import REPORT_FILES
from tokenmixers.experiments.results import JsonObject, Results

with translate_import_error(__name__, "experiments"):
    from tokenmixers.experiments.atem.compressai_json import format_curves, list_curve_files
    from tokenmixers.experiments.atem.sections import costs, diagnostics, rates, sequences, validity
    from tokenmixers.experiments.atem.sections.report_data import ReportData

TITLE = "Token mixers in a video entropy model, after ATEM"
_SECTION_FACTORIES = (
    validity.create_warning_sections,
    rates.create_rate_sections,
    sequences.create_sequence_sections,
    costs.create_cost_sections,
    diagnostics.create_ablation_sections,
    diagnostics.create_sweep_sections,
    diagnostics.create_bit_map_sections,
    validity.create_check_sections,
)


def report_study(out: Path, results: Results, console: Console) -> JsonObject:
    """Print the report and write its files to the directory `out`.

    Returns:
        The report's numbers, which results.json stores as `summary`. Rate changes are fractions: -0.1 is 10% less.
    """
    data = ReportData(out, results)
    sections, curve_files = [Section("Results", ["No mixer has a seed that finished at every rate."])], {}
    if data.means:
        sections = [section for create_sections in _SECTION_FACTORIES for section in create_sections(data)]
        curve_files = format_curves(data.means, data.anchors, results)
    sections = sorted([*sections, *create_closing_sections(results)], key=lambda section: section.detail)
    write_report(out, Document(TITLE, sections), console, curve_files)
    return data.summary


def list_report_files(curve_names: Iterable[str]) -> list[str]:
    """Return the relative paths that the report may write for these mixers and anchors."""
    plots = (sequences.CLASS_PLOT, costs.COST_PLOT, diagnostics.SWEEP_PLOT, diagnostics.BIT_MAP_PLOT)
    return [*REPORT_FILES, *plots, *list_curve_files(curve_names)]
