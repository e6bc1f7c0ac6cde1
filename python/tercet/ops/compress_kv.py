"""The KV compressor, which pools groups of tokens into keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tercet._backends import launch
from tercet.ops._common import (
    aligned,
    autocast,
    check_optional,
    check_tensor,
    empty_like,
    register,
    register_gradient,
    register_last_derivative,
    unit_stride,
    widened,
)
from tercet.ops._distribute import distributable
from tercet.ops.key_ranges import Counts, as_counts, as_offsets


@distributable
def compress_kv(
    x: Tensor,
    logits: Tensor,
    bias: Tensor | None = None,
    *,
    ratio: int,
    overlap: bool = False,
    offsets: Counts | None = None,
    key_offsets: Counts | None = None,
    lengths: Counts | None = None,
    num_keys: int | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Pools each whole group of ``ratio`` tokens of a document into a key, channel by channel::

        key = sum_i softmax_i(logits[start + i] + bias[i]) * x[start + i]

    Keys are numbered as :class:`KeyRanges` numbers them, given the same ``ratio``, ``offsets`` and
    ``lengths``. Tokens in no whole group are not read, and get zero gradient. It never waits
    for the GPU.

    Args:
        x, logits: ``[T, C]`` or ``[B, T, C]``, both bf16, fp16 or fp32.
        bias: ``[ratio, C]``.
        ratio: From 1 to 1024.
        overlap: As at DeepSeek-V4's ratio of 4. Keys are then ``D = C / 2`` wide, not ``C``. One
            softmax pools the last ``D`` channels of a key's group and the first ``D`` of the
            document's previous group.
        offsets: Cumulative lengths with a leading zero, which cut one row into documents. Without
            them, each batch row is a document.
        key_offsets: The row at which each document's keys start, and then their end. By default a
            document has ``length // ratio`` rows, and the next follows at once.
        lengths: How many of each document's first tokens are used; the rest are padding.
        num_keys: ``S``, the result's rows. The default, ``T // ratio``, holds any default keys.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``.

    Returns:
        The keys, ``[S, D]`` or ``[B, S, D]``, and as int32 ``[S]`` or ``[B, S]`` the first token of
        each one's own group. A row that holds no key is zeros, and starts at -1.
    """
    check_tensor("compress_kv", "x", x, (2, 3))
    check_tensor("compress_kv", "logits", logits)
    check_optional("compress_kv", "bias", bias)
    if ratio < 1:
        raise ValueError(f"compress_kv: ratio must be at least 1, got {ratio}")
    if num_keys is None:
        num_keys = x.shape[-2] // ratio
    elif num_keys < 0:
        raise ValueError(f"compress_kv: num_keys must be at least 0, got {num_keys}")
    if offsets is not None:
        offsets = as_offsets("compress_kv", "offsets", offsets, x.device)
    if key_offsets is not None:
        key_offsets = as_offsets("compress_kv", "key_offsets", key_offsets, x.device)
    if lengths is not None:
        lengths = as_counts("compress_kv", "lengths", lengths, x.device)
    tensors = autocast(x), autocast(logits), None if bias is None else widened(bias)
    return _forward(*tensors, offsets, key_offsets, lengths, ratio, overlap, num_keys, backend)


# Both ops begin with the fields of the C++ struct CompressKvInputs.
_INPUTS = (
    "Tensor x, Tensor logits, Tensor? bias, Tensor? offsets, Tensor? key_offsets, "
    "Tensor? lengths, SymInt ratio, bool overlap"
)


def _fields(args: Sequence[Any]) -> tuple[Any, ...]:
    return *map(aligned, args[:3]), *map(unit_stride, args[3:6]), *args[6:8]


def _allocate(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *_, overlap, num_keys, _ = args
    rows, width = (*x.shape[:-2], num_keys), x.shape[-1] // (2 if overlap else 1)
    return x.new_empty(*rows, width), x.new_empty(rows, dtype=torch.int32)


@register(
    "compress_kv", f"({_INPUTS}, SymInt num_keys, str? backend) -> (Tensor, Tensor)", fake=_allocate
)
def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    out, starts = _allocate(*args)
    launch("compress_kv", args[-1], out.device, *_fields(args), out, starts)
    return out, starts


def _allocate_gradients(*args: Any) -> tuple[Tensor | None, ...]:
    return tuple(map(empty_like, args[:3]))


@register(
    "compress_kv_backward",
    f"({_INPUTS}, Tensor d_out, str? backend) -> (Tensor, Tensor, Tensor?)",
    fake=_allocate_gradients,
)
def _backward(*args: Any) -> tuple[Tensor | None, ...]:
    *_, d_out, backend = args
    gradients = _allocate_gradients(*args)
    fields = *_fields(args), aligned(d_out), *gradients
    launch("compress_kv_backward", backend, args[0].device, *fields)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.ratio, ctx.overlap, _, ctx.backend = inputs
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, d_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 10
    return *_backward(*ctx.saved_tensors, ctx.ratio, ctx.overlap, d_out, ctx.backend), *[None] * 7


register_gradient("compress_kv", _gradient, _save)
register_last_derivative("compress_kv")
