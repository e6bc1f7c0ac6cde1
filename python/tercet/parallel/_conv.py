"""The short causal convolution of a sharded sequence."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from tercet.ops import causal_conv as conv_op
from tercet.ops._common import check_tensor
from tercet.ops.key_ranges import as_counts, as_offsets
from tercet.parallel._halo import halo
from tercet.parallel._sequence import ShardedSequence, check_sequence, check_shard

_NAME = "causal_conv"


class ConvInputs(NamedTuple):
    """A shard as the local :func:`tercet.causal_conv` takes it: one row, cut into pieces."""

    x: Tensor
    offsets: Tensor
    initial_state: Tensor


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    sequence: ShardedSequence,
    activation: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """This rank's shard of :func:`tercet.causal_conv` over the whole sequence and its documents.

    The gradients of ``weight`` and ``bias`` are this rank's terms of a sum over the group.
    """
    _check(x, sequence)
    # A call without tokens checks the other arguments before anything is sent.
    nothing = x.detach().narrow(-2, 0, 0)
    conv_op.causal_conv(nothing, weight, bias, activation=activation, backend=backend)
    row, offsets, state = conv_inputs(x, weight.shape[1], sequence)
    out, _ = conv_op.causal_conv(
        row,
        weight,
        bias,
        activation=activation,
        offsets=offsets,
        initial_state=state,
        backend=backend,
    )
    return out.view(x.shape)


def conv_inputs(x: Tensor, width: int, sequence: ShardedSequence) -> ConvInputs:
    """Fetches what a convolution of ``width`` taps needs from before ``x``, ``[(B,) T, C]``."""
    _check(x, sequence)
    rows = x if x.dim() == 3 else x[None]
    halos = halo(rows, width - 1, sequence)

    # Even a shard of padding has a piece, through which its backward pass reaches the exchange.
    pieces = [(p.stop - p.start, p.fragment, p.before) for p in sequence.pieces()] or [(0, 0, 0)]
    lengths, fragments, before = zip(*pieces, strict=True)
    offsets = as_offsets(
        _NAME, "offsets", [0, *itertools.accumulate(lengths * len(rows))], x.device
    )
    distance = torch.arange(width - 1, 0, -1, device=x.device)
    in_document = distance <= as_counts(_NAME, "before", before, x.device)[:, None]
    state = halos[as_counts(_NAME, "fragments", fragments, x.device)].transpose(0, 1)
    state = state.where(in_document[..., None], 0)
    return ConvInputs(rows.flatten(0, 1), offsets, state.flatten(0, 1))


def _check(x: Tensor, sequence: ShardedSequence) -> None:
    check_tensor(_NAME, "x", x, (2, 3))
    check_sequence(_NAME, sequence)
    check_shard(_NAME, "x", x, -2, sequence)
    if sequence.packed and x.dim() == 3 and len(x) != 1:
        raise ValueError(f"{_NAME}: x must be one row if there are offsets, got {list(x.shape)}")
