"""The command line."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable

from tercet.cli.files import path_argument
from tercet.cli.train.settings import SIZES, STEPS


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "text",
        nargs="*",
        type=path_argument,
        metavar="TEXT",
        help="files or folders, in any encoding (default: Python's manual and standard library)",
    )
    add("--encoding", type=_encoding, help="of files that are not Unicode (default: guessed)")
    add("--size", choices=list(SIZES), help="the model (default: small on a CPU, large on a GPU)")
    steps = ", ".join(f"{size}: {count}" for size, count in STEPS.items())
    add("--steps", type=_integer(1), metavar="N", help=f"the step to stop at ({steps})")
    add(
        "--warm-up-steps",
        type=_integer(0),
        metavar="N",
        help=f"the first steps, in which attention is dense ({_defaults('warm_up_steps')})",
    )
    add("--context", type=_integer(2), metavar="N", help=f"bytes a window ({_defaults('context')})")
    add("--batch", type=_integer(1), metavar="N", help=f"windows a step ({_defaults('batch')})")
    add("--topk", type=_integer(1), metavar="N", help=f"keys a byte picks ({_defaults('topk')})")
    add("--learning-rate", type=_rate, metavar="X", help=f"its peak ({_defaults('learning_rate')})")
    add(
        "--seed",
        type=_integer(0, 2**32 - 1),
        metavar="N",
        help="of the weights and data order (default: 0)",
    )
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add(
        "--backend",
        default="auto",
        choices=["auto", "sm90", "cuda", "cpu", "reference"],
        help="the kernels, or the operators' definitions in plain PyTorch (default: auto)",
    )
    add("--deterministic", action="store_true", help="repeat bit for bit on a GPU, as a CPU does")
    add(
        "--log",
        "--log-file",
        type=path_argument,
        metavar="FILE",
        help="append every step's metrics as JSON lines; torchrun passes on only --log-file",
    )
    saving = parser.add_mutually_exclusive_group()
    saving.add_argument(
        "--checkpoint",
        type=path_argument,
        metavar="FILE",
        help="save here, and resume if it exists (default: a file per run under checkpoints/)",
    )
    saving.add_argument("--no-checkpoint", action="store_true", help="neither resume nor save")
    add = parser.add_argument_group("under torchrun").add_argument
    add(
        "--context-parallel",
        type=_integer(1),
        metavar="N",
        help="ranks that share a window; such groups split the batch (default: all ranks)",
    )
    add(
        "--layout",
        default="zigzag",
        choices=["zigzag", "contiguous"],
        help="how those ranks share it (default: zigzag, which evens out their work)",
    )
    add("--fsdp", action="store_true", help="shard the weights with FSDP2 (default: DDP's copies)")


def _defaults(setting: str) -> str:
    return ", ".join(f"{size}: {getattr(settings, setting)}" for size, settings in SIZES.items())


def _integer(least: int, most: int = 2**30) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= (value := int(text)) <= most:
            raise ArgumentTypeError(f"must be from {least} to {most}, got {value}")
        return value

    return integer


def _rate(text: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"must be a positive number, got {text!r}")


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise ArgumentTypeError(f"must name a text encoding such as cp1252, got {name!r}") from None
    return name
