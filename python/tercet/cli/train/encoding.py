"""Tells text from binary data, and finds its encoding."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import charset_normalizer

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8", "gb18030")
_SAMPLE_CHARACTERS = 8192
_TEXT_CONTROLS = frozenset("\t\n\v\f\r\b\x1a\x1b")
_CONTROL_BYTE = re.compile(rb"[\x01-\x07\x0e-\x19\x1c-\x1f]")
_WESTERN_SIGNS = "\xa0\xad€£¥©®™°±µ·§«»„“”‘’´–—…•½¼×"  # noqa: RUF001
_WESTERN_ALPHABETS = (
    "àâæçéèêëîïôœùûüÿ",  # French
    "äöüßé",  # German
    "áéíñóúü¿¡ºª",  # Spanish
    "àáâãçéêíóôõúºª",  # Portuguese
    "àèéìòù",  # Italian
    "åäæöøé",  # Nordic
)


class Decoded(NamedTuple):
    text: str
    doubt: str | None = None  # what was guessed or lost, for the user to know


def decode(data: bytes, legacy: str | None = None) -> Decoded | None:
    """The text in ``data`` with ``\\n`` line ends and no byte order mark, or None if it is binary.

    Args:
        legacy: The encoding of data that is not Unicode. By default it is guessed.

    Raises:
        UnicodeError: The data is neither Unicode nor valid in ``legacy``.
    """
    for text, doubt in _readings(data, legacy):
        if _is_text(text):
            lines = text.replace("\r\n", "\n").replace("\r", "\n")
            return Decoded(lines.replace("\ufeff", "").rstrip("\0\x1a"), doubt)
    return None


def _readings(data: bytes, legacy: str | None) -> Iterator[Decoded]:
    """The ways to read the data, likeliest first."""
    for encoding in _MARKED:
        if data.startswith("\ufeff".encode(encoding)):
            yield _lenient(data, encoding)
            return
    if nuls := data.count(0):
        # UTF-16 and UTF-32 have many NULs, or else other control bytes.
        if 20 * nuls > len(data) or _CONTROL_BYTE.search(data):
            yield from _wide_readings(data)
            yield _lenient(data, "utf-8")
        else:
            for text, doubt in _readings(data.replace(b"\0", b""), legacy):
                yield Decoded(text, doubt or f"dropped {nuls:,} NUL byte(s)")
        return
    # ISO 2022 is valid ASCII; it shifts to two-byte characters with an escape sequence.
    shifted = data.isascii() and b"\x1b$" in data
    utf8 = _lenient(data, "utf-8")
    if not shifted and utf8.doubt is None:
        yield utf8
    elif legacy is not None:
        yield Decoded(data.decode(legacy))
        return
    elif not shifted and _is_damaged_utf8(utf8.text):
        yield utf8
    yield from _guesses(data)
    yield utf8


def _wide_readings(data: bytes) -> Iterator[Decoded]:
    """UTF-32 and UTF-16 without a mark. The right byte order shows the most spaces and newlines."""
    readings = []
    for encoding in _MARKED[:4]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        spaces = sum(map(text.count, " \n\r"))
        plain = len(text.encode("ascii", "ignore"))
        if spaces or 2 * plain > len(text):
            readings.append((spaces + plain - 2 * text.count("\0"), text))
    for _, text in sorted(readings, reverse=True):
        yield Decoded(text)


def _guesses(data: bytes) -> Iterator[Decoded]:
    if _is_western(data):
        encoding = "cp1252"
    elif best := charset_normalizer.from_bytes(data).best():
        encoding = codecs.lookup(best.encoding).name
    else:
        return
    doubt = f"read as {encoding}, a guess that --encoding overrides"
    yield Decoded(data.decode(encoding, "replace"), doubt)


def _is_western(data: bytes) -> bool:
    """Whether the data is mostly ASCII, and in cp1252 its other letters are those of one language.

    A few accented letters fit many code pages, and charset-normalizer often takes a rare one.
    """
    beyond_ascii = data.translate(None, bytes(range(128))).decode("cp1252", "replace").lower()
    letters = beyond_ascii.translate(dict.fromkeys(map(ord, _WESTERN_SIGNS)))
    if not beyond_ascii or "\ufffd" in letters or 4 * len(beyond_ascii) > len(data):
        return False
    native = max(sum(map(letters.count, alphabet)) for alphabet in _WESTERN_ALPHABETS)
    return native >= 0.95 * len(letters)


def _lenient(data: bytes, encoding: str) -> Decoded:
    try:
        return Decoded(data.decode(encoding))
    except UnicodeDecodeError as error:
        doubt = f"read as {encoding}, replacing invalid bytes (the first is byte {error.start:,})"
        return Decoded(data.decode(encoding, "replace"), doubt)


def _is_damaged_utf8(text: str) -> bool:
    """Whether most bytes beyond ASCII form valid UTF-8, which other encodings' rarely do."""
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return 5 * text.count("\ufffd") <= beyond_ascii


def _is_text(text: str) -> bool:
    sample = (text.rstrip("\0") or text)[:_SAMPLE_CHARACTERS]
    odd = sum(
        c == "\ufffd" or (unicodedata.category(c) in ("Cc", "Co", "Cn") and c not in _TEXT_CONTROLS)
        for c in sample
    )
    return 20 * odd <= len(sample) and 200 * sample.count("\0") <= len(sample)
