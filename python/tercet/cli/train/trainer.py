"""The model with its optimiser: one step, one evaluation, and their state."""

from typing import Any

import torch
from torch import Tensor

from tercet.cli.train.data import Windows
from tercet.cli.train.model import ByteModel, Losses
from tercet.cli.train.settings import Settings
from tercet.ops.key_ranges import KeyRanges

_FULL_RATE_FROM_STEP = 30
_DECAY_FROM_STEP = 200
_MAX_GRADIENT_NORM = 1.0

STEP_METRICS = ("loss", "kl", "gradient_norm", "indexer_gradient_norm")


class Trainer:
    """Trains with fp32 parameters, under bf16 autocast on a GPU."""

    def __init__(
        self, settings: Settings, windows: Windows, device: torch.device, backend: str | None
    ) -> None:
        self.settings, self.windows, self.device, self.step = settings, windows, device, 0
        with torch.random.fork_rng(devices=[]):  # drawn on the CPU, so alike on every device
            torch.default_generator.manual_seed(settings.seed)
            self.model = ByteModel(settings, backend).to(device)
        self._ranges = KeyRanges.causal(settings.context).to(device)
        named = list(self.model.named_parameters())
        groups = [
            {"params": [p for name, p in named if (".indexer." in name) == of_indexer]}
            for of_indexer in (False, True)
        ]
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)

    @property
    def dense(self) -> bool:
        """Whether the next step belongs to the indexer's warm-up."""
        return self.step < self.settings.warm_up_steps

    def train_step(self) -> Tensor:
        """Takes one step without waiting for the device, and returns its ``STEP_METRICS``."""
        loss, kl, _ = self.losses(self.windows.training_batch(self.step), dense=self.dense)
        (loss + kl).backward()
        self.step += 1
        # The schedule ignores the total, so a short run is the start of a long one.
        factor = min(self.step / _FULL_RATE_FROM_STEP, 1, (_DECAY_FROM_STEP / self.step) ** 0.5)
        norms = []
        rate = self.settings.learning_rate * factor
        rates = rate, rate * self.settings.indexer_rate_factor
        # The groups are clipped apart, so that neither loss scales the other's gradient.
        for group, group_rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = group_rate
            norms.append(torch.nn.utils.clip_grad_norm_(group["params"], _MAX_GRADIENT_NORM))
        self._optimizer.step()
        self._optimizer.zero_grad()
        return torch.stack([loss.detach(), kl.detach(), *norms])

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        """The sparse model's held-out loss and KL, and from the first batch the caught mass."""
        batches = self.windows.held_out_batches()
        results = [self.losses(batch, need_mass=i == 0) for i, batch in enumerate(batches)]
        sums = [torch.stack([r.loss, r.kl]) * len(b) for r, b in zip(results, batches, strict=True)]
        loss, kl = (torch.stack(sums).sum(dim=0) / len(self.windows.held_out)).tolist()
        assert results[0].caught_mass is not None
        return {"loss": loss, "kl": kl, "caught_mass": results[0].caught_mass.item()}

    def losses(self, batch: Tensor, *, dense: bool = False, need_mass: bool = False) -> Losses:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            losses: Losses = self.model(batch, self._ranges, dense=dense, need_mass=need_mass)
        return losses

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = self.model.state_dict(), self._optimizer.state_dict()
        return {"step": self.step, "model": model, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        self.step = int(state["step"])
