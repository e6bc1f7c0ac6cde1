"""Inputs and checks for the norm and RoPE."""

import torch

from support.checks import gradients, leaves_of
from support.compare import assert_accurate
from support.inputs import in_float64, moved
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


def check(run, ops, inputs):
    """Holds an operator to float64. The sums for fp32 parameters are never rounded."""
    actual, expected = run(ops, inputs), run(reference, in_float64(inputs))
    assert actual["out"].dtype == actual["d_x"].dtype == inputs["x"].dtype
    assert_accurate(actual, expected, inputs["x"].dtype)
    wide = [name for name, result in actual.items() if result.dtype == torch.float32]
    assert_accurate(*({n: r[n] for n in wide} for r in (actual, expected)), torch.float32)
    return actual
