"""hyper-parallel's sparse attention: the ``dsa_*`` pair of DeepSeek-V3.2, and V4's ``npu_*`` pair.

Every entry point also takes fp32. Dead slots may stand anywhere in a list, whose order is free.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tercet.compat.hyper_parallel._function import DFunction
from tercet.compat.hyper_parallel._layout import (
    BAND,
    CAUSAL,
    FULL,
    Queries,
    actual_seq,
    check_backend,
    check_mode,
    cu_seq_lens,
    flattened,
)
from tercet.ops._common import check_tensor
from tercet.ops._distribute import distributable
from tercet.ops.key_ranges import Counts
from tercet.ops.sink_attention import shard_seed, sink_attention
from tercet.ops.sparse_attention import KeySet, sparse_attention, sparse_attention_backward


@distributable
def dsa_sparse_attention(
    query_nope: Tensor,
    compressed_kv: Tensor,
    query_rope: Tensor,
    key_rope: Tensor,
    topk_indices: Tensor,
    scale: float,
    actual_seq_qlen: Counts,
    actual_seq_kvlen: Counts,
    *,
    backend: str = "cann",
) -> tuple[Tensor, Tensor, Tensor]:
    """Causal attention over each query's picks; natively :func:`tercet.sparse_attention`.

    Args:
        query_nope, query_rope: ``[B, S1, N, Dv]`` and ``[B, S1, N, Dr]``; ``Dr`` may be 0.
        compressed_kv, key_rope: ``[B, S2, 1, Dv]`` and ``[B, S2, 1, Dr]``.
        topk_indices: int32 ``[B * S1, 1, K]``, counting from the first key of a query's document.
        actual_seq_qlen, actual_seq_kvlen: The documents' ends, counted through the whole batch.
        backend: ``"cann"`` or ``"omni"``, to the same effect.

    Returns:
        ``output`` ``[B, S1, N, Dv + Dr]``, whose last ``Dr`` channels are zero, and the fp32
        ``softmax_max`` and ``softmax_sum`` ``[1, B * S1, N]``, which are 0 for a row without keys.
    """
    operator = "dsa_sparse_attention"
    check_backend(operator, backend)
    tensors = query_nope, compressed_kv, query_rope, key_rope, topk_indices
    return _attend_to_picks(operator, *tensors, scale, actual_seq_qlen, actual_seq_kvlen)


@distributable
def dsa_sparse_attention_rescale(
    query_nope: Tensor,
    compressed_kv: Tensor,
    query_rope: Tensor,
    key_rope: Tensor,
    sink_key: Tensor,
    sink_value: Tensor,
    topk_indices: Tensor,
    batch_size: int,
    sequence_length: int,
    num_heads: int,
    scale: float,
    keep_prob: float,
    actual_seq_qlen: Counts,
    actual_seq_kvlen: Counts,
) -> tuple[Tensor, Tensor, Tensor]:
    """:func:`dsa_sparse_attention` with parameter sinks; natively :func:`tercet.sink_attention`.

    The two statistics leave out the sinks. Unlike in hyper-parallel, padding rows give 0, the
    backward replays the forward's dropout, and the gradients are right whatever the last ``Dr``
    channels of ``sink_value`` hold.

    Args:
        sink_key, sink_value: ``[B, M, Ns, Dv + Dr]``, where ``Ns`` divides ``N``.
        batch_size, sequence_length, num_heads: ``B``, ``S1`` and ``N``.
        keep_prob: In (0, 1]. Dropout applies to the sinks whenever it is below 1.
    """
    operator = "dsa_sparse_attention_rescale"
    check_query_sizes(query_nope, batch_size, sequence_length, num_heads)
    tensors = query_nope, compressed_kv, query_rope, key_rope, topk_indices
    lengths = actual_seq_qlen, actual_seq_kvlen
    return _attend_to_picks(operator, *tensors, scale, *lengths, (sink_key, sink_value), keep_prob)


def check_query_sizes(
    query_nope: Tensor, batch_size: int, sequence_length: int, num_heads: int
) -> None:
    operator = "dsa_sparse_attention_rescale"
    check_tensor(operator, "query_nope", query_nope)
    if query_nope.shape[:-1] != (batch_size, sequence_length, num_heads):
        raise ValueError(
            f"{operator}: query_nope must be [batch_size, sequence_length, num_heads, Dv] = "
            f"[{batch_size}, {sequence_length}, {num_heads}, Dv], got {list(query_nope.shape)}"
        )


def _attend_to_picks(
    operator: str,
    query_nope: Tensor,
    compressed_kv: Tensor,
    query_rope: Tensor,
    key_rope: Tensor,
    topk_indices: Tensor,
    scale: float,
    actual_seq_qlen: Counts,
    actual_seq_kvlen: Counts,
    sinks: tuple[Tensor, Tensor] | None = None,
    keep_prob: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    q = flattened(operator, "query_nope", query_nope)
    q_rope = flattened(operator, "query_rope", query_rope)
    queries = Queries.of(operator, "TND", q, actual_seq("actual_seq_qlen", actual_seq_qlen))
    kv = queries.without_head("compressed_kv", flattened(operator, "compressed_kv", compressed_kv))
    k_rope = queries.without_head("key_rope", flattened(operator, "key_rope", key_rope))
    mask = queries.mask(kv.shape[0], actual_seq("actual_seq_kvlen", actual_seq_kvlen))

    batch, width = query_nope.shape[0], q.shape[-1] + q_rope.shape[-1]
    for name, sink in zip(("sink_key", "sink_value"), sinks or (), strict=False):
        check_tensor(operator, name, sink)
        if sink.dim() != 4 or sink.shape[0] != batch or sink.shape[-1] != width:
            raise ValueError(
                f"{operator}: {name} must be [{batch}, M, Ns, {width}], got {list(sink.shape)}"
            )
    # An empty set of sinks still widens the output, which spares a padded copy.
    sink_keys, sink_values = sinks or (q.new_empty(0, 1, width),) * 2
    seed = None
    if queries.shard is not None and keep_prob < 1:
        seed = shard_seed(None, queries.shard.origin, q.device)
    out, _, lse, top = sink_attention(
        q,
        kv,
        mask.native_indices("topk_indices", topk_indices),
        mask.ranges,
        sink_keys=sink_keys,
        sink_values=sink_values,
        q_rope=q_rope,
        k_rope=k_rope,
        scale=scale,
        keep_prob=keep_prob,
        seed=seed,
        live=queries.used() if sinks else None,
        return_max=True,
    )
    assert top is not None
    top = top.masked_fill(top == -torch.inf, 0)
    return out.unflatten(0, query_nope.shape[:2]), top[None], (lse - top).exp()[None]


@dataclass(frozen=True, eq=False)
class _Part:
    """The arguments that describe one of V4's two key tensors."""

    prefix: str
    kv: Tensor | None
    indices: Tensor | None
    topk_length: Tensor | None
    offsets: Counts | None
    seqused: Counts | None
    mode: int
    band: tuple[int, int] = (-1, -1)
    ratio: int = 1
    residual: Counts | None = None

    def key_set(self, queries: Queries) -> KeySet | None:
        operator, prefix = queries.operator, self.prefix
        modes = (FULL, CAUSAL, BAND) if prefix == "ori" else (FULL, CAUSAL)
        if self.indices is None and self.topk_length is not None:
            raise ValueError(
                f"{operator}: {prefix}_topk_length must come with {prefix}_sparse_indices, got None"
            )
        if self.kv is None:
            if self.indices is not None:
                raise ValueError(
                    f"{operator}: {prefix}_sparse_indices must come with {prefix}_kv, got None"
                )
            return None
        check_mode(operator, f"{prefix}_mask_mode", self.mode, modes)
        kv = queries.without_head(f"{prefix}_kv", self.kv)
        mask = queries.mask(
            kv.shape[-2],
            cu_seq_lens(f"cu_seq_lens_{prefix}_kv", self.offsets),
            mode=self.mode,
            seqused=queries.per_document(f"seqused_{prefix}_kv", self.seqused),
            ratio=self.ratio,
            residual=queries.per_document("cmp_residual_kv", self.residual),
            band=self.band,
        )
        if self.indices is None:
            return KeySet(kv, None, mask.ranges)
        indices = mask.native_indices(f"{prefix}_sparse_indices", self.indices, self.topk_length)
        return KeySet(kv, indices, mask.ranges)


