"""Ways to hold a tensor's values other than in a fresh contiguous copy. The gaps hold garbage."""

import torch

from tercet import KeyRanges


def garbage(like, *shape):
    return like.new_full(shape, torch.nan if like.is_floating_point() else 2**30)


def contiguous(x):
    return x.clone(memory_format=torch.contiguous_format)


def sequence_first(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1) if x.dim() > 1 else x


def heads_first(x):
    return x.transpose(-3, -2).contiguous().transpose(-3, -2) if x.dim() > 2 else x


def transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def padded_rows(x, before=16, after=32):
    """A slice of a fused projection."""
    if x.dim() == 0:
        return x
    return garbage(x, *x.shape[:-1], before + x.shape[-1] + after)[..., before:-after].copy_(x)


def unaligned_rows(x):
    return padded_rows(x, 1, 2)


def one_element_in(x):
    return garbage(x, x.numel() + 1)[1:].view(x.shape).copy_(x)


def every_other_element(x):
    return garbage(x, *x.shape, 2)[..., 0].copy_(x)


VIEWS = [
    sequence_first,
    heads_first,
    transposed,
    padded_rows,
    unaligned_rows,
    one_element_in,
    every_other_element,
]


def each_tensor(function, inputs):
    def convert(x):
        if isinstance(x, KeyRanges):
            return KeyRanges(function(x.start), function(x.end), x.max_keys)
        return function(x) if isinstance(x, torch.Tensor) else x

    return {name: convert(x) for name, x in inputs.items()}
