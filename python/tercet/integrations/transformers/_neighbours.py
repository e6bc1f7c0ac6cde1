"""The steps around attention that run in plain PyTorch."""

import torch
from torch import Tensor


def compress(
    values: Tensor, logits: Tensor, bias: Tensor, starts: Tensor, follows: Tensor | None = None
) -> Tensor:
    """Pools groups of ``ratio`` tokens into ``[B, S, D]``, with a softmax for each channel.

    Args:
        values, logits: ``[B, T, D]``.
        bias: ``[ratio, D]``, added to a group's logits.
        starts: ``[B, S]``: each group's first token.
        follows: ``[B, S]``, for overlapping groups. The inputs are then ``2 * D`` wide. A group
            pools its own second halves and, where this is true, the first halves of the one before.
    """
    ratio = len(bias)

    def gathered(starts: Tensor, channels: slice) -> tuple[Tensor, Tensor]:
        tokens = starts[..., None] + torch.arange(ratio, device=starts.device)
        index = tokens.clamp(0, values.shape[1] - 1).flatten(1)[..., None]
        index = index.expand(-1, -1, bias[:, channels].shape[1])
        v, z = (x[..., channels].gather(1, index).unflatten(1, (-1, ratio)) for x in inputs)
        return v, z.float() + bias[:, channels]

    inputs = values, logits
    if follows is None:
        v, z = gathered(starts, slice(None))
    else:
        half = values.shape[-1] // 2
        v, z = gathered(starts, slice(half, None))
        earlier_v, earlier_z = gathered(starts - ratio, slice(half))
        earlier_z = earlier_z.where(follows[..., None, None], -torch.inf)
        v, z = torch.cat([earlier_v, v], 2), torch.cat([earlier_z, z], 2)
    return (v * z.softmax(2)).sum(2).to(values.dtype)
