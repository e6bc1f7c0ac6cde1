"""Reads the files of several runs as one run."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from tercet.cli.bench.cases import CASES, GROUPS, matches
from tercet.cli.bench.results import Ceilings, Result, Run
from tercet.cli.errors import UserError


def load(paths: Sequence[Path], names: Sequence[str]) -> Run:
    """The named cases, or all. A case comes whole from the last file that has it."""
    runs = {path: Run.load(path) for path in paths}
    latest = {result.name: result for path in paths for result in runs[path].results}
    for name in names:
        if not any(matches(case, name) for case in latest):
            raise UserError(f"no saved case or group is named {name!r}")
    if names:
        latest = {case: latest[case] for case in latest if any(matches(case, n) for n in names)}
    devices = dict.fromkeys(device for run in runs.values() for device in run.ceilings)
    return Run(
        _each(sorted(run.date for run in runs.values())),
        {
            package: _each(run.versions.get(package, "") for run in runs.values())
            for run in runs.values()
            for package in run.versions
        },
        {device: _highest_ceilings(runs, device) for device in devices},
        _in_order(latest.values()),
    )


def _each(values: Iterable[str]) -> str:
    parts = (part for value in values for part in value.split(" / ") if part)
    return " / ".join(dict.fromkeys(parts))


def _highest_ceilings(runs: dict[Path, Run], device: str) -> Ceilings:
    found = {path: run.ceilings[device] for path, run in runs.items() if device in run.ceilings}
    (first_path, first), *others = found.items()
    for path, other in others:
        if other.device != first.device:
            raise UserError(
                f"saved runs must share their {device} device, but {first_path} has "
                f"{first.device!r} and {path} has {other.device!r}"
            )
    return Ceilings(
        first.device,
        max(ceilings.flops_per_second for ceilings in found.values()),
        max(ceilings.bytes_per_second for ceilings in found.values()),
    )


def _in_order(results: Iterable[Result]) -> list[Result]:
    """As one run would have them. A case that this version lacks goes last in its group."""
    groups = {group: place for place, group in enumerate(GROUPS)}
    cases = {case.name: place for place, case in enumerate(CASES)}

    def place(result: Result) -> tuple[int, str, int]:
        group = result.name.partition("-")[0]
        return groups.get(group, len(groups)), group, cases.get(result.name, len(cases))

    return sorted(results, key=place)
