"""One line of the benchmark: a problem, its passes, and who solves it."""

from dataclasses import dataclass
from typing import Protocol

import torch

from tercet.cli.bench import contenders as by
from tercet.cli.bench.problem import Passes, Problem


class Shape(Protocol):
    """A problem's sizes. Its ``str`` describes them."""

    def build(self, device: torch.device) -> Problem: ...


@dataclass(frozen=True)
class Case:
    """A problem and those who solve it.

    Attributes:
        contenders: Tercet is the first.
        host_time: Whether to leave out the device's work.
        whole_model: Whether a call is a model's step, which takes seconds and may fill the card.
    """

    name: str
    shape: Shape
    passes: Passes
    contenders: tuple[by.Contender, ...] = (by.TERCET,)
    device: str = "cuda"
    host_time: bool = False
    whole_model: bool = False

    @property
    def group(self) -> str:
        return self.name.partition("-")[0]
