"""``tercet train``: trains a byte-level language model built from :mod:`tercet.nn`."""

from tercet.cli.train.arguments import add_arguments
from tercet.cli.train.command import run

__all__ = ["add_arguments", "run"]
