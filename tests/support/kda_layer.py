"""Inputs and checks for the convolution and the gated norm."""

import torch

from support.checks import gradients, leaves_of
from support.compare import assert_accurate
from support.inputs import in_float64, int32, moved
from tercet import reference


def conv_inputs(
    device,
    *,
    batch=None,
    tokens=70,
    channels=48,
    width=4,
    offsets=None,
    bias=True,
    initial=True,
    final=True,
    activation="silu",
    dtype=torch.bfloat16,
):
    shape = (tokens, channels) if batch is None else (batch, tokens, channels)
    documents = (1 if batch is None else batch) if offsets is None else len(offsets) - 1
    state = documents, width - 1, channels
    inputs = {
        "x": torch.randn(shape).to(dtype),
        "weight": torch.randn(channels, width) * width**-0.5,
        "bias": torch.randn(channels) if bias else None,
        "activation": activation,
        "offsets": None if offsets is None else int32(offsets),
        "initial_state": torch.randn(state).to(dtype) if initial else None,
        "d_out": torch.randn(shape).to(dtype),
        "d_state": torch.randn(state).to(dtype) if final else None,
    }
    return moved(inputs, device)


def convolve(ops, inputs):
    arguments = dict(inputs)
    d_out, d_state = arguments.pop("d_out"), arguments.pop("d_state")
    leaves = leaves_of(arguments)
    if d_state is None:
        out, _ = ops.causal_conv(**arguments | leaves)
        return {"out": out.detach(), **gradients(out, leaves, d_out)}
    out, state = ops.causal_conv(**arguments | leaves, output_final_state=True)
    results = {"out": out.detach(), "state": state.detach()}
    return results | gradients((out, state), leaves, (d_out, d_state))


def norm_inputs(device, shape=(21, 3, 128), *, dtype=torch.bfloat16, **options):
    """Heads differ in size, so that a norm taken from the wrong one shows."""
    inputs = {
        "x": (torch.randn(shape) * torch.randn(*shape[:-1], 1).exp()).to(dtype),
        "gate": (2 * torch.randn(shape)).to(dtype),
        "weight": 1 + 0.5 * torch.randn(shape[-1]),
        "d_out": torch.randn(shape).to(dtype),
    }
    return moved(inputs | options, device)


def normalize(ops, inputs):
    arguments = dict(inputs)
    d_out = arguments.pop("d_out")
    leaves = leaves_of(arguments)
    out = ops.gated_rms_norm(**arguments | leaves)
    return {"out": out.detach(), **gradients(out, leaves, d_out)}


def check(run, ops, inputs):
    """Holds ``convolve`` or ``normalize`` to float64. The parameters' sums are never rounded."""
    actual, expected = run(ops, inputs), run(reference, in_float64(inputs))
    assert actual["out"].dtype == actual["d_x"].dtype == inputs["x"].dtype
    assert_accurate(actual, expected, inputs["x"].dtype)
    sums = [name for name in ("d_weight", "d_bias") if name in actual]
    if actual["d_weight"].dtype == torch.float32:
        assert_accurate(*({n: r[n] for n in sums} for r in (actual, expected)), torch.float32)
    return actual
