"""``tercet bench``: checks and times the operators, beside their peers."""

import argparse
import datetime
import itertools
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from tercet.cli import files, machine
from tercet.cli.bench import chart, meters, runner, saved, tables
from tercet.cli.bench.case import Case
from tercet.cli.bench.cases import CASES, GROUPS, select
from tercet.cli.bench.contenders import Contender
from tercet.cli.bench.results import Measurement, Result, Run
from tercet.cli.bench.worker import Worker, WorkerError
from tercet.cli.errors import UserError

_SECONDS_PER_DAY = 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"a group ({', '.join(GROUPS)}), a case, or the start of cases' names up to a hyphen; "
        "by default every GPU case, or without a GPU the cpu group",
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--list", action="store_true", help="show the cases and run nothing")
    action.add_argument(
        "--json", type=files.path_argument, metavar="FILE", help="also save the results"
    )
    for option, form in (("--markdown", "tables"), ("--chart", "SVG"), ("--merge", "one JSON")):
        action.add_argument(
            option,
            type=files.path_argument,
            nargs="+",
            metavar="FILE",
            help=f"print saved results as {form} and run nothing",
        )
    parser.add_argument(
        "--timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help="give up on one measurement after this long (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    if args.list:
        _list(select(args.names) or CASES)
    elif args.markdown:
        print(tables.markdown(saved.load(args.markdown, args.names)))
    elif args.chart:
        print(chart.svg(saved.load(args.chart, args.names)))
    elif args.merge:
        print(saved.load(args.merge, args.names).to_json(), end="")
    else:
        if not 0 < args.timeout <= _SECONDS_PER_DAY:
            raise UserError(f"--timeout must be above 0 and at most a day, got {args.timeout:g}")
        cases = _runnable(args.names)
        if args.json:
            files.check_writable(args.json)
        with closing(Worker(args.timeout)) as worker:
            if not _benchmark(cases, worker, args.json):
                sys.exit(1)


def _list(cases: Sequence[Case]) -> None:
    for group, members in itertools.groupby(cases, lambda case: case.group):
        print(f"{group}: {GROUPS[group]}")
        for case in members:
            print(f"  {case.name:<28}{case.shape}")


def _runnable(names: Sequence[str]) -> list[Case]:
    cases, obstacle = select(names), machine.gpu_obstacle()
    if not names:
        return [case for case in CASES if case.device == ("cpu" if obstacle else "cuda")]
    for case in cases:
        if obstacle and case.device == "cuda":
            raise UserError(f"{case.name} needs a GPU, but {obstacle}; the cpu group needs none")
    return cases


def _benchmark(cases: list[Case], worker: Worker, json_path: Path | None) -> bool:
    """Shows and saves each result as it comes, and returns whether everything passed."""
    run = Run(datetime.date.today().isoformat(), machine.versions())
    print(tables.versions_line(run), flush=True)
    failures = []
    for device in dict.fromkeys(case.device for case in cases):
        try:
            run.ceilings[device] = worker.call(meters.ceilings, device)
            print(tables.ceilings_line(run.ceilings[device]))
        except WorkerError as error:
            failures.append(f"the {device} ceilings")
            print(f"The {device} ceilings FAILED: {error}")

    for title, members in itertools.groupby(cases, lambda case: GROUPS[case.group]):
        print(tables.heading(title), flush=True)
        for case in members:
            measurements = [_measure(worker, case, contender) for contender in case.contenders]
            result = Result(
                case.name, title, str(case.shape), case.passes, case.device, measurements
            )
            run.results.append(result)
            print(tables.row(result, run.ceilings.get(case.device)), flush=True)
            if json_path:
                with files.replacing(json_path) as file:
                    file.write(run.to_json().encode())

    failures += [result.name for result in run.results if result.failed]
    notes = tables.missing_peers(run) + [f"FAILED: {', '.join(failures)}"] * bool(failures)
    if notes:
        print("", *notes, sep="\n")
    return not failures


def _measure(worker: Worker, case: Case, contender: Contender) -> Measurement:
    try:
        return worker.call(runner.measure, case, contender)
    except WorkerError as error:
        return Measurement(contender.name, contender.form, "failed", str(error))
