"""Parameter sinks as a benchmark, and hyper-parallel's attention beside its native forms."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

import tercet
from tercet import KeyRanges, reference
from tercet.cli.bench import contenders as by
from tercet.cli.bench.attention import AttentionProblem, V4Layer
from tercet.cli.bench.case import Case
from tercet.cli.bench.inputs import normal, random_picks, size_bytes
from tercet.cli.bench.problem import Passes, Problem, over
from tercet.compat import hyper_parallel as compat
from tercet.ops.sink_attention import draw_seed
from tercet.ops.sparse_attention import sparse_attention_backward

K = 1024

GROUPS = {
    "sinks": "Attention with parameter sinks, and with none",
    "ascend": "hyper-parallel's attention entry points, beside their native forms",
}


@dataclass(frozen=True)
class Sinks:
    """Each query attends to ``topk`` of ``keys`` rows, and to ``sinks`` learned ones."""

    queries: int
    heads: int
    keys: int
    topk: int
    sinks: int
    _: KW_ONLY
    keep_prob: float = 1
    causal: bool = False
    latent: int = 512
    rope: int = 64

    def __str__(self) -> str:
        return (
            f"{self.queries} queries, {self.heads} heads of {self.latent} + {self.rope}, "
            f"{self.topk} of {self.keys} {'causal ' * self.causal}keys, {self.sinks or 'no'} sinks"
            f"{f', {self.keep_prob} of them kept' * (self.keep_prob < 1)}"
        )

    def build(self, device: torch.device) -> "SinksProblem":
        return SinksProblem(self, device)


class SinksProblem(Problem):
    def __init__(self, shape: Sinks, device: torch.device) -> None:
        widths = shape.latent, shape.rope
        q, q_rope = (normal(device, 1, shape.queries, shape.heads, width) for width in widths)
        kv, k_rope = (normal(device, 1, shape.keys, width) for width in widths)
        shared = {"kv": kv, "k_rope": k_rope}
        for name in ("sink_keys", "sink_values") if shape.sinks else ():
            shared[name] = normal(device, 1, shape.sinks, 1, sum(widths))
        super().__init__({"q": q, "q_rope": q_rope}, shared)
        self.shape = shape
        self.ranges = (
            KeyRanges.causal(shape.queries, shape.keys, device=device) if shape.causal else None
        )
        self.picks = random_picks(kv, shape.queries, shape.topk, self.ranges)
        self.dropout: dict[str, Any] = {"keep_prob": shape.keep_prob, "seed": draw_seed(device)}

    def run(self, backend: str | None) -> Tensor:
        inputs: dict[str, Any] = self.per_query | self.shared
        inputs |= {"indices": self.picks, "ranges": self.ranges, "backend": backend}
        if self.shape.sinks:
            return tercet.sink_attention(**inputs, **self.dropout).out
        out: Tensor = tercet.sparse_attention(**inputs)[0]
        return out

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        lists = {"indices": self.picks[:, self.sample], "ranges": self.sampled(self.ranges)}
        arguments: dict[str, Any] = {**inputs, **lists}
        if self.shape.sinks:
            return reference.sink_attention(**arguments, **self.dropout, positions=self.sample).out
        return reference.sparse_attention(**arguments)[0]

    def flops(self, passes: Passes) -> int:
        shape, width = self.shape, self.shape.latent + self.shape.rope
        keys, sinks = int((self.picks >= 0).sum()), shape.queries * shape.sinks
        logits, values = (keys + sinks) * width, keys * shape.latent + sinks * width
        return 2 * shape.heads * over(passes, logits + values, 3 * logits + 2 * values)

    def traffic_bytes(self, passes: Passes) -> int:
        q, q_rope = self.per_query.values()
        moved = size_bytes(*self.leaves, q, q_rope if self.shape.sinks else None)  # with the output
        return over(passes, moved + self.picks.nbytes, 2 * moved + self.picks.nbytes)


def _dsa(problem: SinksProblem) -> Callable[[], Tensor]:
    """Without sinks, its backward includes PyTorch's for cutting the output to the native width."""
    shape, (q, q_rope, kv, k_rope, *sinks) = problem.shape, problem.leaves
    picks, scale = problem.picks[0, :, None], (shape.latent + shape.rope) ** -0.5
    ends = [picks.new_tensor([size]) for size in (shape.queries, shape.keys)]

    def call() -> Tensor:
        tensors = q, kv.unsqueeze(2), q_rope, k_rope.unsqueeze(2)
        if not sinks:
            out, _, _ = compat.dsa_sparse_attention(*tensors, picks, scale, ends[0], ends[1])
            return out[..., : shape.latent]
        sizes = 1, shape.queries, shape.heads
        return compat.dsa_sparse_attention_rescale(
            *tensors, sinks[0], sinks[1], picks, *sizes, scale, 1, ends[0], ends[1]
        )[0]

    return call


