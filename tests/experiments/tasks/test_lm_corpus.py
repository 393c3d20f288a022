import codecs
import os
import tracemalloc

import pytest

from tokenmixers.errors import UsageError
from tokenmixers.experiments.tasks.lm import corpus as corpus_module
from tokenmixers.experiments.tasks.lm.corpus import Corpus, count_shared_passages, require_disjoint_files

TEXT = "naïve 文字\nsecond line 🙂\n"


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def read_all_bytes(corpus):
    return corpus.read_bytes(0, 1 << 20)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("prefix", [b"", codecs.BOM_UTF8])
def test_bom_and_line_endings_do_not_change_tokens(tmp_path, monkeypatch, prefix, newline):
    expected = Corpus([write_file(tmp_path / "plain.txt", TEXT)]).get_metadata()
    monkeypatch.setattr(corpus_module, "CHUNK_SIZE", 3)
    corpus = Corpus([write_file(tmp_path / "saved.txt", prefix + TEXT.replace("\n", newline).encode())])
    assert read_all_bytes(corpus) == b"\xff" + TEXT.encode()
    assert corpus.get_metadata() == expected and expected["bytes"] == len(TEXT.encode())


@pytest.mark.parametrize(
    ("valid", "invalid"),
    [
        (b"", "text".encode("utf-16")),
        (b"caf", b"\xe9 au lait"),
        (codecs.BOM_UTF8 + b"a\r\n", b"\x80"),
        ("文\r\n".encode() * 300_000, b"\xc3("),
        (b"truncated ", "文".encode()[:2]),
    ],
    ids=["utf-16", "latin-1", "after-bom", "after-many-chunks", "truncated"],
)
def test_invalid_utf8_error_names_file_and_byte_offset(tmp_path, valid, invalid):
    with pytest.raises(
        UsageError, match=rf"bad\.txt is not UTF-8 .*0x{invalid[0]:02x}\) at byte offset {len(valid)}\."
    ):
        Corpus([write_file(tmp_path / "bad.txt", valid + invalid)])


def test_directory_is_read_recursively_in_order_with_each_file_once(tmp_path):
    root = tmp_path / "text [1]"
    for name, data in {"b": "B", "a/z.md": "Z", "empty": "", ".git/index": b"\x80", ".DS_Store": b"\x80"}.items():
        write_file(root / name, data)
    (root / "linked").symlink_to(write_file(tmp_path / "other" / "c", "C").parent)
    corpus = Corpus([root, root / "b"])
    assert read_all_bytes(corpus) == b"\xffZ\xffB\xffC"
    assert corpus.read_windows([0, 3], 3).tolist() == [list(b"\xffZ\xffB"), list(b"B\xffC\xff")]


def test_missing_or_empty_input_is_rejected(tmp_path):
    with pytest.raises(UsageError, match=r"missing\.txt does not exist"):
        Corpus([tmp_path / "missing.txt"])
    with pytest.raises(UsageError, match="no text in"):
        Corpus([write_file(tmp_path / "empty.txt", codecs.BOM_UTF8)])


@pytest.mark.parametrize(
    "create_duplicate",
    [
        os.link,
        os.symlink,
        lambda source, path: write_file(path, source.read_bytes()),
        lambda source, path: write_file(path, codecs.BOM_UTF8 + source.read_bytes().strip().replace(b"\n", b"\r\n")),
    ],
    ids=["hard-link", "symbolic-link", "copy", "saved-on-windows"],
)
def test_file_in_both_sets_is_rejected(tmp_path, create_duplicate):
    train, test = tmp_path / "train", tmp_path / "test"
    for directory in (train, test):
        write_file(directory / "blank.txt", "\n")
        write_file(directory / "own.txt", TEXT + directory.name)
    source = write_file(train / "source.txt", TEXT)
    require_disjoint_files(Corpus([train]), Corpus([test]))
    create_duplicate(source, test / "duplicate.txt")
    with pytest.raises(UsageError, match=r"duplicate\.txt has the same text as the training file .*source\.txt"):
        require_disjoint_files(Corpus([train]), Corpus([test]))


def test_shared_passages_are_counted_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "CHUNK_SIZE", 100)
    text = "".join(f"{number:08}" for number in range(128))
    train = Corpus([write_file(tmp_path / "train.txt", "x" * 99 + text[:800])])
    assert count_shared_passages(train, Corpus([write_file(tmp_path / "test.txt", text)])) == (3, 4)


def test_sampled_windows_cover_every_offset_and_depend_on_seed_and_step(tmp_path):
    corpus = Corpus([write_file(tmp_path / "text.txt", "abcde")])
    windows = corpus.sample_windows(64, 3, seed=0, step=0)
    assert set(map(bytes, windows.tolist())) == {b"\xffabc", b"abcd", b"bcde"}
    assert windows.equal(corpus.sample_windows(64, 3, seed=0, step=0))
    assert not any(windows.equal(corpus.sample_windows(64, 3, *key)) for key in [(1, 0), (0, 1)])


def test_memory_is_bounded_for_a_file_without_line_breaks(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "CHUNK_SIZE", 1 << 14)
    path = write_file(tmp_path / "large.txt", "x" * (1 << 22))
    tracemalloc.start()
    try:
        corpus = Corpus([path])
        count_shared_passages(corpus, corpus)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert corpus.byte_count == 1 << 22 and peak_bytes < 1 << 19
