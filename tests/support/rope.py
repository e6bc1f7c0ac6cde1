"""Inputs and checks for the norm and RoPE, and for the compressor."""

import torch

from support.checks import gradients, leaves_of
from support.compare import assert_accurate
from support.inputs import in_float64, int32, moved
from tercet import reference


def rope_inputs(
    device,
    shape=(9, 5, 128),
    *,
    rotary=64,
    table_rows=None,
    weight=False,
    eps=1e-6,
    dtype=torch.bfloat16,
    **options,
):
    """Heads differ in size, and the tables carry a scale, so the turn is not its own transpose."""
    table = *(shape[:-3] if table_rows is None else table_rows), shape[-3], rotary // 2
    angles = 7 * torch.rand(table)
    inputs = {
        "x": (torch.randn(shape) * torch.randn(*shape[:-1], 1).exp()).to(dtype),
        "cos": 1.25 * angles.cos(),
        "sin": 1.25 * angles.sin(),
        "weight": 1 + 0.5 * torch.randn(shape[-1]) if weight else None,
        "eps": eps,
        "d_out": torch.randn(shape).to(dtype),
    }
    return moved(inputs | options, device)


def turn(ops, inputs):
    arguments = dict(inputs)
    d_out = arguments.pop("d_out")
    leaves = leaves_of({name: inputs[name] for name in ("x", "weight")})
    out = ops.norm_rope(**arguments | leaves)
    return {"out": out.detach(), **gradients(out, leaves, d_out)}


def compressor_inputs(
    device,
    shape=(23, 32),
    *,
    ratio=4,
    overlap=False,
    bias=True,
    num_keys=None,
    dtype=torch.bfloat16,
    **counts,
):
    """``shape`` is that of x, and ``counts`` are the offsets, key offsets and lengths, as lists."""
    *batch, tokens, channels = shape
    keys = tokens // ratio if num_keys is None else num_keys
    inputs = {
        "x": torch.randn(shape).to(dtype),
        "logits": (2 * torch.randn(shape)).to(dtype),
        "bias": torch.randn(ratio, channels) if bias else None,
        "d_out": torch.randn(*batch, keys, channels // 2 if overlap else channels).to(dtype),
    }
    options = {"ratio": ratio, "overlap": overlap, "num_keys": num_keys}
    return moved(inputs | options | {name: int32(x) for name, x in counts.items()}, device)


def compress(ops, inputs):
    arguments = dict(inputs)
    d_out = arguments.pop("d_out")
    leaves = leaves_of(arguments)
    out, starts = ops.compress_kv(**arguments | leaves)
    if not out.requires_grad:  # the definition, without a document
        out = out + 0 * sum(leaf.sum() for leaf in leaves.values())
    return {"out": out.detach(), "starts": starts, **gradients(out, leaves, d_out)}


def check(run, ops, inputs):
    """Holds an operator to float64. The sums for fp32 parameters are never rounded."""
    actual, expected = run(ops, inputs), run(reference, in_float64(inputs))
    assert actual["out"].dtype == actual["d_x"].dtype == inputs["x"].dtype
    assert_accurate(actual, expected, inputs["x"].dtype)
    if "starts" in actual:
        assert torch.equal(actual["starts"], expected["starts"])
    wide = [name for name, result in actual.items() if result.dtype == torch.float32]
    assert_accurate(*({n: r[n] for n in wide} for r in (actual, expected)), torch.float32)
    return actual