def _v4_arguments(problem: AttentionProblem) -> Callable[[], dict[str, Any]]:
    """For layout TND, which has the more to translate. Views are made anew for each graph."""
    window, *compressed = problem.key_sets
    assert window.ranges is not None
    assert window.ranges.max_keys is not None
    tokens = window.kv.shape[1]
    arguments = {
        "layout": "TND",
        "sinks": problem.sinks,
        "softmax_scale": problem.scale,
        "ori_win_left": window.ranges.max_keys - 1,
        "cu_seq_lens_q": window.ranges.start.new_tensor([0, tokens]),
        "cu_seq_lens_ori_kv": window.ranges.start.new_tensor([0, tokens]),
    }
    for keys in compressed:
        arguments["cmp_ratio"] = tokens // keys.kv.shape[1]
        arguments["cu_seq_lens_cmp_kv"] = window.ranges.start.new_tensor([0, keys.kv.shape[1]])
        arguments["cmp_sparse_indices"] = None if keys.indices is None else keys.indices[0, :, None]
    tensors = dict(zip(("ori_kv", "cmp_kv"), problem.key_sets, strict=False))
    return lambda: {
        "query": problem.q.squeeze(0),
        **{name: keys.kv.squeeze(0).unsqueeze(1) for name, keys in tensors.items()},
        **arguments,
    }


def _v4(problem: AttentionProblem) -> Callable[[], Tensor]:
    arguments = _v4_arguments(problem)
    return lambda: compat.npu_sparse_flash_mla(**arguments(), return_softmax_lse=True)[0][None]


def _v4_gradients(problem: AttentionProblem, native: bool) -> Callable[[], Tensor]:
    """Both forms also return the picks' probabilities."""
    with torch.no_grad():
        arguments = _v4_arguments(problem)()
        out, lse = compat.npu_sparse_flash_mla(**arguments, return_softmax_lse=True)
    keys, *extra = problem.key_sets

    def gradients(d_out: Tensor) -> tuple[Tensor | None, ...]:
        if not native:
            saved: dict[str, Any] = {"dout": d_out[0], "attn_out": out, "softmax_lse": lse}
            return compat.npu_sparse_flash_mla_grad(**saved, **arguments)
        inputs = problem.q, keys.kv, keys.indices, keys.ranges
        return sparse_attention_backward(
            d_out,
            out[None],
            lse,
            *inputs,
            extra_keys=extra[0] if extra else None,
            sinks=problem.sinks,
            return_probabilities=True,
        )

    return functools.partial(by.with_backward, gradients, out[None], problem.leaves)


def cases() -> Iterator[Case]:
    plain = Sinks(8 * K, 64, 8 * K, 2 * K, 0)
    with_sinks = replace(plain, sinks=128)
    shapes = {"none": plain, "128": with_sinks, "128-dropout": replace(with_sinks, keep_prob=0.9)}
    passes: dict[str, Passes] = {"forward": "forward", "train": "both"}
    for name, timed in passes.items():
        for kind, shape in shapes.items():
            yield Case(f"sinks-{name}-{kind}", shape, timed)

    native = replace(by.TERCET, name="native")
    dsa, v4 = by.Contender("tercet", _dsa), by.Contender("tercet", _v4)
    window, picked = V4Layer(32 * K, 64), V4Layer(32 * K, 64, ratio=4, topk=512)
    for kind, shape in {"dsa": plain, "rescale": with_sinks}.items():
        causal = replace(shape, keys=10 * K, causal=True)  # just enough keys to fill every list
        for name, timed in passes.items():
            yield Case(f"ascend-{kind}-{name}", causal, timed, (dsa, native))
    yield Case("ascend-v4-window-forward", window, "forward", (v4, native))
    for name, timed in passes.items():
        yield Case(f"ascend-v4-ratio4-{name}", picked, timed, (v4, native))
    plain_backwards = (
        by.Contender("tercet", functools.partial(_v4_gradients, native=False)),
        by.Contender("native", functools.partial(_v4_gradients, native=True)),
    )
    yield Case("ascend-v4-ratio4-grad", picked, "backward", plain_backwards)
