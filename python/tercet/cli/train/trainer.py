"""The model with its optimiser: one step, one evaluation, and their state."""

from typing import Any

import torch
from torch import Tensor

from tercet.cli.train import weights
from tercet.cli.train.data import Windows
from tercet.cli.train.model import ByteModel, Losses
from tercet.cli.train.settings import Settings
from tercet.cli.train.world import World
from tercet.ops.key_ranges import KeyRanges
from tercet.parallel._sequence import Layout, ShardedSequence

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
        self.world: World | None = None
        self._module: torch.nn.Module = self.model
        self._ranges: KeyRanges | ShardedSequence = KeyRanges.causal(settings.context).to(device)
        self._optimizer = self._new_optimizer()

    def distribute(self, world: World, layout: Layout, shard_weights: bool) -> None:
        """Goes on as one rank of ``world``, all of which have the same state so far."""
        state = self._optimizer.state_dict()
        self.world = world
        self._module = weights.distribute(self.model, world, self.device, shard_weights)
        self._optimizer = self._new_optimizer()
        self._optimizer.load_state_dict(state)
        weights.split_moments(self._optimizer)
        if world.context.size() > 1:
            self._ranges = ShardedSequence(self.settings.context, world.context, layout=layout)

    @property
    def dense(self) -> bool:
        """Whether the next step belongs to the indexer's warm-up."""
        return self.step < self.settings.warm_up_steps

    def train_step(self) -> Tensor:
        """Takes one step without waiting for the device, and returns its ``STEP_METRICS``."""
        loss, kl, _ = self.losses(self.windows.training_batch(self.step), dense=self.dense)
        means = torch.stack([loss, kl]) / (self.settings.batch * self.settings.context)
        # Each rank holds a term of the sum, and their gradients are then averaged.
        (means.sum() * (self.world.size if self.world else 1)).backward()
        self.step += 1
        # The schedule ignores the total, so a short run is the start of a long one.
        factor = min(self.step / _FULL_RATE_FROM_STEP, 1, (_DECAY_FROM_STEP / self.step) ** 0.5)
        norms = []
        rate = self.settings.learning_rate * factor
        rates = rate, rate * self.settings.indexer_rate_factor
        # The groups are clipped apart, so that neither loss scales the other's gradient.
        for group, group_rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = group_rate
            norms.append(weights.clip_gradients(group["params"], _MAX_GRADIENT_NORM, self.world))
        self._optimizer.step()
        self._optimizer.zero_grad()
        return torch.stack([*self._over_ranks(means.detach()), *norms])

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        """The sparse model's held-out loss and KL, and from the first batch the caught mass."""
        batches = self.windows.held_out_batches()
        results = [self.losses(batch, need_mass=i == 0) for i, batch in enumerate(batches)]
        sums = torch.stack([torch.stack([r.loss, r.kl]) for r in results]).sum(dim=0)
        assert results[0].caught_mass is not None
        means = *sums / len(self.windows.held_out), results[0].caught_mass / len(batches[0])
        loss, kl, mass = (self._over_ranks(torch.stack(means)) / self.settings.context).tolist()
        return {"loss": loss, "kl": kl, "caught_mass": mass}

    def losses(self, batch: Tensor, *, dense: bool = False, need_mass: bool = False) -> Losses:
        """The sums over this rank's bytes of a whole batch."""
        rows = self.world.rows(batch) if self.world else batch
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            losses: Losses = self._module(rows, self._ranges, dense=dense, need_mass=need_mass)
        return losses

    def state_dict(self) -> dict[str, Any]:
        """The same for any number of ranks, all of which must ask for it."""
        model, optimizer = self.model.state_dict(), self._optimizer.state_dict()
        state = {"step": self.step, "model": model, "optimizer": optimizer}
        return weights.whole(state, self.world) if self.world else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Comes before :meth:`distribute`."""
        self.model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        self.step = int(state["step"])

    def _new_optimizer(self) -> torch.optim.Optimizer:
        named = list(self.model.named_parameters())
        groups = [
            {"params": [p for name, p in named if (".indexer." in name) == of_indexer]}
            for of_indexer in (False, True)
        ]
        return torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)

    def _over_ranks(self, x: Tensor) -> Tensor:
        return self.world.sum(x) if self.world else x
