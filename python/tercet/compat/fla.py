"""The Kimi Delta Attention of flash-linear-attention (FLA) 0.5.2 to 0.6.2, with its signatures."""

import math
import warnings
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tercet.ops._common import check_optional, check_tensor
from tercet.ops._kda_inputs import op_inputs
from tercet.ops.kda import kda
from tercet.ops.kda_step import kda_step
from tercet.ops.kda_summary import kda_summary
from tercet.ops.key_ranges import as_offsets
from tercet.parallel._kda_exchange import Relay
from tercet.parallel._kda_shard import run_shard
from tercet.parallel._kda_stretches import Stretch, cut_tokens
from tercet.parallel._sequence import ShardedSequence

__all__ = ["FLACPContext", "build_cp_context", "chunk_kda", "fused_recurrent_kda"]

_TOKENS = "q", "k", "v", "g", "beta"


@dataclass(frozen=True)
class FLACPContext:
    """One rank's share of packed documents, from :func:`build_cp_context`.

    Attributes:
        cu_seqlens, cu_seqlens_cpu: The int32 offsets within this shard, without empty documents.
        is_first_rank, is_last_rank: Whether no document crosses the shard's start, or its end.
        pre_num_ranks, post_num_ranks: How many other ranks hold its first and its last document,
            before and after it.
        pre_num_conv_tokens: The tokens of its first document on earlier ranks.
        sequence: The same shard as :mod:`tercet.parallel` takes it.
    """

    group: ProcessGroup
    cu_seqlens: Tensor
    cu_seqlens_cpu: Tensor
    is_last_rank: bool
    pre_num_ranks: int
    is_first_rank: bool
    post_num_ranks: int
    conv1d_kernel_size: int | None
    pre_num_conv_tokens: int
    sequence: ShardedSequence

    @property
    def num_seqs(self) -> int:
        return len(self.cu_seqlens) - 1

    @property
    def is_cp_enabled(self) -> bool:
        return True

    def copy_for_backward(self) -> "FLACPContext":
        return replace(
            self, cu_seqlens=self.cu_seqlens.clone(), cu_seqlens_cpu=self.cu_seqlens_cpu.clone()
        )


