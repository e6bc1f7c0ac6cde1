"""The rules of attention, the indexer and their losses. Keys are whole on every rank."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

import tercet
from tercet.ops.indexer_loss import check_reduction, mean_divisor
from tercet.ops.sink_attention import shard_seed
from tercet.parallel._dtensor.call import Call, rule, within
from tercet.parallel._dtensor.shards import Shards

_QUERIES = {"q": "bth_", "q_rope": "bth"}
_KEYS = {"kv": "b", "k_rope": "b", "indices": "bt"}
_ATTENTION = _QUERIES | _KEYS | within("extra_keys", _KEYS) | {"sinks": "h"}
_TEACHER = _QUERIES | {"kv": "b", "k_rope": "b", "lse": "bth"}
# A score adds up the indexer's heads, and the scores are too many to send.
_INDEXER = {"q": "btg_", "k": "b", "weights": "btg"}


@rule
def from_lengths(call: Call) -> Any:
    names = [name for name in ("lengths", "key_lengths", "remainders") if call[name] is not None]
    shards = Shards(call, dict.fromkeys(names, "b"))
    return _placed_ranges(shards, "b")


@rule
def from_offsets(call: Call) -> Any:
    return _placed_ranges(Shards(call, {"offsets": "_"}), "")


def _placed_ranges(shards: Shards, layout: str) -> tercet.KeyRanges:
    ranges = shards.local.run()
    start, end = shards.place((ranges.start, ranges.end), layout, layout)
    return tercet.KeyRanges(start, end, ranges.max_keys)


@rule
def sparse_attention(call: Call) -> Any:
    return Shards(call, _ATTENTION).run("bth", "bth", "bth")


@rule
def sparse_attention_backward(call: Call) -> Any:
    saved = dict.fromkeys(("d_out", "out", "lse", "residual", "delta"), "bth")
    shards = Shards(call, _ATTENTION | saved)
    *gradients, first, second = shards.local.run()
    means = _mean_over_heads(shards, first), _mean_over_heads(shards, second)
    leaves = "q", "q_rope", "kv", "k_rope", "extra_keys.kv", "extra_keys.k_rope", "sinks"
    results = tercet.AttentionGradients._make((*gradients, *means))
    return shards.place(results, *(f"={leaf}" for leaf in leaves), "bt", "bt")


@rule
def sink_attention(call: Call) -> Any:
    runs = call.rank("sink_keys") == 4 and call.rank("q") == 3  # sinks for runs of packed queries
    table = "T_H" if runs else "b_H" if call.rank("sink_keys") == 4 else "_H"
    shards = Shards(call, _ATTENTION | {"sink_keys": table, "sink_values": table})
    local = shards.local
    if call["keep_prob"] < 1:
        row = shards.sizes["t"] // (max(len(call["sink_keys"]), 1) if runs else 1)
        first = shards.span("b")[0] * row + shards.span("t")[0]
        origin = first, row, shards.span("h")[0]
        local = local.given(seed=shard_seed(local["seed"], origin, local["q"].device))
    return shards.place(local.run(), *["bth"] * 4)


@rule
def attention_target(call: Call) -> Any:
    if not isinstance(call["teacher"], tercet.Teacher):
        return call.run()  # which says so
    shards = Shards(call, within("teacher", _TEACHER) | {"indices": "bt"})
    return shards.place(_mean_over_heads(shards, shards.local.run()), "bt")


def _mean_over_heads(shards: Shards, local_mean: Tensor | None) -> Tensor | None:
    """This rank's term of the mean over all the heads."""
    if local_mean is None or "h" not in shards.axes:
        return local_mean
    return local_mean.mul_(shards.share("h"))


@rule
def attention_statistics(call: Call) -> Any:
    return Shards(call, _QUERIES | _dense_keys(call, "q", ("k", "k_rope"), "H")).run("bth", "bth")


def _dense_keys(call: Call, q: str, paths: tuple[str, str], heads: str) -> dict[str, str]:
    """Keys that all the heads share may leave that dimension out."""
    return {path: f"b_{heads}" if call.rank(path) == call.rank(q) else "b" for path in paths}


@rule
def quantize_fp8(call: Call) -> Any:
    vectors = "bth"[: max(call.rank("x") - 1, 0)]
    return Shards(call, {"x": vectors + "_"}).run(vectors, vectors)


