"""Every native operator on DTensors gives one rank's results and gradients.

Three batch rows, nine tokens and three heads make uneven shards, and on four ranks an empty one.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch

import tercet
from support.dtensor import Case, Spread, assert_as_one_rank, built, by_mesh, normal
from support.inputs import int32, key_lists, key_ranges
from tercet import KeyRanges, KeySet, Teacher

B, T, H, N, K, D, R = 3, 9, 3, 11, 5, 8, 4
TOKENS = "b", "t", "bt"
HEADS = "h", "th", "hb"
ALL = *TOKENS, *HEADS
PACKED = "t", "th"
OFFSETS = [0, 1, 1, 8]  # the third document crosses ranks, and the last token is padding


def rows(packed):
    return ("", ()) if packed else ("b", (B,))


def sharded_ranges(ranges, layout):
    return KeyRanges(Spread(ranges.start, layout), Spread(ranges.end, layout))


def attention(packed=False, heads=H):
    b, batch = rows(packed)
    return {
        "q": normal(b + "th", *batch, T, heads, D),
        "kv": normal(b, *batch, N, D),
        "indices": Spread(key_lists((*batch, T), K, N), b + "t"),
        "ranges": key_ranges("documents" if packed else "random", (*batch, T), N),
        "q_rope": normal(b + "th", *batch, T, heads, R),
        "k_rope": normal(b, *batch, N, R),
    }


def window_and_sinks():
    ranges = sharded_ranges(KeyRanges.causal(T, window=3), "t")
    return {
        "extra_keys": KeySet(normal("b", B, T, D), None, ranges, normal("b", B, T, R)),
        "sinks": normal("h", H),
    }


def indexer(packed=False, heads="_", prefix=""):
    """``heads="h"`` shards its heads too. Otherwise every head's rank finds the same gradients."""
    b, batch = rows(packed)
    return {
        prefix + "q": normal(b + "t" + heads, *batch, T, 2, D, summed="bt"),
        prefix + "k": normal(b, *batch, N, D, summed="bt"),
        prefix + "weights": normal(b + "t" + heads, *batch, T, 2, summed="bt"),
    }


def teacher(inputs):
    lse = Spread(inputs["q"].tensor[..., 0] + 3, inputs["q"].layout)
    return Teacher(inputs["q"], inputs["kv"], lse, q_rope=inputs["q_rope"], k_rope=inputs["k_rope"])


def sparse_attention():
    arguments = attention() | window_and_sinks() | {"return_max": True}
    return Case(tercet.sparse_attention, arguments, ("bth",) * 3, meshes=(*ALL, "bb", "tt", "-t"))


def packed_attention():
    return Case(tercet.sparse_attention, attention(True), ("th",) * 2, meshes=PACKED)


def attention_backward():
    saved = {name: normal("bth", B, T, H, D) for name in ("d_out", "out")}
    statistics = {"lse": Spread(torch.rand(B, T, H) + 3, "bth"), "delta": normal("bth", B, T, H)}
    arguments = attention() | window_and_sinks() | saved | statistics
    results = "bth", "bth", *["b+th"] * 4, "h+bt", "bt+h", None
    function = partial(tercet.sparse_attention_backward, return_probabilities=True)
    return Case(function, arguments, results, meshes=("bt", "th"))


def sink_attention(table, packed=False, meshes=("bt", "th", "hb"), **options):
    """``table`` is the sinks' layout and leading sizes."""
    sinks = {name: normal(*table, D + R) for name in ("sink_keys", "sink_values")}
    arguments = attention(packed, heads=4) | sinks | {"keep_prob": 0.5} | options
    results = (*[rows(packed)[0] + "th"] * 3, None)
    return Case(tercet.sink_attention, arguments, results, meshes=meshes)


def sinks_for_runs():
    arguments = {"q": normal("th", 12, 4, D), "kv": normal("", N, D), "keep_prob": 0.5}
    sinks = {name: normal("t_h", 4, 6, 2, D) for name in ("sink_keys", "sink_values")}
    return Case(tercet.sink_attention, arguments | sinks, ("th", "th", "th", None), meshes=("th",))


def attention_target():
    inputs = attention()
    arguments = {"teacher": teacher(inputs), "indices": inputs["indices"]}
    return Case(tercet.attention_target, arguments, ("bt+h",), meshes=("bt", "th"))


