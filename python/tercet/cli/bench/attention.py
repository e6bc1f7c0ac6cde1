"""Sparse attention as a benchmark: picked keys alone, or one of DeepSeek-V4's layers."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

import tercet
from tercet import KeyRanges, KeySet, reference
from tercet.cli.bench.inputs import indexed_picks, normal, overlap, random_picks, size_bytes
from tercet.cli.bench.problem import Passes, Problem, over


@dataclass(frozen=True)
class Attention:
    """Each query attends to ``topk`` of ``keys`` rows: at random, or an indexer's choice."""

    queries: int
    heads: int
    keys: int
    topk: int
    _: KW_ONLY
    width: int = 576
    value_dim: int = 512
    batch: int = 1
    causal: bool = False
    shuffled: bool = False
    indexed: bool = False
    residual: bool = False

    def __str__(self) -> str:
        return (
            f"{self.batch}x{self.queries} queries, {self.heads} heads of "
            f"{self.width}/{self.value_dim}, {self.topk} of {self.keys} "
            f"{'causal ' * self.causal}keys{', shuffled' * self.shuffled}"
            f"{' from an indexer' * self.indexed}{', residual kept' * self.residual}"
        )

    def build(self, device: torch.device) -> "AttentionProblem":
        q = normal(device, self.batch, self.queries, self.heads, self.width)
        kv = normal(device, self.batch, self.keys, self.width)
        ranges = KeyRanges.causal(self.queries, self.keys, device=device) if self.causal else None
        if self.indexed:
            picks = indexed_picks(kv, self.queries, self.topk, ranges)
        else:
            picks = random_picks(kv, self.queries, self.topk, ranges, shuffled=self.shuffled)
        key_sets = [KeySet(kv, picks, ranges)]
        problem = AttentionProblem(q, key_sets, None, self.value_dim, self.residual)
        problem.overlap = overlap(picks) if self.indexed else None
        return problem


@dataclass(frozen=True)
class V4Layer:
    """Sinks, a window, and keys compressed by ``ratio``: ``topk`` of them, or all visible ones."""

    tokens: int
    heads: int
    ratio: int | None = None
    topk: int | None = None
    window: int = 128
    width: int = 512

    def __str__(self) -> str:
        compressed = f" + {self.topk or 'all'} ratio-{self.ratio} keys" if self.ratio else ""
        return (
            f"{self.tokens} tokens, {self.heads} heads of {self.width}, sinks, "
            f"window {self.window}{compressed}"
        )

    def build(self, device: torch.device) -> "AttentionProblem":
        q = normal(device, 1, self.tokens, self.heads, self.width)
        window = KeyRanges.causal(self.tokens, window=self.window, device=device)
        key_sets = [KeySet(normal(device, 1, self.tokens, self.width), None, window)]
        if self.ratio:
            kv = normal(device, 1, self.tokens // self.ratio, self.width)
            ranges = KeyRanges.causal(self.tokens, ratio=self.ratio, device=device)
            picks = random_picks(kv, self.tokens, self.topk, ranges) if self.topk else None
            key_sets.append(KeySet(kv, picks, ranges))
        sinks = torch.randn(self.heads, device=device)
        return AttentionProblem(q, key_sets, sinks, self.width, residual=False)


class AttentionProblem(Problem):
    def __init__(
        self,
        q: Tensor,
        key_sets: list[KeySet],
        sinks: Tensor | None,
        value_dim: int,
        residual: bool,
    ) -> None:
        self.q, self.key_sets, self.sinks = q, key_sets, sinks
        self.value_dim, self.residual = value_dim, residual
        self.scale: float = q.shape[-1] ** -0.5
        shared = {name: keys.kv for name, keys in zip(("kv", "extra_kv"), key_sets, strict=False)}
        super().__init__({"q": q}, shared if sinks is None else shared | {"sinks": sinks})

    def run(self, backend: str | None) -> Tensor:
        keys, *extra = self.key_sets
        out, _ = tercet.sparse_attention(
            self.q,
            keys.kv,
            keys.indices,
            keys.ranges,
            value_dim=self.value_dim,
            extra_keys=extra[0] if extra else None,
            sinks=self.sinks,
            keep_residual=self.residual,
            backend=backend,
        )
        return out

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        def sampled(kv: Tensor, keys: KeySet) -> KeySet:
            indices = None if keys.indices is None else keys.indices[:, self.sample]
            return KeySet(kv, indices, self.sampled(keys.ranges))

        keys, *extra = self.key_sets
        keys = sampled(inputs["kv"], keys)
        out, _ = reference.sparse_attention(
            inputs["q"],
            keys.kv,
            keys.indices,
            keys.ranges,
            value_dim=self.value_dim,
            extra_keys=sampled(inputs["extra_kv"], extra[0]) if extra else None,
            sinks=inputs.get("sinks"),
        )
        return out

    def joined(self) -> tuple[Tensor, Tensor]:
        """The keys as one tensor, and each query's list of its rows, ending in -1 where short."""
        lists, first_row = [], 0
        for keys in self.key_sets:
            rows = _listed(keys)
            lists.append(rows.where(rows < 0, rows + first_row))
            first_row += keys.kv.shape[1]
        rows = torch.cat(lists, dim=-1)
        live_first = (rows < 0).byte().argsort(dim=-1, stable=True)
        return torch.cat([keys.kv for keys in self.key_sets], dim=1), rows.gather(-1, live_first)

    def flops(self, passes: Passes) -> int:
        *_, heads, width = self.q.shape
        channels = over(passes, width + self.value_dim, 3 * width + 2 * self.value_dim)
        return 2 * heads * channels * sum(int((_listed(keys) >= 0).sum()) for keys in self.key_sets)

    def traffic_bytes(self, passes: Passes) -> int:
        operands = size_bytes(*self.leaves)
        lists = size_bytes(*(keys.indices for keys in self.key_sets))
        out = self.q.nbytes // self.q.shape[-1] * self.value_dim
        return over(passes, operands + out + lists, 2 * (operands + out) + lists)


def _listed(keys: KeySet) -> Tensor:
    """A key set's live rows as lists, even where it is a range."""
    if keys.indices is not None:
        return keys.indices
    assert keys.ranges is not None
    start, end = keys.ranges.start[:, None], keys.ranges.end[:, None]
    rows = start + torch.arange(int((end - start).max()), dtype=torch.int32, device=start.device)
    return rows.where(rows < end, -1).expand(len(keys.kv), -1, -1)
