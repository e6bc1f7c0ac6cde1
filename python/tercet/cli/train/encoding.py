"""Tells text from binary data, and finds its encoding."""

import codecs
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import charset_normalizer

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8", "gb18030")
_SAMPLE_CHARACTERS = 8192
_TEXT_CONTROLS = frozenset("\t\n\v\f\r\b\x1a\x1b")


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
    if b"\0" in data:
        yield from _wide_readings(data)
        yield _lenient(data, "utf-8")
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
    matches = charset_normalizer.from_bytes(data)
    if (best := matches.best()) is None:
        return
    # A few accented letters fit many code pages equally well; the Western one is the commonest.
    western = any(
        "cp1252" in match.could_be_from_charset
        and match.chaos <= best.chaos + 0.01
        and match.coherence >= best.coherence - 0.02
        for match in matches
    )
    encoding = codecs.lookup("cp1252" if western else best.encoding).name
    yield Decoded(data.decode(encoding), f"read as {encoding}, a guess that --encoding overrides")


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
    sample = text.rstrip("\0")[:_SAMPLE_CHARACTERS]
    odd = sum(
        c == "\ufffd" or (unicodedata.category(c) in ("Cc", "Co", "Cn") and c not in _TEXT_CONTROLS)
        for c in sample
    )
    return 20 * odd <= len(sample) and 200 * sample.count("\0") <= len(sample)
