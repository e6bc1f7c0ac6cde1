"""hyper-parallel's Kimi Delta Attention."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tercet.ops._common import check_tensor
from tercet.ops._distribute import distributable
from tercet.ops._kda_inputs import op_inputs
from tercet.ops.kda import kda
from tercet.ops.key_ranges import as_offsets
from tercet.parallel._kda_boundary import Boundary, check_boundary
from tercet.parallel._kda_exchange import Relay, Route, ThroughBoundary
from tercet.parallel._kda_shard import run_shard
from tercet.parallel._kda_stretches import Stretch, cut_tokens

_P2P = "fused_chunk_kda_p2p"
_TYPES = [torch.bfloat16, torch.float16, torch.float32]


@distributable
def fused_chunk_kda(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gate: Tensor,
    beta: Tensor,
    *,
    a_log: Tensor,
    dt_bias: Tensor,
    scale: float | None = None,
    lower_bound: float = -5.0,
    chunk_size: int = 64,
    safe_gate: bool = True,
    cu_seqlens: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """:func:`tercet.kda` from a zero state, with the L2 norm, the bounded gate and beta's sigmoid.

    Args:
        query, key: ``[B, T, H, K]``.
        value, gate, beta: ``[B, T, HV, V]``, ``[B, T, HV, K]`` and ``[B, T, HV]``.
        a_log, dt_bias: fp32, with ``HV`` and ``HV * K`` elements in any shape.
        lower_bound: At least -5, and below 0.
        chunk_size, safe_gate: These do not change the result.
        cu_seqlens: The offsets of packed documents, for ``B = 1``.

    Returns:
        The output, with the shape and type of ``value``.
    """
    tensors = {"query": query, "key": key, "value": value, "gate": gate, "beta": beta}
    _check(
        "fused_chunk_kda", tensors | {"a_log": a_log, "dt_bias": dt_bias}, lower_bound, chunk_size
    )
    out, _ = kda(
        query,
        key,
        value,
        gate,
        beta,
        offsets=cu_seqlens,
        scale=scale,
        normalize=True,
        gate="bounded",
        lower_bound=lower_bound,
        a_log=a_log.flatten(),
        dt_bias=dt_bias.flatten(),
        beta_limit=1.0,
    )
    return out.to(value.dtype)


@distributable
def fused_chunk_kda_p2p(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gate: Tensor,
    beta: Tensor,
    *,
    a_log: Tensor,
    dt_bias: Tensor,
    cp_group: ProcessGroup | None,
    prev_rank: int | None,
    next_rank: int | None,
    cp_rank: int,
    cp_size: int,
    scale: float | None = None,
    lower_bound: float = -5.0,
    chunk_size: int = 64,
    safe_gate: bool = True,
    state_cp: Boundary | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """This rank's contiguous shard of :func:`fused_chunk_kda` over the whole sequence.

    Every rank must run backward. The gradients of ``a_log`` and ``dt_bias`` are this rank's terms
    of a sum over the group.

    Args:
        prev_rank, next_rank: The global ranks of the neighbouring shards, both in ``cp_group``.
            Unused at the sequence's ends, and with ``state_cp``.
        cp_rank, cp_size: This shard's place in token order, and the number of shards.
        state_cp: An executor that joins the shards' summaries. By default the state is relayed.
        cu_seqlens: The offsets of the whole sequence's documents, read on the host. Shards must
            then be of equal length.
    """
    tensors = {"query": query, "key": key, "value": value, "gate": gate, "beta": beta}
    _check(_P2P, tensors | {"a_log": a_log, "dt_bias": dt_bias}, lower_bound, chunk_size)
    if not (isinstance(cp_rank, int) and isinstance(cp_size, int) and 0 <= cp_rank < cp_size):
        raise ValueError(f"{_P2P}: cp_rank must be in [0, cp_size), got {cp_rank} of {cp_size}")
    before = cp_rank - 1 if cp_rank > 0 else None
    after = cp_rank + 1 if cp_rank + 1 < cp_size else None
    route: Route
    if state_cp is None:
        before = None if before is None else _neighbour("prev_rank", prev_rank, cp_group)
        after = None if after is None else _neighbour("next_rank", next_rank, cp_group)
        route = partial(Relay, cp_group)
    else:
        check_boundary(_P2P, "state_cp", state_cp)
        route = partial(ThroughBoundary, state_cp)

    batch, length = query.shape[:2]
    stretches = [Stretch(0, length, before, after)]
    if cu_seqlens is not None:
        offsets = _global_offsets(cu_seqlens, batch, cp_size * length)
        tokens = range(cp_rank * length, (cp_rank + 1) * length)
        stretches = cut_tokens(tokens, offsets, before, after)
    inputs = op_inputs(
        _P2P,
        (query, key, value, gate, beta),
        offsets=None,
        scale=scale,
        normalize=True,
        gate="bounded",
        lower_bound=lower_bound,
        a_log=a_log.flatten(),
        dt_bias=dt_bias.flatten(),
        beta_limit=1.0,
    )
    return run_shard(inputs, stretches, route, None).to(value.dtype)


def _neighbour(name: str, rank: int | None, group: ProcessGroup | None) -> int:
    """A global rank's place in the group."""
    if not dist.is_initialized():
        raise RuntimeError(f"{_P2P}: call torch.distributed.init_process_group first")
    members = dist.get_process_group_ranks(group)
    if rank is None or rank not in members or rank == dist.get_rank():
        raise ValueError(
            f"{_P2P}: {name} must be another of cp_group's global ranks, {members}, got {rank}"
        )
    return members.index(rank)


