import base64
import io
import json
from html.parser import HTMLParser

import pytest
from PIL import Image
from rich.console import Console

from tokenmixers.console import create_console
from tokenmixers.errors import UsageError
from tokenmixers.experiments.progress import create_progress
from tokenmixers.experiments.report import Column, Document, ReportConfig, Section, Table, report_scores
from tokenmixers.experiments.report.render import print_document, to_markdown

CONFIG = ReportConfig("Title", Column("loss", "loss", ".2f"), [Column("seconds", "s", ".1f")])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def create_runs(losses):
    return [
        {"mixer": mixer, "seed": seed, "loss": loss, "seconds": 1.0 + seed}
        for mixer, values in losses.items()
        for seed, loss in enumerate(values)
    ]


def test_scores_are_ranked_in_every_format(tmp_path, capsys):
    losses = {"identity": (1.9, 2.0, 2.1), "mlp": (1.0, 1.1, 1.2), "cnn": (0.9, 1.0, 1.1), "rnn": (0.5,), "gru": (3,)}
    results = {
        "runs": create_runs(losses),
        "notes": ["A note."],
        "failures": [{"mixer": "rnn", "seed": 1, "error": "The loss is nan."}],
        "settings": {"depths": [1, 2]},
    }
    report_scores(tmp_path, {"runs": []}, CONFIG, Console(quiet=True))  # An earlier report.
    summary = report_scores(tmp_path, results, CONFIG, create_console())

    assert summary["cnn"] == {"mean": 1.0, "sd": pytest.approx(0.1), "seeds": [0.9, 1.0, 1.1], "ties": "a"}
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["results.html", "results.md", "results.png"]
    markdown = (tmp_path / "results.md").read_text()
    assert [line for line in markdown.splitlines() if line.startswith("|")] == [
        "| mixer | loss | sd | ties | seeds | minus identity | s |",
        "| --- | ---: | ---: | ---: | ---: | ---: | ---: |",
        "| rnn | 0.50 |  |  | 1 | -1.50 | 1.0 |",
        "| cnn | 1.00 | 0.10 | a | 3 | -1.00 | 2.0 |",
        "| mlp | 1.10 | 0.10 | a | 3 | -0.90 | 2.0 |",
        "| identity | 2.00 | 0.10 | b | 3 |  | 2.0 |",
        "| gru | 3.00 |  |  | 1 | +1.00 | 1.0 |",
    ]
    page, terminal = Page(tmp_path / "results.html"), capsys.readouterr().out
    for output in (markdown, " ".join(page.text), terminal):
        assert "Better than identity: cnn, mlp. Not ranked, with one seed: rnn, gru." in output
        assert "mixer rnn, seed 1: The loss is nan." in output
        assert "A note." in output and "-0.90" in output
    assert "Settings: depths 1, 2." in page.text

    (image_link,) = (link for link in page.links if not link.startswith("#"))
    assert (
        base64.b64decode(image_link.removeprefix("data:image/png;base64,")) == (tmp_path / "results.png").read_bytes()
    )
    assert Image.open(tmp_path / "results.png").format == "PNG"


def test_markup_in_names_is_escaped(tmp_path, capsys):
    name = r"[/b]$\x$|:x:<script>"
    console = create_console()
    with create_progress(console) as progress:
        progress.add_task(name)
        console.print(progress.get_renderable())
    results = {"runs": create_runs({name: (1.0,)}), "notes": [name, "caf\udce9\x1b[2J\nclip"]}
    report_scores(tmp_path, results, CONFIG, console)

    terminal, page = capsys.readouterr().out, Page(tmp_path / "results.html")
    assert terminal.count(name) == 3  # the bar, the table and the note
    assert r"caf\udce9\x1b[2J clip" in terminal
    assert r"| \[/b\]\$\\x\$\|:x:\<script\> |" in (tmp_path / "results.md").read_text()
    assert page.text.count(name) == 2 and "script" not in page.tags


def test_markdown_escapes_list_and_heading_markers():
    notes = ["1. clip", "- clip", "# clip", "1.5 s", "-5%"]
    lines = to_markdown(Document("T", [Section("S", notes)])).split("\n\n")[2:]
    assert lines == [r"1\. clip", r"\- clip", r"\# clip", "1.5 s", "-5%\n"]


@pytest.mark.parametrize("name", ["cnn", "gated_deltanet+" * 6])
def test_wide_table_is_split_without_truncation(name):
    numbers = [f"{1234567 + index:,}" for index in range(20)]
    table = Table(["mixer", *["a long title"] * 20], [[name, *numbers]])
    console = Console(file=io.StringIO(), width=80)
    print_document(Document("T", [Section("S", [table])]), console)
    output = console.file.getvalue()
    assert max(map(len, output.splitlines())) <= 80
    assert [word for word in output.split() if "," in word] == numbers


def test_report_without_runs_lists_failures(tmp_path):
    results = {"runs": [], "failures": [{"mixer": "cnn", "seed": 0, "error": "Diverged."}]}
    assert report_scores(tmp_path, results, CONFIG, create_console()) == {}
    assert "mixer cnn, seed 0: Diverged." in Page(tmp_path / "results.html").text


def test_duplicate_runs_are_rejected(tmp_path):
    with pytest.raises(UsageError, match="one run for each mixer and seed"):
        report_scores(tmp_path, {"runs": create_runs({"cnn": (1.0,)}) * 2}, CONFIG, create_console())
