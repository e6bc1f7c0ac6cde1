"""hyper-parallel's Kimi Delta Attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tercet.ops._common import check_tensor
from tercet.ops.kda import kda

__all__ = ["fused_chunk_kda"]

_TYPES = [torch.bfloat16, torch.float16, torch.float32]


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
