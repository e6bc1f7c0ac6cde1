"""The text that ``tercet train`` reads."""

import gzip
import os
import random
import struct

import pytest

from tercet.cli.errors import UserError
from tercet.cli.train.text import python_text, read_text

TEXTS = {
    "english": "The indexer scores every key, and attention reads only the best.\nSo it goes.\n",
    "french": "Où est passé l'été ? Les élèves déjà fatigués rêvent à la forêt, près du château.\n",
    "german": "Über die Brücke läuft ein großer Bär; die Mädchen hören „schöne“ Lieder für 5 €.\n",
    "polish": "Wczoraj późnym wieczorem żółta łódź płynęła wzdłuż brzegu, a księżyc świecił.\n",
    "russian": "Вчера вечером мы долго гуляли по городу и говорили о том, что будет дальше.\n",  # noqa: RUF001
    "japanese": "今日は天気がとても良いので、友達と一緒に公園へ散歩に行きました。\n",
    "chinese": "今天的天气很好。我们和朋友一起到公园里去散步。大家都非常高兴。\n",
    "emoji": "A wave 👋 and a rocket 🚀 lie outside the basic plane.\n",
}


@pytest.fixture
def read(tmp_path):
    def read(data, legacy=None):
        path = tmp_path / "text"
        path.write_bytes(data)
        return read_text([path], legacy)

    return read


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode(read, encoding, mark):
    for text in TEXTS.values():
        corpus = read((mark + text).encode(encoding))
        assert (corpus.text.decode(), corpus.notes) == (text, [])


@pytest.mark.parametrize(
    ("language", "encoding"),
    [
        ("french", "latin-1"),
        ("german", "cp1252"),
        ("polish", "cp1250"),
        ("russian", "cp1251"),
        ("russian", "koi8-r"),
        ("japanese", "shift_jis"),
        ("japanese", "euc-jp"),
        ("japanese", "iso2022-jp"),
        ("chinese", "gbk"),
    ],
)
def test_a_legacy_encoding_is_guessed_aloud(read, language, encoding):
    text = TEXTS[language] * 5
    corpus = read(text.encode(encoding))
    assert corpus.text.decode() == text
    assert "a guess that --encoding overrides" in corpus.notes[0]


def test_a_given_encoding_applies_to_what_is_not_unicode(read):
    text = TEXTS["french"]
    for encoding in ("mac-roman", "utf-8", "utf-16"):
        corpus = read(text.encode(encoding), "mac-roman")
        assert (corpus.text.decode(), corpus.notes) == (text, [])
    with pytest.raises(UserError, match="neither Unicode nor ascii"):
        read(text.encode("latin-1"), "ascii")


def test_truncated_utf8_loses_only_its_last_character(read):
    corpus = read(TEXTS["japanese"].encode()[:-2])
    assert corpus.text.decode() == TEXTS["japanese"][:-2] + "\ufffd\n"
    assert "replacing invalid bytes" in corpus.notes[0]


def test_a_stray_nul_does_not_make_text_utf16(read):
    text = TEXTS["english"]
    for padding in ("", " "):  # an odd and an even length
        corpus = read((padding + text).replace("\n", "\0\n").encode())
        assert corpus.text.decode() == padding + text
        assert "dropped 2 NUL" in corpus.notes[0]


def test_line_ends(read):
    assert read(b"one\r\ntwo\rthree\nfour").text == b"one\ntwo\nthree\nfour\n"


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (bytes(4096), "binary"),
        (random.Random(0).randbytes(4096), "binary"),
        (gzip.compress(TEXTS["french"].encode(), mtime=0), "binary"),
        (struct.pack("<500i", *range(500)), "binary"),
        (struct.pack("<500f", *range(500)), "binary"),
    ],
    ids=["nothing", "blank", "zeros", "noise", "gzip", "integers", "floats"],
)
def test_a_file_without_text_is_an_error(read, data, reason):
    with pytest.raises(UserError, match=f"cannot train on .*text: it is {reason}"):
        read(data)


def test_folders(tmp_path):
    (tmp_path / "a").mkdir()
    with pytest.raises(UserError, match="found no text in"):
        read_text([tmp_path])
    (tmp_path / "a/deep.txt").write_text("first", "utf-16")
    (tmp_path / "b.txt").write_text("second\n")
    (tmp_path / "c.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(64)))
    os.mkfifo(tmp_path / "d.pipe")
    (tmp_path / "e.loop").symlink_to(tmp_path)
    (tmp_path / ".hidden").write_text("left out")
    (tmp_path / "log").write_text("left out")
    corpus = read_text([tmp_path, tmp_path / "b.txt"], ignore=[tmp_path / "log"])
    assert (corpus.text, corpus.source) == (b"first\nsecond\n", "2 files")
    for note, name in zip(corpus.notes, ["c.png", "d.pipe", "e.loop"], strict=True):
        assert note.startswith(f"skipped {tmp_path / name}")


def test_the_default_text_is_too_long_to_memorise():
    assert len(python_text().text) > 3_000_000
