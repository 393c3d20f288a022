"""Reports: results become terminal tables, results.md, results.html and plots."""

from tokenmixers.errors import translate_import_error

with translate_import_error(__name__, "experiments"):
    from tokenmixers.experiments.report.document import Block, Document, PngImage, Section, Table
    from tokenmixers.experiments.report.plot import render_png
    from tokenmixers.experiments.report.scores import Column, ReportConfig, create_score_section, report_scores
    from tokenmixers.experiments.report.writer import create_closing_sections, write_report

__all__ = [
    "Block",
    "Column",
    "Document",
    "PngImage",
    "ReportConfig",
    "Section",
    "Table",
    "create_closing_sections",
    "create_score_section",
    "render_png",
    "report_scores",
    "write_report",
]
