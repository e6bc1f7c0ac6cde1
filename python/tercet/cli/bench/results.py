"""What a run found, and its JSON form."""

import json
import math
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from tercet.cli.errors import UserError

FORMAT = "tercet-bench"
VERSION = 1


@dataclass(frozen=True)
class Ceilings:
    device: str
    flops_per_second: float
    bytes_per_second: float

    def __post_init__(self) -> None:
        if not (self.flops_per_second and self.bytes_per_second):
            raise ValueError(f"a ceiling of {self.device} is 0")


@dataclass(frozen=True)
class Measurement:
    """One contender on one case. An error that is not finite is None."""

    name: str
    form: str
    status: Literal["ok", "failed", "missing", "out of memory"]
    message: str = ""
    backend: str = ""
    errors: dict[str, float | None] = field(default_factory=dict)
    seconds: float | None = None
    peak_bytes: int | None = None
    flops: int | None = None
    traffic_bytes: int | None = None
    unqueued_seconds: float | None = None
    overlap: float | None = None
    autograd_seconds: float | None = None


@dataclass(frozen=True)
class Result:
    """One case. Tercet's measurement comes first."""

    name: str
    title: str
    shape: str
    passes: str
    device: str
    measurements: list[Measurement]

    def __post_init__(self) -> None:
        if not self.measurements:
            raise ValueError(f"{self.name} has no measurements")

    @property
    def failed(self) -> bool:
        return any(measurement.status == "failed" for measurement in self.measurements)


@dataclass(frozen=True)
class Run:
    date: str
    versions: dict[str, str]
    ceilings: dict[str, Ceilings] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1) + "\n"

    @staticmethod
    def load(path: Path) -> "Run":
        try:
            saved = json.loads(path.read_bytes())
            if not isinstance(saved, dict) or saved.get("format") != FORMAT:
                raise ValueError(f"its format is not {FORMAT}")
            if (version := saved.get("version")) != VERSION:
                raise UserError(
                    f"{path} has format version {version!r}; this Tercet reads {VERSION}"
                )
            del saved["format"], saved["version"]
            run: Run = _typed(saved, Run, "")
            return run
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(
                f"{path} is not a file that `tercet bench --json` wrote: {error}"
            ) from None


def _typed(value: object, kind: Any, place: str) -> Any:
    """JSON data as ``kind``. Every number here is finite and not negative."""
    origin, options = get_origin(kind), get_args(kind)
    if type(None) in options:
        return None if value is None else _typed(value, options[0], place)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        hints = get_type_hints(kind)
        return kind(**{k: _typed(v, hints.get(k), f"{place}/{k}") for k, v in value.items()})
    if origin is dict and isinstance(value, dict):
        return {k: _typed(v, options[1], f"{place}/{k}") for k, v in value.items()}
    if origin is list and isinstance(value, list):
        return [_typed(v, options[0], f"{place}/{i}") for i, v in enumerate(value)]
    if kind in (int, float) and isinstance(value, int | float) and 0 <= value < math.inf:
        return value
    if isinstance(value, str) and (kind is str or (origin is Literal and value in options)):
        return value
    raise ValueError(f"{place} cannot be {json.dumps(value)[:40]}")
