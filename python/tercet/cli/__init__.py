"""The ``tercet`` command. Each subcommand is a module with ``add_arguments`` and ``run``."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

import tercet
from tercet.cli.errors import UserError

_COMMANDS = {
    "train": "train a byte-level language model with DSA, KDA and mHC",
    "bench": "check and time the operators, beside their peers",
    "info": "show versions, devices and the backends built",
}
_KILLED_BY = 128  # a shell reports death by a signal as this plus the signal's number


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit code."""
    args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        args.run(args)
        sys.stdout.flush()
    except UserError as error:
        print(f"tercet {args.command}: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"tercet {args.command}: interrupted", file=sys.stderr)
        return _KILLED_BY + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, and Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _KILLED_BY + signal.SIGPIPE
    return 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    # An abbreviation would stop working when a later release adds a flag that begins alike.
    parser = argparse.ArgumentParser(prog="tercet", description=tercet.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"tercet {tercet.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            allow_abbrev=False,
        )
        if argv and argv[0] == name:  # only the chosen command is imported
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv)
