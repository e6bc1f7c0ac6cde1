"""An unsupported placement is an error that names it, on every rank and before any message."""

import re
from dataclasses import replace

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import tercet
from support.dtensor import mesh_of, spread
from tercet import KeyRanges, KeySet, Teacher
from tercet.compat import hyper_parallel as hp

W, S0, S1, S2, S3 = Replicate(), Shard(0), Shard(1), Shard(2), Shard(3)


class Maker:
    """Makes DTensors on up to two mesh dimensions. The second is replicated by default."""

    def __init__(self, mesh):
        self.mesh = mesh

    def __call__(self, shape, first=W, second=W, dtype=torch.float32):
        placed = [first, second][: self.mesh.ndim]
        if first.is_partial():
            return DTensor.from_local(torch.ones(shape), self.mesh, placed)
        return spread(torch.ones(shape, dtype=dtype), self.mesh, placed)

    def attention(self, **changed):
        arguments = {"q": self((2, 8, 2, 4), S1), "kv": self((2, 8, 4))}
        return tercet.sparse_attention(**arguments | changed)

    def loss(self, **changed):
        """Against a teacher whose heads are sharded, which a valid call sums over."""
        teacher = Teacher(self((8, 2, 4), S1), self((8, 4)), self((8, 2), S1))
        arguments = {"q": self((8, 2, 4)), "k": self((8, 4)), "weights": self((8, 2))}
        listed = {"target": teacher, "indices": self((8, 3), dtype=torch.int32)}
        return tercet.indexer_loss(**arguments | listed | changed)

    def dsa(self, **changed):
        """Both kinds of head are sharded, so that a valid call begins with a gather."""
        arguments = {"q": self((8, 2, 4), S1), "kv": self((8, 4)), "topk": 3}
        indexer = {"index_q": self((8, 2, 4), S1), "index_weights": self((8, 2), S1)}
        return tercet.dsa(**arguments | indexer | {"index_k": self((8, 4))} | changed)

    def kda(self, *placed, heads=(2, 2), **options):
        q, v = (self((2, 8, count, 4), *placed) for count in heads)
        return tercet.kda(q, q, v, v, self((2, 8, heads[1]), *placed), **options)

    def relay(self, tokens, **changed):
        x, beta = self((1, tokens, 2, 4), S1), self((1, tokens, 2), S1)
        arguments = {"a_log": self((2,)), "dt_bias": self((8,)), "prev_rank": 0, "next_rank": 0}
        places = {"cp_group": None, "cp_rank": self.mesh.get_local_rank(0), "cp_size": 2}
        return hp.fused_chunk_kda_p2p(x, x, x, x, beta, **arguments | places | changed)

    def mhc(self, function=tercet.mhc_pre, x=S1, phi=W):
        return function(self((2, 8, 4, 4), x), self((24, 16), phi), self((3,)), self((24,)))

    def indexer(self, query, key, weights=None, layout="BSND"):
        tokens = (2, 8) if layout == "BSND" else (16,)
        tensors = self((*tokens, 2, 4), *query), self((*tokens, 1, 4), *key)
        weights = self((*tokens, 2), *(weights or query))
        return hp.npu_lightning_indexer(*tensors, weights, 3, [0, 8], [0, 8], layout=layout)

    def one_row(self):
        """Newer PyTorch flattens a single batch row into a strided shard of one run."""
        query = self((16, 2, 4), _StridedShard(0, split_factor=1))
        others = self((16, 1, 4)), self((16, 2), S0)
        return hp.npu_lightning_indexer(query, *others, 3, [0, 16], [0, 16], layout="TND")

    def flattening(self, batch, *placed, indices=None):
        q = self((batch, 8, 2, 4), *placed)
        kv = self((batch, 8, 1, 4), *(p if p == S0 else W for p in placed))
        indices = self((batch * 8, 1, 3), S0, dtype=torch.int32) if indices is None else indices
        return hp.dsa_sparse_attention(q, kv, q, kv, indices, 1.0, [8], [8])


