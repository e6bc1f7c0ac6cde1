"""Cuts the text into windows, holds some out, and orders the rest."""

import hashlib
import random

import torch
from torch import Tensor

from tercet.cli.errors import UserError
from tercet.cli.train.settings import Settings

_HELD_OUT_BATCHES = 8
_WINDOWS_PER_HELD_OUT = 10


class Windows:
    """Windows of ``context + 1`` bytes. The text, the settings and the step decide each batch."""

    def __init__(self, text: bytes, settings: Settings, device: torch.device) -> None:
        context, self._batch, self._seed = settings.context, settings.batch, settings.seed
        count = (len(text) - 1) // context
        if count < 2:
            fits = (len(text) - 1) // 2
            raise UserError(
                f"the text is too short: it has {len(text):,} bytes, and a context of {context:,} "
                f"needs {2 * context + 1:,}, to train on one window and hold out another; "
                "give more text" + (f" or --context {fits} or less" if fits >= 2 else "")
            )
        self.digest = hashlib.sha256(text).hexdigest()
        flat = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
        self._windows = flat.unfold(0, context + 1, context)
        held = min(max(count // _WINDOWS_PER_HELD_OUT, 1), _HELD_OUT_BATCHES * self._batch)
        self.held_out = [(2 * i + 1) * count // (2 * held) for i in range(held)]
        self.training = sorted(set(range(count)) - set(self.held_out))
        self._epoch, self._order = -1, self.training

    def training_batch(self, step: int) -> Tensor:
        """The batch that follows ``step`` finished steps. An epoch visits every window once."""
        draws = range(step * self._batch, (step + 1) * self._batch)
        return self._stack([self._draw(draw) for draw in draws])

    def held_out_batches(self) -> list[Tensor]:
        starts = range(0, len(self.held_out), self._batch)
        return [self._stack(self.held_out[i : i + self._batch]) for i in starts]

    def _draw(self, draw: int) -> int:
        epoch, place = divmod(draw, len(self.training))
        if epoch != self._epoch:
            # Python promises the same `random()` sequence in every version, but not `shuffle`.
            generator = random.Random(f"{self._seed} {epoch}")
            self._epoch, self._order = (
                epoch,
                sorted(self.training, key=lambda _: generator.random()),
            )
        return self._order[place]

    def _stack(self, windows: list[int]) -> Tensor:
        # Slices, because an index list would be copied from the host, which synchronises.
        return torch.stack([self._windows[window] for window in windows]).long()