def _global_offsets(cu_seqlens: Tensor | Sequence[int], batch: int, length: int) -> list[int]:
    if batch != 1:
        raise ValueError(f"{_P2P}: cu_seqlens must come with a batch of 1, got {batch}")
    offsets: list[int] = as_offsets(_P2P, "cu_seqlens", cu_seqlens, None).tolist()
    if offsets[0] != 0 or any(first > second for first, second in pairwise([*offsets, length])):
        raise ValueError(
            f"{_P2P}: cu_seqlens must rise from 0 to at most {length}, the tokens of all ranks, "
            f"got {offsets}"
        )
    return offsets


def _check_shapes(operator: str, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        check_tensor(operator, name, tensor)
        if name in ("query", "value") and tensor.dim() != 4:
            raise ValueError(f"{operator}: {name} must have 4 dimensions, got {list(tensor.shape)}")
    *rows, key_heads, key_width = tensors["query"].shape
    *_, heads, value_width = tensors["value"].shape
    shapes = {
        "key": [*rows, key_heads, key_width],
        "value": [*rows, heads, value_width],
        "gate": [*rows, heads, key_width],
        "beta": [*rows, heads],
    }
    for name, shape in shapes.items():
        if list(tensors[name].shape) != shape:
            raise ValueError(f"{operator}: {name} must be {shape}, got {list(tensors[name].shape)}")
    if key_heads == 0 or heads % key_heads:
        raise ValueError(
            f"{operator}: value must have a multiple of {key_heads} heads, got {heads}"
        )


def _check_types(operator: str, tensors: dict[str, Tensor]) -> None:
    own, fp32 = tensors["query"].dtype, torch.float32
    allowed = {
        "query": _TYPES,
        "key": [own],
        "value": [own],
        "gate": [own, fp32],
        "beta": [own, fp32],
    }
    for name, tensor in tensors.items():
        types = allowed.get(name, [fp32])
        if tensor.dtype not in types:
            names = " or ".join(dict.fromkeys(map(str, types)))
            raise TypeError(f"{operator}: {name} must be {names}, got {tensor.dtype}")


def _check(operator: str, tensors: dict[str, Tensor], lower_bound: float, chunk_size: int) -> None:
    """Raises hyper-parallel's types of error, in its order."""
    _check_shapes(operator, tensors)
    _check_types(operator, tensors)
    if chunk_size < 1:
        raise ValueError(f"{operator}: chunk_size must be positive, got {chunk_size}")
    *_, heads, key_width = tensors["gate"].shape
    for name, size in (("a_log", heads), ("dt_bias", heads * key_width)):
        if (actual := tensors[name].numel()) != size:
            raise ValueError(f"{operator}: {name} must have {size} elements, got {actual}")
    if not -5 <= lower_bound < 0:
        raise ValueError(f"{operator}: lower_bound must be in [-5, 0), got {lower_bound}")
    device = tensors["query"].device
    if device.type not in ("cpu", "cuda"):
        raise RuntimeError(f"{operator}: query must be on a CPU or a CUDA device, got {device}")
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(f"{operator}: {name} must be on {device}, got {tensor.device}")
