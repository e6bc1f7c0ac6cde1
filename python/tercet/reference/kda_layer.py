"""The convolution before Kimi Delta Attention, and the norm after it."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tercet.reference._slots import wide

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: torch.positive,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
}


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    offsets: Tensor | Sequence[int] | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Defines :func:`tercet.causal_conv`."""
    rows = wide(x if x.dim() == 3 else x[None])
    width, channels = weight.shape[1], x.shape[-1]
    if offsets is None:
        spans = [(row, 0, rows.shape[1]) for row in range(len(rows))]
    else:
        spans = [(0, *span) for span in pairwise(torch.as_tensor(offsets).tolist())]
    out, state = torch.zeros_like(rows), rows.new_zeros(len(spans), width - 1, channels)
    before = torch.zeros_like(state) if initial_state is None else wide(initial_state)
    for document, (row, start, end) in enumerate(spans):
        tokens, length = torch.cat([before[document], rows[row, start:end]]), end - start
        z = torch.stack([wide(weight[:, i]) * tokens[i : i + length] for i in range(width)]).sum(0)
        out[row, start:end] = _ACTIVATIONS[activation](z if bias is None else z + wide(bias))
        state[document] = tokens[length:]
    return out.reshape(x.shape).to(x.dtype), state.to(x.dtype) if output_final_state else None


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, *, eps: float = 1e-5, activation: str = "sigmoid"
) -> Tensor:
    """Defines :func:`tercet.gated_rms_norm`."""
    normalized = wide(x) * (wide(x).square().mean(dim=-1, keepdim=True) + eps).rsqrt()
    return (normalized * wide(weight) * _ACTIVATIONS[activation](wide(gate))).to(x.dtype)