def attention_statistics():
    inputs = attention(heads=4)
    arguments = {name: inputs[name] for name in ("q", "q_rope", "k_rope", "ranges")}
    arguments["k"] = normal("b_h", B, N, 2, D)
    return Case(tercet.attention_statistics, arguments, ("bth",) * 2, meshes=("bt", "th"))


def index_topk(heads, meshes):
    arguments = indexer(heads=heads) | {"topk": K, "ranges": KeyRanges.causal(T, N)}
    return Case(
        partial(tercet.index_topk, return_scores=True), arguments, ("bt",) * 2, meshes=meshes
    )


def paged_fp8_topk():
    q, q_scales = tercet.quantize_fp8(torch.randn(B, T, 2, D))
    k, k_scales = tercet.quantize_fp8(torch.randn(6, 4, D))
    arguments = {
        "q": Spread(q, "bt"),
        "q_scales": Spread(q_scales, "bt"),
        "k": Spread(k),
        "k_scales": Spread(k_scales),
        "weights": normal("bt", B, T, 2),
        "block_table": Spread(torch.randperm(6).int().view(B, 2), "b"),
    }
    return Case(tercet.index_topk, arguments | {"topk": K}, ("bt",), meshes=("bt",))


def index_statistics():
    arguments = indexer(heads="h") | {"ranges": KeyRanges.causal(T, N)}
    return Case(tercet.index_statistics, arguments, ("bt",) * 2, meshes=("bt", "th"))


def quantize():
    arguments = {"x": normal("bth", B, T, H, D)}
    return Case(tercet.quantize_fp8, arguments, ("bth",) * 2, meshes=("bt", "th"))


def sparse_loss(meshes, result="+bt", packed=False, **options):
    inputs = attention(packed)
    given = {"target": teacher(inputs), "indices": inputs["indices"], "ranges": inputs["ranges"]}
    return Case(tercet.indexer_loss, indexer(packed) | given | options, (result,), meshes=meshes)


def loss_with_sharded_ranges():
    return sparse_loss(("bt", "th"), ranges=sharded_ranges(key_ranges("random", (B, T), N), "bt"))


def loss_of_a_given_target():
    return sparse_loss(("bt",), "bt", target=Spread(torch.rand(B, T, K), "bt"), reduction="none")


def dense_loss(meshes, result="+bt", **options):
    target = replace(teacher(attention(heads=4)), kv=normal("b_h", B, N, 2, D))
    given = {"target": target, "ranges": key_ranges("random", (B, T), N), "normalize": True}
    return Case(tercet.indexer_loss, indexer(heads="h") | given | options, (result,), meshes=meshes)


def dsa(meshes, heads="_", **options):
    arguments = attention() | window_and_sinks() | indexer(heads=heads, prefix="index_")
    arguments |= {"indices": None, "topk": K, "normalize": True} | options
    results = "bth", "bth", "bt", "+bt", "+bt" if options.get("return_kl") else None
    return Case(tercet.dsa, arguments, results, meshes=meshes)


def dsa_of_shared_picks():
    case = dsa(("bt", "th"), indices=Spread(key_lists((B, T), K, N), "bt"), reduction="none")
    return replace(case, results=("bth", "bth", "bt", "bt", None))


def attend_by_lengths(q, kv, lengths):
    return tercet.sparse_attention(q, kv, None, KeyRanges.from_lengths(lengths, T, window=4))


def attend_by_offsets(q, kv, offsets):
    return tercet.sparse_attention(q, kv, None, KeyRanges.from_offsets(offsets, T))


def ranges_of_lengths():
    tensors = {"q": normal("bth", B, T, H, D), "kv": normal("b", B, T, D)}
    arguments = tensors | {"lengths": Spread(int32([9, 0, 6]), "b")}
    return Case(attend_by_lengths, arguments, ("bth",) * 2, meshes=("bt",))


def ranges_of_offsets():
    tensors = {"q": normal("th", T, H, D), "kv": normal("", T, D)}
    arguments = tensors | {"offsets": Spread(int32(OFFSETS))}
    return Case(attend_by_offsets, arguments, ("th",) * 2, meshes=("t",))


