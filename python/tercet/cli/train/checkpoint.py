"""Saves a run atomically, and resumes only what is whole and belongs to it."""

import hashlib
import warnings
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from tercet.cli.errors import UserError
from tercet.cli.files import replacing
from tercet.cli.train.trainer import Trainer

FORMAT = "tercet-train"
VERSION = 1


def default_path(trainer: Trainer) -> Path:
    """A name of its own for each text and settings, so that another run never clashes with it."""
    name = hashlib.sha256(repr(_identity(trainer)).encode()).hexdigest()[:8]
    return Path("checkpoints", f"train-{name}.pt")


def save(path: Path, trainer: Trainer) -> None:
    """Replaces ``path`` in one rename, so a crash leaves the old checkpoint or the new.

    Every rank must call it, and rank 0 writes.
    """
    state = {"format": FORMAT, "version": VERSION, **_identity(trainer), **trainer.state_dict()}
    if trainer.world and trainer.world.everyone.rank():
        return
    with replacing(path) as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # which is how torch reports a full disk
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise UserError(f"cannot write {path}: {error}") from None


def resume(path: Path, trainer: Trainer) -> None:
    """Loads ``path`` into the trainer, if it exists."""
    try:
        state = _read(path)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise _refusal(path, f"cannot be read ({error.strerror})") from None
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise _refusal(path, "is not a checkpoint of tercet train")
    if (version := state.get("version")) != VERSION:
        why = f"has format version {version}, and this Tercet reads {VERSION}: it needs a newer one"
        raise _refusal(path, why)
    try:
        if differences := _differences(state, _identity(trainer)):
            raise _refusal(path, f"is from another run ({'; '.join(differences)})")
        trainer.load_state_dict(state)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise _refusal(path, f"is damaged ({' '.join(repr(error).split())[:200]})") from None


def _identity(trainer: Trainer) -> dict[str, Any]:
    """With the step, this fixes the order of the data."""
    return {"settings": asdict(trainer.settings), "text_sha256": trainer.windows.digest}


def _read(path: Path) -> object:
    damaged = _refusal(path, "is damaged, or is not a checkpoint of tercet train")
    if path.exists() and not path.is_file():
        raise _refusal(path, "is not a file")
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            # torch.load does not verify the archive's checksums.
            if zipfile.ZipFile(file).testzip() is None:
                file.seek(0)
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # unpickling damaged data can raise anything
            raise damaged from error
    raise damaged


def _differences(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    found = [] if saved["text_sha256"] == wanted["text_sha256"] else ["its text is different"]
    for name, value in wanted["settings"].items():
        if (theirs := saved["settings"][name]) != value:
            found.append(f"its {name} is {theirs}, not {value}")
    return found


def _refusal(path: Path, why: str) -> UserError:
    return UserError(f"{path} {why}; it is left as it is, so move it or pass another --checkpoint")
