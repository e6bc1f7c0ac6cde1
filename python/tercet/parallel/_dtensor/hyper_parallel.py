"""The rules of hyper-parallel's entry points, which keep heads whole."""

from typing import Any

from tercet.compat.hyper_parallel._attention import check_query_sizes
from tercet.parallel._dtensor.call import Call, rule
from tercet.parallel._dtensor.flattened import AscendShards
from tercet.parallel._dtensor.mhc import BRANCH, PARAMETERS, STREAMS
from tercet.parallel._dtensor.shards import Shards


def _letters(call: Call) -> tuple[str, str, str]:
    """The layouts of queries, of keys and of statistics."""
    layout = call.arguments.get("layout", "TND")
    if layout not in ("BSND", "TND"):
        raise call.error(f"layout must be 'BSND' or 'TND', got {layout!r}")
    return ("bt", "b", "b_t") if layout == "BSND" else ("q", "k", "_q")


def _shards(call: Call, queries: str, keys: str, statistics: str = "", **more: str) -> AscendShards:
    """From the names of each kind of tensor. The first of the queries leads."""
    names = queries.split(), keys.split(), statistics.split()
    layouts = {name: of for kind, of in zip(names, _letters(call), strict=True) for name in kind}
    layouts[names[0][0]] += "__"
    return AscendShards(call, layouts | more)


@rule
def npu_lightning_indexer(call: Call) -> Any:
    rows, keys, _ = _letters(call)
    paged = call["block_table"] is not None and keys == "b"  # one pool serves the whole batch
    shards = _shards(call, "query weights", "key", key="" if paged else keys)
    return shards.run(rows + "__", rows + "__")


@rule
def dsa_indexer(call: Call) -> Any:
    layouts = {"index_query": "bt__", "index_key": "b", "merge_weight": "bt"}
    shards = AscendShards(call, layouts, flattens=True)
    indices, query, _, weights = shards.local.run()
    indices, query, weights = shards.place((indices, query, weights), "q", "q", "q")
    return indices, query, call["index_key"].flatten(0, 1), weights


@rule
def dsa_kl_loss(call: Call) -> Any:
    queries = "index_query merge_weight query query_rope topk_indices"
    shards = _shards(call, queries, "index_key key key_rope", "softmax_max softmax_sum")
    share = len(shards.local["index_query"]) / max(len(call["index_query"]), 1)
    return shards.place(shards.local.given(loss_coeff=call["loss_coeff"] * share).run(), "")


@rule
def npu_dense_lightning_indexer_softmax_lse(call: Call) -> Any:
    statistics = _letters(call)[2]
    return _shards(call, "query_index weights", "key_index").run(statistics, statistics)


@rule
def npu_dense_lightning_indexer_grad_kl_loss(call: Call) -> Any:
    return _loss_with_gradients(call, "", "softmax_max_index softmax_sum_index")


@rule
def npu_sparse_lightning_indexer_grad_kl_loss(call: Call) -> Any:
    return _loss_with_gradients(call, "sparse_indices", "")


def _loss_with_gradients(call: Call, queries: str, statistics: str) -> Any:
    queries = f"query_index weights query query_rope {queries}"
    shards = _shards(
        call, queries, "key_index key key_rope", f"softmax_max softmax_sum {statistics}"
    )
    return shards.run("=query_index", "=key_index", "=weights", "")


@rule
def npu_sparse_lightning_indexer_kl_loss_grad(call: Call) -> Any:
    shards = _shards(call, "query weights sparse_indices attn_softmax_l1_norm", "key")
    return shards.run("=query", "=key", "=weights", "=sparse_indices")


_PICKED = {
    "query_nope": "bt__",
    "query_rope": "bt",
    "compressed_kv": "b",
    "key_rope": "b",
    "topk_indices": "q",
}


@rule
def dsa_sparse_attention(call: Call) -> Any:
    return AscendShards(call, _PICKED, flattens=True).run("bt", "_q", "_q")


