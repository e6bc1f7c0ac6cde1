"""Gathers the training text as UTF-8."""

import os
import sys
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tercet.cli.errors import UserError
from tercet.cli.train.encoding import decode


@dataclass
class Corpus:
    """The text, where it came from, and a note on each file that was skipped or doubtful."""

    text: bytes
    source: str
    notes: list[str] = field(default_factory=list)


def python_text() -> Corpus:
    """Python's reference manual, and the source of its standard library's top-level modules."""
    parts = []
    try:
        from pydoc_data.topics import topics

        parts = [topic.encode() for topic in dict.fromkeys(topics.values())]
    except ImportError:  # some minimal installs strip it
        pass
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parts += [path.read_bytes() for path in modules if path.stem in sys.stdlib_module_names]
    return Corpus(b"\n".join(parts), "Python's manual and standard library")


def read_text(
    paths: Sequence[Path], legacy: str | None = None, ignore: Collection[Path] = ()
) -> Corpus:
    """Reads files, and folders in name order. Each file counts once and ends in a newline.

    Args:
        legacy: The encoding of files that are not Unicode. By default it is guessed.
        ignore: Files to leave out of folders.
    """
    parts: list[str] = []
    notes: list[str] = []
    seen = {os.path.realpath(path) for path in ignore}
    for given in paths:
        is_folder = os.path.isdir(given)  # noqa: PTH112  (Path.is_dir can raise)
        for path in _walk(given, notes) if is_folder else [given]:
            if (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            try:
                parts.append(_read(path, legacy, notes))
            except _Unusable as reason:
                if not is_folder:
                    raise UserError(f"cannot train on {path}: {reason}") from None
                notes.append(f"skipped {path}: {reason}")
    if not parts:
        why = f" ({notes[0]}{', and more' if len(notes) > 1 else ''})" if notes else ""
        raise UserError(f"found no text in {', '.join(map(str, paths))}{why}")
    source = f"{len(parts):,} file{'s' if len(parts) > 1 else ''}"
    return Corpus("".join(parts).encode(errors="replace"), source, notes)


class _Unusable(Exception):
    """Why a file gives no text."""


def _read(path: Path, legacy: str | None, notes: list[str]) -> str:
    try:
        decoded = decode(path.read_bytes(), legacy)
    except OSError as error:
        raise _Unusable(error.strerror) from None
    except UnicodeError as error:
        raise _Unusable(f"it is neither Unicode nor {legacy} ({error})") from None
    if decoded is None:
        raise _Unusable("it is binary data, not text")
    text, doubt = decoded
    if not text or text.isspace():
        raise _Unusable("it is empty")
    if doubt:
        notes.append(f"{path}: {doubt}")
    return text if text.endswith("\n") else text + "\n"


def _walk(folder: Path, notes: list[str]) -> Iterator[Path]:
    """The regular files under a folder, except hidden ones such as a repository's own."""
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
        for entry in entries:
            path = folder / entry.name
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(path, notes)
            elif os.path.isfile(path):  # noqa: PTH113  (Path.is_file can raise)
                yield path
            else:
                notes.append(f"skipped {path}: it is not a regular file")
    except OSError as error:
        notes.append(f"skipped {folder}: {error.strerror}")
