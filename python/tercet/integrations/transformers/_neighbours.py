"""The steps around attention that run in plain PyTorch."""

import torch
from torch import Tensor

from tercet.nn.rope import rotate

Turn = tuple[Tensor, Tensor]


def norm_rope(
    x: Tensor,
    turn: Turn,
    *,
    eps: float | None = None,
    interleaved: bool = True,
    trailing: bool = True,
    inverse: bool = False,
) -> Tensor:
    """Divides each head by its RMS if given ``eps``, and turns ``R`` channels at one of its ends.

    Args:
        x: ``[B, T, H, D]``, or ``[B, T, D]`` for one head.
        turn: The cosines and sines, ``[B, T, R / 2]``.
    """
    if x.dim() == 3:
        options = {"interleaved": interleaved, "trailing": trailing, "inverse": inverse}
        return norm_rope(x.unsqueeze(2), turn, eps=eps, **options).squeeze(2)
    if eps is not None:
        x = torch.rms_norm(x, x.shape[-1:], eps=eps).to(x.dtype)
    cos, sin = (part.unsqueeze(2) for part in turn)
    turn, width = (cos, -sin if inverse else sin), 2 * cos.shape[-1]
    if width == x.shape[-1]:
        return rotate(x, turn, interleaved=interleaved)
    if trailing:
        rest, rope = x.split([x.shape[-1] - width, width], -1)
        return torch.cat([rest, rotate(rope, turn, interleaved=interleaved)], -1)
    rope, rest = x.split([width, x.shape[-1] - width], -1)
    return torch.cat([rotate(rope, turn, interleaved=interleaved), rest], -1)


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
