"""Every hyper-parallel entry point on DTensors gives one rank's results and gradients."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard

from support.dtensor import Case, PerRank, Spread, assert_as_one_rank, built, by_mesh, normal
from support.inputs import int32, key_lists
from tercet.compat import hyper_parallel as hp
from tercet.compat import mindspeed

# There are more keys than queries, and context parallelism cuts the queries unevenly.
B, S1, S2, N, G, K, D, R = 4, 5, 8, 2, 2, 4, 8, 4


def ends(first, second, half, zero=False):
    """The documents of each data-parallel half. Only the second may end in padding."""
    start = [0] * zero
    whole = int32(start + first + [half + end for end in second])
    return PerRank(whole, (int32(start + first), int32(start + second)))


def query_ends(zero=False):
    return ends([3, 3, 10], [7, 9], 2 * S1, zero)


def key_ends(zero=False):
    return ends([5, 5, 16], [11, 15], 2 * S2, zero)


class Layout:
    """Makes the tensors of BSND or TND."""

    def __init__(self, name):
        self.name, self.packed = name, name == "TND"
        self.rows, self.keys, self.statistics = (
            ("q", "b", "_q") if self.packed else ("bt", "b", "b_t")
        )
        self.shape = (B * S1,) if self.packed else (B, S1)

    def query(self, *tail):
        return normal(self.rows, *self.shape, *tail)

    def key(self, *tail):
        return normal("b", *((B * S2,) if self.packed else (B, S2)), *tail)

    def indices(self):
        return Spread(key_lists((*self.shape, 1), K, S2), self.rows)

    def statistic(self, *tail):
        return Spread(torch.rand(*self.shape[:-1], 1, self.shape[-1], *tail) + 2, self.statistics)

    def per_document(self, *counts):
        """Plain lengths in TND, which has five documents, and DTensors in BSND."""
        if self.packed:
            return PerRank(list(counts), (counts[:3], counts[3:]))
        return Spread(int32(counts[:B]), "b")

    def indexer(self, *names):
        return dict(zip(names, (self.query(G, D), self.key(1, D), self.query(G)), strict=True))

    def teacher(self):
        return {
            "query": self.query(N, D),
            "key": self.key(1, D),
            "query_rope": self.query(N, R),
            "key_rope": self.key(1, R),
            "softmax_max": self.statistic(N),
            "softmax_sum": self.statistic(N),
        }

    def actual_seq(self):
        return {"actual_seq_qlen": query_ends(), "actual_seq_klen": key_ends(), "layout": self.name}

    def cu_seq_lens(self, *keys):
        bounds = {f"cu_seq_lens_{name}": key_ends(True) for name in keys}
        return bounds | {"cu_seq_lens_q": query_ends(True), "layout": self.name}


def lightning_indexer(at):
    arguments = at.indexer("query", "key", "weights") | at.cu_seq_lens("k")
    arguments |= {"sparse_count": K, "sparse_mode": 3, "cmp_ratio": 2, "return_value": True}
    arguments["cmp_residual_k"] = at.per_document(1, 0, 1, 1, 0)
    return Case(hp.npu_lightning_indexer, arguments, (at.rows, at.rows))


def paged_indexer():
    arguments = Layout("BSND").indexer("query", "key", "weights") | {
        "key": normal("", 8, 4, 1, D),
        "block_table": Spread(torch.randperm(8).int().view(B, 2), "b"),
        "cu_seq_lens_k": ends([8, 14], [5, 12], 14, zero=True),
        "sparse_count": K,
        "sparse_mode": 3,
    }
    return Case(hp.npu_lightning_indexer, arguments, ("bt", ""), meshes=("bt",))


def dense_statistics(at):
    arguments = at.indexer("query_index", "key_index", "weights") | at.actual_seq()
    return Case(hp.npu_dense_lightning_indexer_softmax_lse, arguments, (at.statistics,) * 2)


def loss_with_gradients(at, function, **more):
    arguments = at.indexer("query_index", "key_index", "weights") | at.teacher() | at.actual_seq()
    results = at.rows, "b+t", at.rows, "+bt"
    return Case(function, arguments | more | {"scale_value": 0.3}, results)


def dense_loss(at):
    statistics = {"softmax_max_index": at.statistic(), "softmax_sum_index": at.statistic()}
    return loss_with_gradients(at, hp.npu_dense_lightning_indexer_grad_kl_loss, **statistics)


def sparse_loss(at):
    function = hp.NpuSparseLightningIndexerGradKlLossDFunction.apply
    return loss_with_gradients(at, function, sparse_indices=at.indices())


def loss_of_a_target(at):
    arguments = at.indexer("query", "key", "weights") | at.cu_seq_lens("k")
    arguments |= {
        "sparse_indices": at.indices(),
        "attn_softmax_l1_norm": Spread(torch.rand(*at.shape, 1, K), at.rows),
        "seqused_q": at.per_document(2, 0, 5, 4, 2),
    }
    results = at.rows, "b+t", at.rows, at.rows
    return Case(hp.npu_sparse_lightning_indexer_kl_loss_grad, arguments, results)


def v4(at):
    return at.cu_seq_lens("ori_kv", "cmp_kv") | {
        "query": at.query(N, D),
        "ori_kv": at.key(1, D),
        "cmp_kv": at.key(1, D),
        "cmp_sparse_indices": at.indices(),
        "cmp_topk_length": Spread(torch.randint(K + 1, (*at.shape, 1)).int(), at.rows),
        "seqused_q": at.per_document(2, 0, 5, 4, 2),
        "seqused_ori_kv": at.per_document(4, 0, 8, 7, 3),
        "sinks": normal("", N),
        "cmp_ratio": 2,
        "ori_win_left": 2,
    }


def flash_mla(at):
    arguments = v4(at) | {"ori_sparse_indices": at.indices(), "return_softmax_lse": True}
    return Case(hp.npu_sparse_flash_mla, arguments, (at.rows, at.statistics))


def flash_mla_grad(at):
    saved = {"dout": at.query(N, D), "attn_out": at.query(N, D), "softmax_lse": at.statistic(N)}
    results = at.rows, "b+t", "b+t", "+bt", "", at.rows
    return Case(hp.npu_sparse_flash_mla_grad, v4(at) | saved, results)


def flattened_lengths():
    return {"actual_seq_qlen": query_ends(), "actual_seq_kvlen": key_ends()}


def dsa_indexer():
    arguments = Layout("BSND").indexer("index_query", "index_key", "merge_weight")
    arguments["index_key"].summed = ""  # its flattened view is whole, and so is what comes back
    arguments |= flattened_lengths() | {"sparse_count": K}
    return Case(hp.dsa_indexer, arguments, ("q", "q", "b", "q"), rows=B)


def dsa_attention():
    at = Layout("BSND")
    arguments = flattened_lengths() | {
        "query_nope": at.query(N, D),
        "compressed_kv": at.key(1, D),
        "query_rope": at.query(N, R),
        "key_rope": at.key(1, R),
        "topk_indices": Layout("TND").indices(),
        "scale": 0.3,
    }
    return Case(hp.dsa_sparse_attention, arguments, ("bt", "_q", "_q"), rows=B)


def dsa_attention_with_sinks():
    case = dsa_attention()
    sinks = {name: normal("b", B, 6, 1, D + R) for name in ("sink_key", "sink_value")}
    sizes = {"batch_size": B, "sequence_length": S1, "num_heads": N, "keep_prob": 0.5}
    arguments = case.arguments | sinks | sizes
    return replace(case, function=hp.dsa_sparse_attention_rescale, arguments=arguments)


def dsa_kl_loss(rows):
    at = Layout("TND")
    arguments = at.indexer("index_query", "index_key", "merge_weight") | at.teacher()
    arguments |= flattened_lengths() | {"topk_indices": at.indices(), "scale": 0.3, "loss_coeff": 2}
    return Case(hp.dsa_kl_loss, arguments, ("+bt",), rows=rows)


def flattened_like(picks, x):
    """PyTorch 2.11 cannot flatten a sharded second dimension."""
    if not isinstance(x, DTensor):
        return x.flatten(0, 1)
    return DTensor.from_local(x.to_local().flatten(0, 1), x.device_mesh, picks.placements)


def whole_step(q, kv, q_rope, k_rope, lengths, **indexer):
    """The three calls of a V3.2 layer, each taking what the last one gave."""
    picks, *indexer = hp.dsa_indexer(*indexer.values(), lengths, lengths, K)
    out, top, total = hp.dsa_sparse_attention(q, kv, q_rope, k_rope, picks, 0.3, lengths, lengths)
    q, q_rope = flattened_like(picks, q), flattened_like(picks, q_rope)
    kv, k_rope = kv.flatten(0, 1), k_rope.flatten(0, 1)
    saved = picks, top, total, q_rope, k_rope, lengths, lengths
    return out, hp.dsa_kl_loss(*indexer, q, kv, *saved, 0.3, 1.0)


def v32_step(batch):
    queries = {"q": (N, D), "q_rope": (N, R), "index_q": (G, D), "weights": (G,)}
    keys = {"kv": (1, D), "k_rope": (1, R), "index_k": (1, D)}
    names = "q", "kv", "q_rope", "k_rope", "index_q", "index_k", "weights"
    tails = queries | keys
    arguments = {x: normal("bt" if x in queries else "b", batch, S2, *tails[x]) for x in names}
    arguments["lengths"] = ends([3, batch // 2 * S2], [7], batch // 2 * S2)
    return Case(whole_step, arguments, ("bt", "+bt"), meshes=("bt",))


def indexer_of_sharded_lengths(actual_seq_qlen, actual_seq_klen, **arguments):
    if isinstance(query := arguments["query_index"], DTensor):
        actual_seq_qlen, actual_seq_klen = (
            DTensor.from_local(x, query.device_mesh, [Shard(0)])
            for x in (actual_seq_qlen, actual_seq_klen)
        )
    lengths = {"actual_seq_qlen": actual_seq_qlen, "actual_seq_klen": actual_seq_klen}
    return hp.npu_dense_lightning_indexer_softmax_lse(**lengths, **arguments)


def sharded_lengths():
    case = dense_statistics(Layout("TND"))
    return replace(case, function=indexer_of_sharded_lengths, meshes=("b",))


def mindspeed_loss():
    """Sequence first, and with no statistics."""
    arguments = {
        "query": normal("tb", S1, B, N, D),
        "key": normal("_b", S2, B, D),
        "query_index": normal("tb", S1, B, G, D),
        "key_index": normal("_b", S2, B, 1, D),
        "weights": normal("tb", S1, B, G),
        "topk_indices": Spread(key_lists((B, S1), K, S2), "bt"),
        "softmax_max": None,
        "softmax_sum": None,
    }
    return Case(mindspeed.npu_sparse_lightning_indexer_grad_kl_loss, arguments, ("+bt",))


def fused_chunk_kda():
    arguments = {name: normal("bt", B, S1, N, D) for name in ("query", "key", "value", "gate")}
    arguments |= {"beta": normal("bt", B, S1, N), "lower_bound": -0.3}
    arguments |= {"a_log": normal("", N, 1), "dt_bias": normal("", N, D)}
    return Case(hp.fused_chunk_kda, arguments, ("bt",))


def relayed_kda(**arguments):
    if not isinstance(query := arguments["query"], DTensor):
        return hp.fused_chunk_kda(**arguments)
    mesh, rank = query.device_mesh, torch.distributed.get_rank()
    group = mesh.get_group(mesh.ndim - 1)
    places = {"cp_group": group, "cp_rank": group.rank(), "cp_size": group.size()}
    return hp.fused_chunk_kda_p2p(**arguments, **places, prev_rank=rank - 1, next_rank=rank + 1)


def fused_chunk_kda_p2p():
    return replace(fused_chunk_kda(), function=relayed_kda, meshes=("t", "bt"))


def mhc_inputs(at):
    parameters = {"phi": normal("", 24, 4 * D), "alpha": normal("", 3), "bias": normal("", 24)}
    return {"x": at.query(4, D)} | parameters


def mhc_pre(at, function, results, **options):
    layouts = (at.rows,) * 6 + ("_" + at.rows,) * 3 if not options else (at.rows,) * 3 + ("",) * 6
    arguments = mhc_inputs(at) | {"num_iters": 3} | options
    return Case(function, arguments, layouts[:results], meshes=("bt",))


def through_plain_backward(clamp, grad_h_in, grad_h_post, grad_h_res, **inputs):
    given = grad_h_in, grad_h_post, grad_h_res, *inputs.values()
    if not clamp:
        return hp.npu_mhc_pre_sinkhorn_backward(*given, *hp.npu_mhc_pre_sinkhorn(**inputs)[3:])
    saved = hp.npu_mhc_pre_clamp_sinkhorn(**inputs, **clamp)[3:]
    return hp.npu_mhc_pre_clamp_sinkhorn_backward(*given, *saved, **clamp)


def mhc_pre_backward(at, **clamp):
    given = {"grad_h_in": at.query(D), "grad_h_post": at.query(4), "grad_h_res": at.query(16)}
    arguments = given | mhc_inputs(at) | {"clamp": clamp}
    return Case(through_plain_backward, arguments, (at.rows, *["+bt"] * 3), meshes=("bt",))


def mhc_post(at):
    shapes = {"x": (4, D), "h_res": (16,), "h_out": (D,), "h_post": (4,)}
    arguments = {name: at.query(*shape) for name, shape in shapes.items()}
    return Case(hp.NpuMhcPostDFunction.apply, arguments, (at.rows,), meshes=("bt",))


def mhc_post_backward(at):
    arguments = mhc_post(at).arguments | {"grad_y": at.query(4, D)}
    return Case(hp.npu_mhc_post_backward, arguments, (at.rows,) * 4, meshes=("bt",))


IN_BOTH_LAYOUTS = {
    "npu_lightning_indexer": lightning_indexer,
    "npu_dense_lightning_indexer_softmax_lse": dense_statistics,
    "npu_dense_lightning_indexer_grad_kl_loss": dense_loss,
    "npu_sparse_lightning_indexer_grad_kl_loss": sparse_loss,
    "npu_sparse_lightning_indexer_kl_loss_grad": loss_of_a_target,
    "npu_sparse_flash_mla": flash_mla,
    "npu_sparse_flash_mla_grad": flash_mla_grad,
    "npu_mhc_pre_sinkhorn": partial(mhc_pre, function=hp.npu_mhc_pre_sinkhorn, results=8),
    "npu_mhc_pre_clamp_sinkhorn": partial(
        mhc_pre, function=hp.npu_mhc_pre_clamp_sinkhorn, results=9
    ),
    "npu_mhc_pre_sinkhorn, no further results": partial(
        mhc_pre, function=hp.npu_mhc_pre_sinkhorn, results=8, out_flag=False
    ),
    "npu_mhc_pre_sinkhorn_backward": mhc_pre_backward,
    "npu_mhc_pre_clamp_sinkhorn_backward": partial(mhc_pre_backward, clamp_min=-1, clamp_max=1),
    "npu_mhc_post": mhc_post,
    "npu_mhc_post_backward": mhc_post_backward,
}
CASES = {
    f"{name}, {layout}": partial(build, Layout(layout))
    for name, build in IN_BOTH_LAYOUTS.items()
    for layout in ("BSND", "TND")
} | {
    "npu_lightning_indexer, paged": paged_indexer,
    "lengths as DTensors": sharded_lengths,
    "dsa_indexer": dsa_indexer,
    "dsa_sparse_attention": dsa_attention,
    "dsa_sparse_attention_rescale": dsa_attention_with_sinks,
    "dsa_kl_loss": partial(dsa_kl_loss, 1),
    "dsa_kl_loss, cut row by row": partial(dsa_kl_loss, B),
    "the three dsa calls, a row on each rank": partial(v32_step, 2),
    "the three dsa calls, two rows on each rank": partial(v32_step, 4),
    "fused_chunk_kda": fused_chunk_kda,
    "fused_chunk_kda_p2p": fused_chunk_kda_p2p,
    "MindSpeed's loss": mindspeed_loss,
}


@pytest.mark.parametrize(("name", "mesh"), by_mesh(CASES))
def test_equals_one_rank(ranks, name, mesh):
    assert_as_one_rank(ranks, built(CASES, name), mesh)
