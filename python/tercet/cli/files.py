"""A user's files. They are written atomically, so a crash leaves the old contents or the new."""

import hashlib
import os
import secrets
import tempfile
from argparse import ArgumentTypeError
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tercet.cli.errors import UserError


def path_argument(text: str) -> Path:
    """``Path`` would take the empty word of an unset shell variable for the current folder."""
    if not text:
        raise ArgumentTypeError("must be a path, got ''")
    return Path(text)


def check_writable(path: Path) -> None:
    """Makes the file's folder, and fails now if :func:`replacing` would fail later.

    It also removes what a process that was killed while writing this file left behind.
    """
    with _reported(path):
        if path.exists() and not path.is_file():
            raise UserError(f"cannot write {path}: it is not a regular file")
        target = _target(path)
        folder = target.parent
        with suppress(FileExistsError):  # a file in its place gives a clearer error below
            folder.mkdir(parents=True)
        for leftover in folder.glob(_partial(target, "*").name):
            with suppress(OSError):
                leftover.unlink()
        tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of ``path`` if the block ends without an exception."""
    target = _target(path)
    partial = _partial(target, secrets.token_hex(4))  # containers may share a process id
    try:
        with _reported(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
    finally:
        with suppress(OSError):
            partial.unlink()
    with suppress(OSError):  # not every file system can sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _partial(target: Path, writer: str) -> Path:
    """Where a file is until it is whole. Its own name may be too long to add to."""
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]
    return target.with_name(f".tercet-{digest}-{writer}.partial")


def _target(path: Path) -> Path:
    """Where a symbolic link leads: a rename onto the link itself would replace it."""
    return Path(os.path.realpath(path))


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