def kda_inputs(layout, *tokens, key_heads=2):
    keys = layout + ("h" if key_heads > 1 else "")
    return {
        "q": normal(keys, *tokens, key_heads, D),
        "k": normal(keys, *tokens, key_heads, D),
        "v": normal(layout + "h", *tokens, 4, 6),
        "g": normal(layout + "h", *tokens, 4, D),
        "beta": normal(layout + "h", *tokens, 4),
        "a_log": normal("h", 4),
        "dt_bias": normal("h", 4 * D),
        "normalize": True,
        "gate": "bounded",
        "lower_bound": -0.3,
        "beta_limit": 1.0,
    }


def kda():
    return Case(tercet.kda, kda_inputs("bt", B, T), ("bth", None), meshes=("t", "bt", "th"))


def packed_kda():
    arguments = kda_inputs("t", T, key_heads=1) | {"offsets": OFFSETS, "recompute": False}
    return Case(tercet.kda, arguments, ("th", None), meshes=PACKED)


def kda_with_states():
    states = {"initial_state": normal("bh", B, 4, D, 6), "output_final_state": True}
    return Case(tercet.kda, kda_inputs("bt", B, T) | states, ("bth", "bh"), meshes=("b", "hb"))


def packed_kda_with_states():
    states = {"initial_state": normal("_h", 3, 4, D, 6), "output_final_state": True}
    arguments = kda_inputs("t", T) | states | {"offsets": Spread(int32(OFFSETS))}
    return Case(tercet.kda, arguments, ("th", "_h"), meshes=("h",))


@torch.no_grad()
def step_in_place(state, **arguments):
    out, same = tercet.kda_step(state=state, inplace=True, **arguments)
    assert same is state
    return out, state.clone()


def kda_step(function):
    arguments = kda_inputs("b", B) | {"state": normal("bh", B, 4, D, 6)}
    return Case(function, arguments, ("bh", "bh"), meshes=("hb",))


def kda_summary():
    arguments = kda_inputs("bt", B, T) | {"d_out": normal("bth", B, T, 4, 6)}
    return Case(tercet.kda_summary, arguments, ("bh",) * 3, meshes=("t", "bt", "hb"))


def packed_kda_summary():
    arguments = kda_inputs("t", T) | {"q": None, "offsets": OFFSETS, "transition": False}
    return Case(tercet.kda_summary, arguments, ("_h", None, None), meshes=PACKED)


def conv(packed, meshes, **options):
    b, batch = rows(packed)
    tensors = {"x": normal(b + "th", *batch, T, 5), "weight": normal("h", 5, 4)}
    arguments = tensors | {"bias": normal("h", 5), "activation": "silu"} | options
    state = "b_h" if options.get("output_final_state") else None
    return Case(tercet.causal_conv, arguments, (b + "th", state), meshes=meshes)


def conv_with_states():
    return conv(False, ("hb",), initial_state=normal("b_h", B, 3, 5), output_final_state=True)


def gated_rms_norm():
    tensors = {name: normal("bth", B, T, H, D) for name in ("x", "gate")}
    arguments = tensors | {"weight": normal("", D)}
    return Case(tercet.gated_rms_norm, arguments, ("bth",), meshes=("bt", "th"))


def norm_rope(table_rows):
    """The tables have no batch dimension, one of 1, or the batch's."""
    layout = {(): "t", (1,): "_t", (B,): "bt"}[table_rows]
    tables = [normal(layout, *table_rows, T, 2, summed="") for _ in range(2)]
    arguments = {"x": normal("bth", B, T, H, D), "cos": tables[0], "sin": tables[1]}
    arguments |= {"weight": normal("", D), "eps": 1e-6}
    return Case(with_constant_tables, arguments, ("bth",), meshes=("bt", "th"))


def with_constant_tables(x, cos, sin, **arguments):
    return tercet.norm_rope(x, cos.detach(), sin.detach(), **arguments)


def compress_kv(packed, meshes, **options):
    b, batch = rows(packed)
    h = "_" if options.get("overlap") else "h"
    tensors = {name: normal(f"{b}_{h}", *batch, T, 6) for name in ("x", "logits")}
    arguments = tensors | {"bias": normal("_" + h, 2, 6), "ratio": 2} | options
    return Case(tercet.compress_kv, arguments, (f"{b}_{h}", b), meshes=meshes)