@rule
def index_topk(call: Call) -> Any:
    keys = "b" if call["block_table"] is None else ""  # a pool of pages serves the whole batch
    forms = {"k": keys, "k_scales": keys, "q_scales": "btg", "block_table": "b"}
    return Shards(call, _INDEXER | forms).run("bt", "bt")


@rule
def index_statistics(call: Call) -> Any:
    return Shards(call, _INDEXER).run("bt", "bt")


@rule
def indexer_loss(call: Call) -> Any:
    check_reduction(call["reduction"], call["divisor"])
    if call["indices"] is None:  # the dense target is too large to send, so its heads are gathered
        teacher = within("target", dict.fromkeys(("q", "q_rope", "lse"), "btg"))
        keys = _dense_keys(call, "target.q", ("target.kv", "target.k_rope"), "g")
        layouts = teacher | keys
    else:
        layouts = {"indices": "bt", "target": "bt"}
        if isinstance(call["target"], tercet.Teacher):
            listed = call["target"], call["indices"], call["ranges"]
            Shards(call, within("target", _TEACHER) | _INDEXER | layouts)
            call = call.given(target=tercet.attention_target(*listed, backend=call["backend"]))
    shards = Shards(call, _INDEXER | layouts, summed=["target"])
    losses = _undivided(shards).run()
    return _reducer(shards)(losses)


@rule
def dsa(call: Call) -> Any:
    check_reduction(call["reduction"], call["divisor"])
    indexer = {"index_q": "btg", "index_k": "b", "index_weights": "btg"}
    shards = Shards(call, _ATTENTION | indexer)
    if "h" in shards.axes:
        return _dsa_in_steps(shards)
    out, lse, indices, kl_term, kl = _undivided(shards).run()
    reduce = _reducer(shards)
    attention = shards.place((out, lse, indices), "bth", "bth", "bt")
    return tercet.DsaOutput._make((*attention, reduce(kl_term), None if kl is None else reduce(kl)))


def _dsa_in_steps(shards: Shards) -> tercet.DsaOutput:
    """A rank's backward pass finds only its own heads' probabilities, so it gives no target."""
    call = shards.call

    def take(*names: str) -> dict[str, Any]:
        return {name: call[name] for name in names}

    teaching = take("q", "kv", "q_rope", "k_rope", "scale")
    attending = teaching | take("value_dim", "extra_keys", "sinks", "keep_residual")
    shared = take("ranges", "backend")
    shards.rehearse()
    tercet.explain(tercet.sparse_attention, indices=call["indices"], **attending, **shared)

    q, k, weights = (shards.exchanged[name] for name in ("index_q", "index_k", "index_weights"))
    indices = call["indices"]
    if indices is None:
        indices = tercet.index_topk(q, k, weights, call["topk"], **shared)
    out, lse = tercet.sparse_attention(indices=indices, **attending, **shared)
    teacher = tercet.Teacher(lse=lse, **teaching)
    reducing = take("normalize", "reduction", "divisor")
    kl = tercet.indexer_loss(q, k, weights, teacher, indices, **reducing, **shared)
    kl_term = kl.add(kl.detach(), alpha=-1)  # unlike sub, add keeps Partial in every PyTorch
    return tercet.DsaOutput(out, lse, indices, kl_term, kl.detach() if call["return_kl"] else None)


def _undivided(shards: Shards) -> Call:
    """The local call, with a sum where a mean would count only this rank's queries."""
    return shards.local.given(reduction="sum") if _counts_queries(shards.call) else shards.local


def _counts_queries(call: Call) -> bool:
    return call["reduction"] == "mean" and call["divisor"] is None


def _reducer(shards: Shards) -> Callable[[Tensor], Any]:
    """What turns a loss from :func:`_undivided` into the result."""
    call = shards.call
    if not _counts_queries(call):
        return lambda loss: shards.place(loss, "bt" if call["reduction"] == "none" else "")
    ranges: tercet.KeyRanges | None = call["ranges"]
    if ranges is not None and DTensor in (type(ranges.start), type(ranges.end)):
        ranges = shards.local["ranges"]
        used = (ranges.end > ranges.start).expand(shards.local["q"].shape[:-2])
        divisor = shards.place(used.sum(), "").full_tensor().clamp(min=1)
    else:
        divisor = mean_divisor(call["q"].shape[:-2], ranges, None)
    return lambda loss: shards.place(loss / divisor, "")