@rule
def dsa_sparse_attention_rescale(call: Call) -> Any:
    shards = AscendShards(call, _PICKED | {"sink_key": "b", "sink_value": "b"}, flattens=True)
    sizes = call["batch_size"], call["sequence_length"], call["num_heads"]
    check_query_sizes(call["query_nope"], *sizes)
    local = shards.local.given(batch_size=shards.span("b")[1], sequence_length=shards.span("t")[1])
    return shards.place(local.run(), "bt", "_q", "_q")


_V4_QUERIES = "query ori_sparse_indices cmp_sparse_indices ori_topk_length cmp_topk_length"


@rule
def npu_sparse_flash_mla(call: Call) -> Any:
    rows, _, statistics = _letters(call)
    return _shards(call, _V4_QUERIES, "ori_kv cmp_kv", sinks="").run(rows, statistics)


@rule
def npu_sparse_flash_mla_grad(call: Call) -> Any:
    shards = _shards(call, f"{_V4_QUERIES} dout attn_out", "ori_kv cmp_kv", "softmax_lse", sinks="")
    like = "query", "ori_kv", "cmp_kv", "sinks", "ori_sparse_indices", "cmp_sparse_indices"
    return shards.run(*(f"={name}" for name in like))


_KDA = {"query": "bt__", "a_log": "", "dt_bias": ""}
_KDA |= dict.fromkeys(("key", "value", "gate", "beta"), "bt")


@rule
def fused_chunk_kda(call: Call) -> Any:
    Shards(call, _KDA)
    return call.run()  # which hands its DTensors to kda


@rule
def fused_chunk_kda_p2p(call: Call) -> Any:
    """Its own arguments say how the shards exchange states, and must agree with the mesh."""
    shards = Shards(call, _KDA)
    index, parts = shards.index("t"), shards.parts("t")
    if parts > 1 and (call["cp_rank"], call["cp_size"]) != (index, parts):
        raise call.error(
            f"cp_rank and cp_size must be {index} and {parts}, as query is "
            f"{call['query'].placements}, got {call['cp_rank']} and {call['cp_size']}"
        )
    if call["cu_seqlens"] is not None and (shards.parts("b") > 1 or shards.sizes["t"] % parts):
        raise call.error(
            "cu_seqlens must come with one row in equal shards, "
            f"got {list(call['query'].shape)} as {call['query'].placements}"
        )
    return shards.run("bt")


@rule
def npu_mhc_pre_sinkhorn(call: Call) -> Any:
    return Shards(call, STREAMS | PARAMETERS).run(*["bt_"] * 6, *["_bt"] * 3)


@rule
def npu_mhc_pre_clamp_sinkhorn(call: Call) -> Any:
    return npu_mhc_pre_sinkhorn(call)


@rule
def npu_mhc_post(call: Call) -> Any:
    return Shards(call, STREAMS | BRANCH).run("bt")


@rule
def npu_mhc_pre_sinkhorn_backward(call: Call) -> Any:
    per_token = "grad_h_in", "grad_h_post", "grad_h_res", "h_pre", "hc_before_norm", "inv_rms"
    logits = "bt" if call.rank("h_res_logits") == call.rank("x") else "_bt"
    saved = {"sum_out": "_bt", "norm_out": "_bt", "h_res_logits": logits}
    shards = Shards(call, STREAMS | PARAMETERS | dict.fromkeys(per_token, "bt") | saved)
    return shards.run("=x", "=phi", "=alpha", "=bias")


@rule
def npu_mhc_pre_clamp_sinkhorn_backward(call: Call) -> Any:
    return npu_mhc_pre_sinkhorn_backward(call)


@rule
def npu_mhc_post_backward(call: Call) -> Any:
    shards = Shards(call, STREAMS | BRANCH | {"grad_y": "bt"})
    return shards.run("=x", "=h_res", "=h_out", "=h_post")