def mhc(function, names, results, packed=False):
    b, batch = rows(packed)
    per_token = {"x": (4, D), "h_out": (D,), "h_post": (4,), "h_res": (4, 4), "pre_mix": (4,)}
    outputs = 4 if function is tercet.mhc_head else 24
    parameters = {"phi": (outputs, 4 * D), "alpha": (1 if outputs == 4 else 3,), "bias": (outputs,)}
    arguments = {
        name: normal(b + "t", *batch, T, *per_token[name])
        if name in per_token
        else normal("", *parameters[name])
        for name in names.split()
    }
    return Case(function, arguments, (b + "t",) * results, meshes=("t",) if packed else ("bt",))


CASES = {
    "sparse_attention": sparse_attention,
    "sparse_attention, packed": packed_attention,
    "sparse_attention_backward": attention_backward,
    "sink_attention, sinks by row and head": partial(sink_attention, ("b_h", B, 6, 2)),
    "sink_attention, shared sinks": partial(
        sink_attention, ("", 6, 1), seed=int32([5, 7]), live=torch.arange(T) % 3 > 0
    ),
    "sink_attention, packed": partial(sink_attention, ("_h", 6, 4), True, PACKED),
    "sink_attention, sinks for runs": sinks_for_runs,
    "attention_target": attention_target,
    "attention_statistics": attention_statistics,
    "index_topk": partial(index_topk, "_", TOKENS),
    "index_topk, sharded heads": partial(index_topk, "h", ("th",)),
    "index_topk, paged FP8": paged_fp8_topk,
    "index_statistics": index_statistics,
    "quantize_fp8": quantize,
    "indexer_loss": partial(sparse_loss, ALL, normalize=True),
    "indexer_loss, packed sum": partial(sparse_loss, PACKED, "+t", True, reduction="sum"),
    "indexer_loss, no mask": partial(sparse_loss, ("bt",), ranges=None),
    "indexer_loss, divisor": partial(sparse_loss, ("th",), divisor=Spread(torch.tensor(7))),
    "indexer_loss, sharded ranges": loss_with_sharded_ranges,
    "indexer_loss, given target": loss_of_a_given_target,
    "indexer_loss, dense": partial(dense_loss, ("t", "bt", "th")),
    "indexer_loss, dense rows": partial(dense_loss, ("hb",), "bt", reduction="none"),
    "dsa": partial(dsa, ALL),
    "dsa, with its KL": partial(dsa, ("bt", "th"), heads="h", return_kl=True),
    "dsa, shared picks": dsa_of_shared_picks,
    "KeyRanges.from_lengths": ranges_of_lengths,
    "KeyRanges.from_offsets": ranges_of_offsets,
    "kda": kda,
    "kda, packed with one key head": packed_kda,
    "kda, states": kda_with_states,
    "kda, packed states": packed_kda_with_states,
    "kda_step": partial(kda_step, tercet.kda_step),
    "kda_step, in place": partial(kda_step, step_in_place),
    "kda_summary": kda_summary,
    "kda_summary, packed": packed_kda_summary,
    "causal_conv": partial(conv, False, ("t", "bt", "th")),
    "causal_conv, packed": partial(conv, True, PACKED, offsets=OFFSETS),
    "causal_conv, states": conv_with_states,
    "gated_rms_norm": gated_rms_norm,
    "norm_rope": partial(norm_rope, (B,)),
    "norm_rope, shared tables": partial(norm_rope, ()),
    "norm_rope, broadcast tables": partial(norm_rope, (1,)),
    "compress_kv": partial(compress_kv, False, ("hb",), lengths=Spread(int32([9, 1, 6]), "b")),
    "compress_kv, overlap": partial(compress_kv, False, ("b",), overlap=True),
    "compress_kv, packed": partial(compress_kv, True, ("h",), offsets=OFFSETS),
    "mhc_pre": partial(mhc, tercet.mhc_pre, "x phi alpha bias pre_mix", 5),
    "mhc_pre, packed": partial(mhc, tercet.mhc_pre, "x phi alpha bias", 5, True),
    "mhc_post": partial(mhc, tercet.mhc_post, "x h_out h_post h_res", 1),
    "mhc_post_pre": partial(mhc, tercet.mhc_post_pre, "x h_out h_post h_res phi alpha bias", 5),
    "mhc_head": partial(mhc, tercet.mhc_head, "x phi alpha bias", 1),
}


@pytest.mark.parametrize(("name", "mesh"), by_mesh(CASES))
def test_equals_one_rank(ranks, name, mesh):
    assert_as_one_rank(ranks, built(CASES, name), mesh)