CASES = {
    "sparse_attention: q must be Replicate() or Shard(dim=0) (batch) or Shard(dim=1) (tokens) or "
    "Shard(dim=2) (heads) on mesh dimension 1, got Shard(dim=3)": lambda make: make.attention(
        q=make((2, 8, 2, 4), S1, S3)
    ),
    "q must be ... on mesh dimension 0, got Partial(sum)": lambda make: make.attention(
        q=make((2, 8, 2, 4), Partial())
    ),
    "q must be ... got _StridedShard(dim=1": lambda make: make.attention(
        q=make((2, 8, 2, 4), _StridedShard(1, split_factor=2))
    ),
    "sparse_attention: kv must be Replicate() on mesh dimension 0, where q is Shard(dim=1), "
    "got Shard(dim=1)": lambda make: make.attention(kv=make((2, 8, 4), S1)),
    "extra_keys.kv must be Replicate() ... got Partial(sum)": lambda make: make.attention(
        extra_keys=KeySet(make((2, 8, 4), Partial()))
    ),
    "indices must be Shard(dim=1) ... got Replicate()": lambda make: make.attention(
        indices=make((2, 8, 3), dtype=torch.int32)
    ),
    "kv must be a DTensor, as q is, got Tensor": lambda make: make.attention(
        kv=torch.ones(2, 8, 4)
    ),
    "q must be a DTensor, as kv is, got Tensor": lambda make: make.attention(
        q=torch.ones(2, 8, 2, 4)
    ),
    "q must have 3 or 4 dimensions, got [8, 4]": lambda make: make.attention(q=make((8, 4))),
    "kv must be on the mesh of q": lambda make: make.attention(
        kv=spread(torch.ones(2, 8, 4), mesh_of(torch.distributed.group.WORLD), [W])
    ),
    # A mask made for the shard alone would align its last query with the last key.
    "dimension 0 of ranges.start must match the 8 tokens of q, got [4]": lambda make: (
        make.attention(ranges=KeyRanges.causal(4, 8))
    ),
    "ranges.end must be Shard(dim=1) or Replicate() ... got Shard(dim=0)": lambda make: (
        make.attention(ranges=replace(KeyRanges.causal(8), end=make((2, 8), S0, dtype=torch.int32)))
    ),
    "q must leave none of its 4 shards without heads, got 3 heads": lambda make: make.attention(
        q=make((2, 8, 3, 4), S2, S2)
    ),
    "sparse_attention: ... 'window'": lambda make: make.attention(window=3),
    "indexer_loss: k must be Replicate() ... got Shard(dim=0)": lambda make: make.loss(
        k=make((8, 4), S0)
    ),
    "indexer_loss: target must be Replicate() ... got Partial(max)": lambda make: make.loss(
        target=make((8, 3), Partial("max"))
    ),
    "indexer_loss: reduction must be": lambda make: make.loss(reduction="max"),
    "dsa: sinks must be Shard(dim=0) ... got Replicate()": lambda make: make.dsa(sinks=make((2,))),
    "dsa: topk or indices must be given": lambda make: make.dsa(topk=None),
    "kda: dimension 2 of q and the 6 heads of g must both divide into 2 equal shards": (
        lambda make: make.kda(S2, heads=(3, 6))
    ),
    "kda: g must have whole tokens if there is an initial or a final state, "
    "got (Shard(dim=1), Replicate())": lambda make: make.kda(S1, output_final_state=True),
    "kda: g must have its tokens sharded on one mesh dimension": lambda make: make.kda(S1, S1),
    "kda: g must have a whole batch of one row if there are offsets": lambda make: make.kda(
        S0, offsets=[0, 8]
    ),
    "kda: gate must be": lambda make: make.kda(S1, gate="tanh"),
    "fused_chunk_kda_p2p: cp_rank and cp_size must be ... and 2, as query is (Shard(dim=1)": (
        lambda make: make.relay(8, cp_size=4)
    ),
    "cu_seqlens must come with one row in equal shards": lambda make: make.relay(
        7, cu_seqlens=[0, 7]
    ),
    "mhc_pre: x must be ... got Shard(dim=2)": lambda make: make.mhc(x=S2),
    "npu_mhc_pre_sinkhorn: x must be ... got Shard(dim=3)": lambda make: make.mhc(
        hp.npu_mhc_pre_sinkhorn, x=S3
    ),
    "npu_mhc_pre_sinkhorn: phi must be Replicate() ... got Shard(dim=0)": lambda make: make.mhc(
        hp.npu_mhc_pre_sinkhorn, phi=S0
    ),
    "npu_mhc_post: h_out must be Shard(dim=1) ... got Shard(dim=0)": lambda make: hp.npu_mhc_post(
        make((2, 8, 4, 4), S1), None, make((2, 8, 4), S0), make((2, 8, 4), S1)
    ),
    "npu_lightning_indexer: query must be Replicate() or Shard(dim=0) (batch) or Shard(dim=1) "
    "(tokens) on mesh dimension 0, got Shard(dim=2)": lambda make: make.indexer([S2], [W]),
    "key must be Replicate() ... got Shard(dim=1)": lambda make: make.indexer([S1], [S1]),
    "weights must be Shard(dim=1) ... got Partial(sum)": lambda make: make.indexer(
        [S1], [W], [Partial()]
    ),
    "query must be Replicate() or Shard(dim=0) (tokens) ... got Shard(dim=1)": lambda make: (
        make.indexer([S1], [W], layout="TND")
    ),
    "query must have its data-parallel mesh dimensions before its context-parallel ones": (
        lambda make: make.indexer([S0, S0], [W, S0], layout="TND")
    ),
    # Half of the flattened rows is one batch row, not half of each.
    "topk_indices must be _StridedShard(dim=0, sf=2) ... got Shard(dim=0)": lambda make: (
        make.flattening(2, S1)
    ),
    "dimension 0 of topk_indices must match the 16 queries of query_nope": lambda make: (
        make.flattening(2, S0, indices=make((15, 1, 3), S0, dtype=torch.int32))
    ),
    "query_nope must have a batch that divides into 2 equal shards": lambda make: make.flattening(
        3, S0
    ),
}


