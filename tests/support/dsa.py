"""Inputs for ``tercet.dsa``, and its check against the reference."""

import torch

from support.checks import for_reference, gradients, leaves_of
from support.compare import assert_accurate
from support.inputs import attention_inputs, indexer_inputs, with_extra_keys, without
from tercet import reference

V4 = {"keys": 30, "rope": 0, "extra": (60, None, "window"), "sinks": True}


def dsa_inputs(device, *, topk=20, queries=9, keys=50, batch=None, **sizes):
    """Without reduction, so that each query has its own upstream gradient."""
    shared = {"queries": queries, "keys": keys, "batch": batch}
    inputs = attention_inputs(device, slots=None, **shared, **{"heads": 8} | sizes)
    indexer = indexer_inputs(device, heads=4, dtype=inputs["q"].dtype, **shared)
    inputs |= {f"index_{name}": indexer[name] for name in ("q", "k", "weights")}
    d_term = torch.randn(inputs["q"].shape[:-2]).to(device)
    return inputs | {"topk": topk, "reduction": "none", "d_term": d_term}


def trainable(inputs):
    return leaves_of({name: x for name, x in inputs.items() if name not in ("d_out", "d_term")})


def call(dsa, inputs):
    return dsa(**with_extra_keys(without(inputs, "d_out", "d_term")))


def train(dsa, inputs):
    leaves = trainable(inputs)
    step = call(dsa, inputs | leaves)
    results = {name: x.detach() for name, x in step._asdict().items() if x is not None}
    outputs, upstream = (step.out, step.kl_term), (inputs["d_out"], inputs["d_term"])
    return results | gradients(outputs, leaves, upstream)


def check_dsa(ops, inputs):
    """Compares everything after the top-k with the reference, on the same picks."""
    actual = train(ops.dsa, inputs)
    expected = train(reference.dsa, for_reference(inputs) | {"indices": actual["indices"]})
    assert_accurate(actual, expected, inputs["q"].dtype)
    return actual
