"""Inputs and checks for ``sink_attention``."""

import torch

from support.checks import for_reference, gradients, leaves_of
from support.compare import assert_accurate
from support.inputs import attention_inputs, int32, moved
from tercet import KeySet, reference


def sink_inputs(device, *, sinks=20, sink_heads=1, sink_batch=None, keep_prob=1.0, **sizes):
    """Sinks that take about half of the weight. ``out_width`` defaults to the width of a key."""
    out_width = sizes.pop("out_width", None)
    inputs = attention_inputs("cpu", **{"slots": 24, "keys": 60} | sizes)
    del inputs["sinks"]
    q, q_rope = inputs["q"], inputs["q_rope"]
    width = q.shape[-1] + (0 if q_rope is None else q_rope.shape[-1])
    shape = (sinks, sink_heads) if sink_batch is None else (sink_batch, sinks, sink_heads)
    inputs |= {
        "sink_keys": torch.randn(*shape, width).to(q.dtype),
        "sink_values": torch.randn(*shape, out_width or width).to(q.dtype),
        "d_out": torch.randn(*q.shape[:-1], out_width or width).to(q.dtype),
        "keep_prob": keep_prob,
        "seed": int32([-1234567, 89]),
    }
    return moved(inputs, device)


def attend_with_sinks(ops, inputs, **options):
    arguments = dict(inputs)
    d_out = arguments.pop("d_out")
    leaves = leaves_of(arguments)
    arguments |= leaves
    extra = {name[6:]: arguments.pop(name) for name in inputs if name.startswith("extra_")}
    extra_keys = KeySet(**extra) if extra else None
    results = ops.sink_attention(**arguments, extra_keys=extra_keys, return_max=True, **options)
    outputs = {name: x.detach() for name, x in results._asdict().items()}
    return outputs | gradients(results.out, leaves, d_out)


def check_sinks(ops, inputs, **options):
    actual = attend_with_sinks(ops, inputs, **options)
    assert_accurate(actual, attend_with_sinks(reference, for_reference(inputs)), inputs["q"].dtype)
    assert actual["out"].dtype == actual["d_sink_keys"].dtype == inputs["q"].dtype
    assert actual["lse"].dtype == torch.float32
    return actual