def messages_sent(mesh):
    return [group._get_sequence_number_for_group() for group in mesh.get_all_groups()]


def error_of(group, message):
    mesh = mesh_of(group, 2)
    mesh_of(group)
    before = messages_sent(mesh)
    with pytest.raises(
        TypeError if "a DTensor" in message or "'window'" in message else ValueError
    ) as caught:
        CASES[message](Maker(mesh))
    return str(caught.value), messages_sent(mesh) == before


@pytest.mark.parametrize("message", CASES)
def test_is_refused_in_silence(ranks, message):
    for error, silent in ranks.run(error_of, message, on=4):
        assert re.search(".*".join(map(re.escape, message.split(" ... "))), error), error
        assert silent


def error_of_a_shape(group, name, argument):
    make = Maker(mesh_of(group))
    before = messages_sent(make.mesh)
    with pytest.raises(ValueError, match=rf"{argument} must be float32 \[8, 4\], got .* \[8, 5\]"):
        getattr(make, name)(**{argument: make((8, 5))})
    return messages_sent(make.mesh) == before


@pytest.mark.parametrize(("name", "argument"), [("loss", "k"), ("dsa", "kv")])
def test_the_kernels_checks_come_before_any_message(ranks, name, argument):
    assert ranks.run(error_of_a_shape, name, argument, on=2) == [True, True]


def sends(group, name):
    mesh = mesh_of(group, 2)
    before = messages_sent(mesh)
    getattr(Maker(mesh), name)()
    return messages_sent(mesh) != before


@pytest.mark.parametrize(
    ("name", "expected"),
    [("attention", False), ("mhc", False), ("one_row", False), ("loss", True), ("dsa", True)],
)
def test_only_sharded_heads_of_a_target_or_an_indexer_send(ranks, name, expected):
    assert ranks.run(sends, name, on=4) == [expected] * 4