def build_cp_context(
    cu_seqlens: Tensor,
    group: ProcessGroup,
    conv1d_kernel_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> FLACPContext:
    """Cuts the documents of a whole sequence into equal contiguous shards. It sends nothing.

    ``cu_seqlens`` is read on the host, unless ``cu_seqlens_cpu`` is given.
    """
    operator = "build_cp_context"
    check_tensor(operator, "cu_seqlens", cu_seqlens)
    given = cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu
    offsets = as_offsets(operator, "cu_seqlens", given, "cpu")
    sequence = ShardedSequence(int(offsets[-1]), group, offsets=offsets)
    if sequence.length == 0 or sequence.length % sequence.size:
        raise ValueError(
            f"{operator}: cu_seqlens must end with a positive multiple of the {sequence.size} "
            f"ranks, got {sequence.length}"
        )
    pieces, local = sequence.pieces(), sequence.local_offsets()
    before, after = pieces[0].before, pieces[-1].after
    return FLACPContext(
        group=group,
        cu_seqlens=as_offsets(operator, "cu_seqlens", local, cu_seqlens.device),
        cu_seqlens_cpu=as_offsets(operator, "cu_seqlens", local, "cpu"),
        is_last_rank=after == 0,
        pre_num_ranks=math.ceil(before / sequence.local_length),
        is_first_rank=before == 0,
        post_num_ranks=math.ceil(after / sequence.local_length),
        conv1d_kernel_size=conv1d_kernel_size,
        pre_num_conv_tokens=before,
        sequence=sequence,
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: FLACPContext | None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """:func:`tercet.kda` on batched input. Unknown keywords are ignored.

    Args:
        use_gate_in_kernel: Activates ``g`` with the keywords ``A_log`` and ``dt_bias``. The gate is
            bounded if ``lower_bound`` is given, and softplus otherwise.
        safe_gate: Does not change the result.
        disable_recompute: Passes ``recompute=False``. It has no effect with ``cp_context``.
        return_intermediate_states: Without gradients, also returns the state that enters each chunk
            of ``chunk_size`` tokens (a keyword: 32 or 64), as ``[B, chunks, HV, K, V]`` in the type
            of ``k``. This reads ``cu_seqlens`` on the host, unless ``cu_seqlens_cpu`` is given.
        state_v_first: Whether states are ``[V, K]``. Such results are transposed views.
        cp_context: Makes the inputs this rank's shard, and replaces ``cu_seqlens``. No state can
            then be given or returned.
        use_graph: Refuses the two options that read lengths on the host, ``cp_context`` and
            ``return_intermediate_states``. Any other call can be captured with or without it.
        max_num_seqs: Does not change the result.

    Returns:
        The output in the type of ``q``, and the fp32 final state or None.
    """
    if use_graph and (cp_context is not None or return_intermediate_states):
        raise ValueError(
            "chunk_kda: use_graph must not come with cp_context or return_intermediate_states"
        )
    if cp_context is not None:
        states = initial_state is not None or output_final_state or return_intermediate_states
        _check_context(cp_context, states)
        cu_seqlens = None
    state_v_first = _values_first("chunk_kda", state_v_first, kwargs)
    inputs = _inputs("chunk_kda", (q, k, v, g, beta), initial_state, cu_seqlens)
    if initial_state is not None and initial_state.dtype != torch.float32:
        raise ValueError(f"chunk_kda: initial_state must be float32, got {initial_state.dtype}")
    chunk_size = kwargs.get("chunk_size", 64)
    if chunk_size not in (32, 64):
        raise ValueError(f"chunk_kda: chunk_size must be 32 or 64, got {chunk_size}")
    if safe_gate and use_gate_in_kernel and (lower_bound is None or not -5 <= lower_bound < 0):
        raise ValueError(
            f"chunk_kda: lower_bound must be in [-5, 0) with safe_gate, got {lower_bound}"
        )
    if return_intermediate_states and (disable_recompute or torch.is_grad_enabled()):
        raise ValueError(
            "chunk_kda: return_intermediate_states must come with torch.no_grad() "
            "and without disable_recompute"
        )
    inputs |= {"scale": scale, "normalize": use_qk_l2norm_in_kernel}
    inputs["beta_limit"] = _beta_limit("chunk_kda", use_beta_sigmoid_in_kernel, allow_neg_eigval)
    if use_gate_in_kernel:
        inputs |= _gate("chunk_kda", kwargs.get("A_log"), kwargs.get("dt_bias"), lower_bound)
    if cp_context is not None:
        return _context_parallel(inputs, cp_context).to(q.dtype), None

    state = _oriented(initial_state, state_v_first)
    out, final_state = kda(
        **inputs,
        offsets=cu_seqlens,
        initial_state=state,
        output_final_state=output_final_state,
        recompute=not disable_recompute,
    )
    results = out.to(q.dtype), _oriented(final_state, state_v_first)
    if not return_intermediate_states:
        return results
    offsets = cu_seqlens if cu_seqlens is None or cu_seqlens_cpu is None else cu_seqlens_cpu
    entering = _entering_states(inputs, state, offsets, chunk_size)
    return *results, _oriented(entering.to(k.dtype), state_v_first)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As :func:`chunk_kda`, but the output has the type of ``v``. It has gradients too.

    Batch rows of one token with an ``initial_state`` take :func:`tercet.kda_step`.
    """
    operator = "fused_recurrent_kda"
    state_v_first = _values_first(operator, state_v_first, kwargs)
    inputs = _inputs(operator, (q, k, v, g, beta), initial_state, cu_seqlens)
    inputs |= {"scale": scale, "normalize": use_qk_l2norm_in_kernel}
    inputs["beta_limit"] = _beta_limit(operator, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    if use_gate_in_kernel:
        inputs |= _gate(operator, A_log, dt_bias, lower_bound)

    state = _oriented(initial_state, state_v_first)
    if state is not None and cu_seqlens is None and q.shape[1] == 1:
        token = {name: inputs[name].squeeze(1) for name in _TOKENS}
        out, state = kda_step(**inputs | token, state=state.float())
        out = out.unsqueeze(1)
    else:
        out, state = kda(
            **inputs, offsets=cu_seqlens, initial_state=state, output_final_state=output_final_state
        )
    return out.to(v.dtype), _oriented(state, state_v_first) if output_final_state else None


def _context_parallel(inputs: dict[str, Any], context: FLACPContext) -> Tensor:
    """Reads only fields that FLA's own contexts have too."""
    local = getattr(context, "cu_seqlens_cpu", None)
    offsets = (context.cu_seqlens if local is None else local).tolist()
    q, k, v, g, beta = tokens = [inputs.pop(name) for name in _TOKENS]
    length = offsets[-1]
    for name, x in zip(_TOKENS, tokens, strict=True):
        if x.shape[:2] != (1, length):
            raise ValueError(
                f"chunk_kda: {name} must have the {length} tokens of cp_context's shard in one "
                f"row, got {list(x.shape)}"
            )
    no_gate: dict[str, Any] = {"gate": None, "lower_bound": -5.0, "a_log": None, "dt_bias": None}
    arguments = op_inputs("chunk_kda", (q, k, v, g, beta), None, **no_gate | inputs)
    return run_shard(arguments, _stretches(context, offsets), partial(Relay, context.group), None)


def _stretches(context: Any, offsets: list[int]) -> list[Stretch]:
    """Cuts a shard, whose documents have these offsets, where states cross to other ranks."""
    rank = dist.get_rank(context.group)
    layout = getattr(context, "layout", "contiguous")
    if layout == "contiguous":
        return _cut(offsets, context.is_first_rank, context.is_last_rank, rank - 1, rank + 1)
    if layout != "zigzag":
        raise ValueError(f"chunk_kda: cp_context must be contiguous or zigzag, got {layout!r}")
    # Tokens run up the ranks through their front halves, and down again through the back ones.
    middle, first, last = context.front_num_seqs, context.is_first_by_part, context.is_last_by_part
    front, back = offsets[: middle + 1], offsets[middle:]
    if rank == dist.get_world_size(context.group) - 1:  # its halves adjoin
        joined = offsets if last[0] else front[:-1] + back[1:]
        return _cut(joined, first[0], last[1], rank - 1, rank - 1)
    rising = _cut(front, first[0], last[0], rank - 1, rank + 1)
    return rising + _cut(back, first[1], last[1], rank + 1, rank - 1)


def _cut(offsets: list[int], first: bool, last: bool, before: int, after: int) -> list[Stretch]:
    """Unless these rows are its first, or its last, a document ends somewhere beyond their edge."""
    start, *inner, stop = offsets
    bounds = [start - (not first), *inner, stop + (not last)]
    return cut_tokens(range(start, stop), bounds, before, after, row=start)


def _check_context(context: object, states: bool) -> None:
    fields = "group", "cu_seqlens", "is_first_rank", "is_last_rank"
    if not all(hasattr(context, field) for field in fields):
        kind = type(context).__name__
        raise TypeError(f"chunk_kda: cp_context must come from build_cp_context, got {kind}")
    if states:
        raise ValueError(
            "chunk_kda: cp_context must not come with initial_state, output_final_state or "
            "return_intermediate_states"
        )


def _values_first(operator: str, state_v_first: bool, kwargs: dict[str, Any]) -> bool:
    if "transpose_state_layout" not in kwargs:
        return state_v_first
    if state_v_first:
        raise ValueError(f"{operator}: state_v_first must not come with transpose_state_layout")
    message = f"{operator}: transpose_state_layout is the old name of state_v_first"
    warnings.warn(message, DeprecationWarning, stacklevel=3)
    return bool(kwargs["transpose_state_layout"])


def _oriented(state: Tensor | None, values_first: bool) -> Tensor | None:
    return state.mT if values_first and state is not None else state


def _inputs(
    operator: str, tokens: tuple[Tensor, ...], state: Tensor | None, cu_seqlens: Tensor | None
) -> dict[str, Any]:
    """The five tensors by name, with q, k and v in one type."""
    inputs = dict(zip(_TOKENS, tokens, strict=True))
    for name, tensor in inputs.items():
        check_tensor(operator, name, tensor)
    check_optional(operator, "initial_state", state)
    q, k, v = tokens[:3]
    for name, given in (("q", q), ("initial_state", state)):
        if given is not None and given.dim() != 4:
            raise ValueError(f"{operator}: {name} must have 4 dimensions, got {list(given.shape)}")
    if cu_seqlens is not None:
        if q.shape[0] != 1:
            raise ValueError(
                f"{operator}: cu_seqlens must come with a batch of 1, got {q.shape[0]}"
            )
        if state is not None and state.shape[0] != len(cu_seqlens) - 1:
            raise ValueError(
                f"{operator}: initial_state must have a state for each of {len(cu_seqlens) - 1} "
                f"sequences, got {state.shape[0]}"
            )
    if q.dtype == k.dtype == v.dtype:
        return inputs
    return inputs | {"q": q.float(), "k": k.float(), "v": v.float()}


def _beta_limit(operator: str, sigmoid: bool, allow_neg_eigval: bool) -> float | None:
    if allow_neg_eigval and not sigmoid:
        raise ValueError(f"{operator}: allow_neg_eigval must come with use_beta_sigmoid_in_kernel")
    return (2.0 if allow_neg_eigval else 1.0) if sigmoid else None


def _gate(
    operator: str, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> dict[str, Any]:
    check_optional(operator, "A_log", a_log)
    check_optional(operator, "dt_bias", dt_bias)
    parameters = {
        "a_log": None if a_log is None else a_log.flatten(),
        "dt_bias": None if dt_bias is None else dt_bias.flatten(),
    }
    if lower_bound is not None:
        return {"gate": "bounded", "lower_bound": lower_bound, **parameters}
    return {"gate": "softplus", **parameters}


def _entering_states(
    inputs: dict[str, Any], initial: Tensor | None, offsets: Tensor | None, chunk_size: int
) -> Tensor:
    """Summarises every chunk as a document of its own, then applies the summaries in turn."""
    batch, length = inputs["k"].shape[:2]
    bounds = [row * length for row in range(batch + 1)] if offsets is None else offsets.tolist()
    documents = [range(start, end, chunk_size) for start, end in pairwise(bounds)]
    chunk_offsets = [*(start for starts in documents for start in starts), bounds[-1]]
    packed = {name: inputs[name].flatten(0, 1) for name in _TOKENS}
    added, transition, _ = kda_summary(**inputs | packed, offsets=chunk_offsets)
    assert added is not None
    assert transition is not None
    entering, first = torch.empty_like(added), 0
    for document, starts in enumerate(documents):
        state = added.new_zeros(added.shape[1:]) if initial is None else initial[document]
        for chunk in range(first, first + len(starts)):
            entering[chunk] = state
            with torch.autocast(state.device.type, enabled=False):
                state = torch.baddbmm(added[chunk], transition[chunk], state)
        first += len(starts)
    return torch.unflatten(entering, 0, (batch, first // max(batch, 1)))
