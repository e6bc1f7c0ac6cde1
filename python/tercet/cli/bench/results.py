"""What a run found, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from tercet.cli.errors import UserError

FORMAT = "tercet-bench"
VERSION = 1


@dataclass(frozen=True)
class Ceilings:
    device: str
    flops_per_second: float
    bytes_per_second: float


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
            if saved["format"] != FORMAT:
                raise ValueError(saved["format"])
            if saved["version"] != VERSION:
                raise UserError(
                    f"{path} has format version {saved['version']!r}; this Tercet reads {VERSION}"
                )
            ceilings = {device: Ceilings(**rates) for device, rates in saved["ceilings"].items()}
            results = [
                Result(**row | {"measurements": [Measurement(**m) for m in row["measurements"]]})
                for row in saved["results"]
            ]
            return Run(saved["date"], dict(saved["versions"]), ceilings, results)
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{path} is not a file that `tercet bench --json` wrote") from None
