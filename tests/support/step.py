"""All of the operators in turn, as one layer's training step."""

import torch

from support.backends import deterministic
from support.checks import for_reference, gradients, leaves_of
from support.compare import assert_accurate, assert_identical
from support.inputs import attention_inputs, indexer_inputs
from tercet import Teacher, reference

PER_QUERY = ("q", "index_q", "weights", "d_out", "d_loss")
PER_KEY = ("kv", "index_k")


def step_inputs(device, queries, keys=None, *, batch=None, mask="causal", **attention_sizes):
    sizes = {"batch": batch, "queries": queries, "keys": queries if keys is None else keys}
    attention = attention_inputs(device, mask=mask, slots=0, sinks=True, **sizes, **attention_sizes)
    indexer = indexer_inputs(device, heads=8, dtype=attention["q"].dtype, **sizes)
    return {
        **{name: attention[name] for name in ("q", "kv", "sinks", "d_out", "ranges")},
        "index_q": indexer["q"],
        "index_k": indexer["k"],
        "weights": indexer["weights"],
        "d_loss": torch.randn(attention["q"].shape[:-2]).to(device),
    }


def rows_of(inputs, queries, keys):
    """Packed inputs, cut down to a slice of the queries and a slice of the keys."""
    rows = dict.fromkeys(PER_QUERY, queries) | dict.fromkeys(PER_KEY, keys)
    return inputs | {name: inputs[name][chosen] for name, chosen in rows.items()}


def forward(ops, inputs, topk=40, indices=None):
    q, kv, ranges = inputs["q"], inputs["kv"], inputs["ranges"]
    indexer = inputs["index_q"], inputs["index_k"], inputs["weights"]
    if indices is None:
        indices = ops.index_topk(*indexer, topk, ranges)
    options = {"value_dim": inputs["d_out"].shape[-1], "sinks": inputs["sinks"], "scale": 0.04}
    out, lse = ops.sparse_attention(q, kv, indices, ranges, **options)
    teacher = Teacher(q, kv, lse, scale=0.04)
    losses = ops.indexer_loss(*indexer, teacher, indices, ranges, reduction="none")
    return {"indices": indices, "out": out, "lse": lse, "losses": losses}


def parameters_of(inputs):
    return leaves_of({name: x for name, x in inputs.items() if not name.startswith("d_")})


def step(ops, inputs, topk=40, indices=None, forward=forward):
    leaves = parameters_of(inputs)
    results = forward(ops, inputs | leaves, topk, indices)
    upstream = inputs["d_out"], inputs["d_loss"]
    results |= gradients((results["out"], results["losses"]), leaves, upstream)
    return {name: result.detach() for name, result in results.items()}


def check_step(ops, inputs, topk=40, *, repeatable=False):
    """Compares everything after the top-k with the reference, on the same picks."""
    with deterministic(repeatable):
        actual = step(ops, inputs, topk)
    expected = step(reference, for_reference(inputs), topk, actual["indices"])
    assert_accurate(actual, expected, inputs["q"].dtype)
    return actual


def assert_same_step(actual, expected):
    """The same picks, and the rest within the limits: sums may run in another order."""
    __tracebackhide__ = True
    assert_identical({"indices": actual["indices"]}, {"indices": expected["indices"]})
    assert_accurate(actual, expected)
