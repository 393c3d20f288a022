"""Renders a document for the terminal, as Markdown and as one HTML page."""

import base64
import re
from collections.abc import Iterator, Sequence

import jinja2
import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tokenmixers.experiments.report.document import Block, Document, PngImage, Table, escape_unprintable

_NAME_WIDTH, _COLUMN_GAP = 24, 2

_PAGE = """\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ document.title }}</title>
<style>
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem; font: 16px/1.5 system-ui, sans-serif;
       color: #1c1e21; background: #fff; }
h1 { font-size: 1.7rem; line-height: 1.2; }
h2 { font-size: 1.25rem; margin-top: 2.5rem; border-bottom: 1px solid #d5d8dc; }
nav a { margin-right: 1rem; color: #2f6db3; white-space: nowrap; }
p, figcaption { max-width: 52rem; overflow-wrap: anywhere; }
.table { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.2rem 0.7rem; text-align: right; }
td { white-space: nowrap; }
th:first-child { text-align: left; }
thead th { border-bottom: 2px solid #1c1e21; vertical-align: bottom; }
tbody th { font-weight: normal; }
tbody tr:nth-child(even) { background: #f3f5f7; }
figure { margin: 1.5rem 0; }
img { max-width: 100%; }
figcaption { color: #555; font-size: 0.9rem; }
</style>
</head>
<body>
<h1>{{ document.title }}</h1>
{% if document.sections | length > 2 %}
<nav>
{% for section in document.sections %}
<a href="#section{{ loop.index }}">{{ section.title }}</a>
{% endfor %}
</nav>
{% endif %}
{% for section in document.sections %}
<h2 id="section{{ loop.index }}">{{ section.title }}</h2>
{% for block in section.blocks %}
{% if block is string %}
<p>{{ block }}</p>
{% elif block.png is defined %}
<figure>
<img src="data:image/png;base64,{{ base64(block.png).decode() }}" alt="{{ block.caption }}">
<figcaption>{{ block.caption }}</figcaption>
</figure>
{% else %}
<div class="table"><table>
<thead><tr>{% for title in block.header %}<th scope="col">{{ title }}</th>{% endfor %}</tr></thead>
<tbody>
{% for row in block.rows %}
<tr><th scope="row">{{ row[0] }}</th>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</tbody>
</table></div>
{% endif %}
{% endfor %}
{% endfor %}
</body>
</html>
"""


def to_html(document: Document) -> str:
    """Return a self-contained page, with its images embedded."""
    page = jinja2.Template(
        _PAGE, autoescape=True, trim_blocks=True, finalize=lambda value: escape_unprintable(str(value))
    )
    return page.render(document=document, base64=base64.b64encode)


def to_markdown(document: Document) -> str:
    parts = [f"# {_escape_markdown(document.title)}"]
    for section in document.sections:
        parts += [f"## {_escape_markdown(section.title)}", *map(_format_markdown_block, section.blocks)]
    return "\n\n".join(parts) + "\n"


def _format_markdown_block(block: Block) -> str:
    if isinstance(block, str):
        return re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", _escape_markdown(block))  # It would start a list.
    if isinstance(block, PngImage):
        return f"![{block.file}]({block.file})\n\n{_format_markdown_block(block.caption)}"
    rule = ["---", *["---:"] * (len(block.header) - 1)]
    return "\n".join(
        "| " + " | ".join(map(_escape_markdown, cells)) + " |" for cells in (block.header, rule, *block.rows)
    )


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", escape_unprintable(text))


def print_document(document: Document, console: Console) -> None:
    """Print the sections that are not details."""
    console.print(Text(escape_unprintable(document.title)), style="bold")
    for section in document.sections:
        if section.detail:
            continue
        console.print(Text(f"\n{escape_unprintable(section.title)}"), style="bold")
        for block in section.blocks:
            if isinstance(block, str):
                console.print(Text(escape_unprintable(block)))
            elif isinstance(block, PngImage):
                console.print(Text(f"Plotted in {escape_unprintable(block.file)}."))
            else:
                console.print(*_create_terminal_tables(block, console.width))


def _create_terminal_tables(table: Table, width: int) -> Iterator[rich.table.Table]:
    """Split a table that exceeds `width`, repeating its first column, so that no number is truncated."""
    titles = [escape_unprintable(title).rsplit(" ", 1) for title in table.header]  # on two lines
    rows = [list(map(escape_unprintable, row)) for row in table.rows]
    widths = [max(map(cell_len, [*title, *(row[index] for row in rows)])) for index, title in enumerate(titles)]
    widths[0] = min(widths[0], _NAME_WIDTH)
    for columns in _group_columns(widths, width):
        part = rich.table.Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, _COLUMN_GAP - 1), pad_edge=False)
        for index in columns:
            title = Text("\n".join(titles[index]))
            part.add_column(title, justify="right" if index else "left", overflow="fold", max_width=widths[index])
        for row in rows:
            part.add_row(*(Text(row[index]) for index in columns))
        yield part


def _group_columns(widths: Sequence[int], limit: int) -> list[list[int]]:
    groups = [[0]]
    for index in range(1, len(widths)):
        if len(groups[-1]) > 1 and sum(widths[column] + _COLUMN_GAP for column in (*groups[-1], index)) > limit:
            groups.append([0])
        groups[-1].append(index)
    return groups
