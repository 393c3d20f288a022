"""The structure of a report, independent of its output format. All text is plain, never markup."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """A table of formatted cells, whose first column names the rows."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def drop_empty_columns(self) -> "Table":
        indices = [index for index in range(len(self.header)) if any(row[index] for row in self.rows)]
        header, *rows = ([cells[index] for index in indices] for cells in (self.header, *self.rows))
        return Table(header, rows)


@dataclass(frozen=True)
class PngImage:
    """An image, which is written to the path `file` relative to the output directory."""

    file: str
    caption: str
    png: bytes


Block = Table | PngImage | str


@dataclass(frozen=True)
class Section:
    """A heading with tables, images and paragraphs. With `detail=True`, it is omitted from terminal output."""

    title: str
    blocks: Sequence[Block]
    detail: bool = False


@dataclass(frozen=True)
class Document:
    """A whole report."""

    title: str
    sections: Sequence[Section]


def escape_unprintable(text: str) -> str:
    """Collapse whitespace, and escape control characters and the undecodable bytes of file names."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in " ".join(text.split()))