def _key_sets(queries: Queries, ori: _Part, cmp: _Part) -> tuple[KeySet, KeySet | None]:
    """The key sets that are present, in order."""
    first, second = ori.key_set(queries), cmp.key_set(queries)
    if first is not None:
        return first, second
    if second is None:
        raise ValueError(f"{queries.operator}: ori_kv or cmp_kv must be given, got neither")
    return second, None


@distributable
def npu_sparse_flash_mla(
    query: Tensor,
    *,
    ori_kv: Tensor | None = None,
    cmp_kv: Tensor | None = None,
    cmp_sparse_indices: Tensor | None = None,
    cu_seq_lens_q: Counts | None = None,
    cu_seq_lens_ori_kv: Counts | None = None,
    cu_seq_lens_cmp_kv: Counts | None = None,
    seqused_q: Counts | None = None,
    seqused_ori_kv: Counts | None = None,
    seqused_cmp_kv: Counts | None = None,
    cmp_residual_kv: Counts | None = None,
    sinks: Tensor | None = None,
    softmax_scale: float = 1.0,
    cmp_ratio: int = 1,
    ori_mask_mode: int = BAND,
    cmp_mask_mode: int = CAUSAL,
    ori_win_left: int = 127,
    ori_win_right: int = 0,
    layout: str = "BSND",
    return_softmax_lse: bool = False,
    ori_sparse_indices: Tensor | None = None,
    ori_topk_length: Tensor | None = None,
    cmp_topk_length: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """V4's attention over a window and compressed keys; natively :func:`tercet.sparse_attention`.

    Unlike in hyper-parallel, indices are used at any ``cmp_ratio``, ``seqused_*`` apply in both
    layouts and both passes, either key tensor may be absent, and the last three arguments exist.

    Args:
        query: ``[B, S1, N, D]`` in layout ``"BSND"``, or ``[T1, N, D]`` in ``"TND"``, which needs
            the ``cu_seq_lens_*`` of each tensor that is present.
        ori_kv, cmp_kv: ``[B, S, 1, D]`` or ``[T, 1, D]``. A row is both key and value.
        ori_sparse_indices, cmp_sparse_indices: int32 ``[B, S1, 1, K]`` or ``[T1, 1, K]``, counting
            from the document's first key. None takes all visible keys.
        ori_topk_length, cmp_topk_length: int32 ``[B, S1, 1]`` or ``[T1, 1]``: the slots in use.
        seqused_q, seqused_ori_kv, seqused_cmp_kv: ``[B]``: each document's leading rows in use.
        cmp_residual_kv: ``[B]``: the tokens left over by compression. By default the queries that
            the compressed keys do not cover, up to ``cmp_ratio - 1``.
        sinks: fp32 ``[N]`` logits without a value.
        ori_mask_mode, cmp_mask_mode: 0 shows all keys and 3 is causal. For ``ori_kv``, 4 is the
            band from ``ori_win_left`` to ``ori_win_right``, where -1 removes a limit.

    Returns:
        ``attention_out``, shaped like ``query``, and if asked the fp32 ``softmax_lse``
        ``[B, 1, S1, N]`` or ``[1, T1, N]``. For a row without keys that is the sink, or -inf.
    """
    bounds = cu_seq_lens("cu_seq_lens_q", cu_seq_lens_q)
    queries = Queries.of("npu_sparse_flash_mla", layout, query, bounds, seqused_q)
    ori = ori_kv, ori_sparse_indices, ori_topk_length, cu_seq_lens_ori_kv, seqused_ori_kv
    cmp = cmp_kv, cmp_sparse_indices, cmp_topk_length, cu_seq_lens_cmp_kv, seqused_cmp_kv
    keys, extra_keys = _key_sets(
        queries,
        _Part("ori", *ori, ori_mask_mode, band=(ori_win_left, ori_win_right)),
        _Part("cmp", *cmp, cmp_mask_mode, ratio=cmp_ratio, residual=cmp_residual_kv),
    )
    out, lse = sparse_attention(
        query,
        keys.kv,
        keys.indices,
        keys.ranges,
        scale=softmax_scale,
        extra_keys=extra_keys,
        sinks=sinks,
    )
    return (out, lse.unsqueeze(-3)) if return_softmax_lse else out


@distributable
def npu_sparse_flash_mla_grad(
    query: Tensor,
    dout: Tensor,
    attn_out: Tensor,
    softmax_lse: Tensor,
    *,
    ori_kv: Tensor | None = None,
    cmp_kv: Tensor | None = None,
    ori_sparse_indices: Tensor | None = None,
    cmp_sparse_indices: Tensor | None = None,
    cu_seq_lens_q: Counts | None = None,
    cu_seq_lens_ori_kv: Counts | None = None,
    cu_seq_lens_cmp_kv: Counts | None = None,
    seqused_q: Counts | None = None,
    seqused_ori_kv: Counts | None = None,
    seqused_cmp_kv: Counts | None = None,
    cmp_residual_kv: Counts | None = None,
    ori_topk_length: Tensor | None = None,
    cmp_topk_length: Tensor | None = None,
    sinks: Tensor | None = None,
    softmax_scale: float = 1.0,
    cmp_ratio: int = 1,
    ori_mask_mode: int = BAND,
    cmp_mask_mode: int = CAUSAL,
    ori_win_left: int = 127,
    ori_win_right: int = 0,
    layout: str = "BSND",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The backward of :func:`npu_sparse_flash_mla`, which builds no graph.

    Natively :func:`tercet.sparse_attention_backward`.

    Returns:
        ``d_query``, ``d_ori_kv``, ``d_cmp_kv``, ``d_sinks``, ``ori_softmax_l1_norm`` and
        ``cmp_softmax_l1_norm``; one whose input is absent has shape ``[0]``. The last two are fp32
        and shaped like their indices: each slot's probability, averaged over the heads.
    """
    bounds = cu_seq_lens("cu_seq_lens_q", cu_seq_lens_q)
    queries = Queries.of("npu_sparse_flash_mla_grad", layout, query, bounds, seqused_q)
    ori = ori_kv, ori_sparse_indices, ori_topk_length, cu_seq_lens_ori_kv, seqused_ori_kv
    cmp = cmp_kv, cmp_sparse_indices, cmp_topk_length, cu_seq_lens_cmp_kv, seqused_cmp_kv
    keys, extra_keys = _key_sets(
        queries,
        _Part("ori", *ori, ori_mask_mode, band=(ori_win_left, ori_win_right)),
        _Part("cmp", *cmp, cmp_mask_mode, ratio=cmp_ratio, residual=cmp_residual_kv),
    )
    results = sparse_attention_backward(
        dout,
        attn_out,
        queries.native_statistic("softmax_lse", softmax_lse),
        query,
        keys.kv,
        keys.indices,
        keys.ranges,
        scale=softmax_scale,
        extra_keys=extra_keys,
        sinks=sinks,
        return_probabilities=True,
    )

    def by_part(first: Tensor | None, second: Tensor | None, dtype: torch.dtype) -> list[Tensor]:
        parts = (first, second) if ori_kv is not None else (None, first)
        return [query.new_empty(0, dtype=dtype) if x is None else x.unsqueeze(-2) for x in parts]

    d_ori_kv, d_cmp_kv = by_part(results.d_kv, results.d_extra_kv, query.dtype)
    ori_norm, cmp_norm = by_part(results.probabilities, results.extra_probabilities, torch.float32)
    d_sinks = query.new_empty(0, dtype=torch.float32)
    if sinks is not None and results.d_sinks is not None:
        d_sinks = results.d_sinks.to(sinks.dtype)
    return results.d_q, d_ori_kv, d_cmp_kv, d_sinks, ori_norm, cmp_norm


def _by_position(
    query: Tensor,
    ori_kv: Tensor | None,
    cmp_kv: Tensor | None,
    cu_seq_lens_q: Counts | None,
    cu_seq_lens_ori_kv: Counts | None,
    cu_seq_lens_cmp_kv: Counts | None,
    ori_sparse_indices: Tensor | None,
    cmp_sparse_indices: Tensor | None,
    sinks: Tensor | None,
    softmax_scale: float,
    cmp_ratio: int,
    ori_mask_mode: int,
    cmp_mask_mode: int,
    ori_win_left: int,
    ori_win_right: int,
    layout_q: str,
    layout_kv: str,
    cmp_residual_kv: Counts | None = None,
    seqused_ori_kv: Counts | None = None,
    seqused_cmp_kv: Counts | None = None,
    seqused_q: Counts | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    if layout_kv != layout_q:
        raise ValueError(
            f"npu_sparse_flash_mla: layout_kv must be layout_q, {layout_q!r}, got {layout_kv!r}"
        )
    return npu_sparse_flash_mla(
        query,
        ori_kv=ori_kv,
        cmp_kv=cmp_kv,
        ori_sparse_indices=ori_sparse_indices,
        cmp_sparse_indices=cmp_sparse_indices,
        cu_seq_lens_q=cu_seq_lens_q,
        cu_seq_lens_ori_kv=cu_seq_lens_ori_kv,
        cu_seq_lens_cmp_kv=cu_seq_lens_cmp_kv,
        seqused_q=seqused_q,
        seqused_ori_kv=seqused_ori_kv,
        seqused_cmp_kv=seqused_cmp_kv,
        cmp_residual_kv=cmp_residual_kv,
        sinks=sinks,
        softmax_scale=softmax_scale,
        cmp_ratio=cmp_ratio,
        ori_mask_mode=ori_mask_mode,
        cmp_mask_mode=cmp_mask_mode,
        ori_win_left=ori_win_left,
        ori_win_right=ori_win_right,
        layout=layout_q,
        return_softmax_lse=True,
    )


class NpuSparseFlashMlaDFunction(DFunction, function=_by_position):
    """:func:`npu_sparse_flash_mla` with arguments by position. It always returns both results."""

    _op_name = "npu_sparse_flash_mla"
