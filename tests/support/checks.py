"""Runs an operator forward and backward, and checks it against the float64 reference.

``ops`` is a ``Backend``, ``tercet`` or ``tercet.reference``. Results come back by name.
"""

import torch

from support.backends import deterministic
from support.compare import assert_accurate, assert_close, assert_nowhere
from support.inputs import in_float64, is_float, moved, with_extra_keys
from tercet import Teacher, reference


def leaves_of(arguments):
    """Each float tensor as a new leaf, with its strides."""
    return {name: x.detach().requires_grad_() for name, x in arguments.items() if is_float(x)}


def gradients(output, leaves, upstream):
    results = torch.autograd.grad(output, list(leaves.values()), upstream)
    return {f"d_{name}": result for name, result in zip(leaves, results, strict=True)}


def attend(ops, inputs, **options):
    arguments = dict(inputs)
    d_out = arguments.pop("d_out")
    leaves = leaves_of(arguments)
    out, lse = ops.sparse_attention(**with_extra_keys(arguments | leaves), **options)
    return {"out": out.detach(), "lse": lse, **gradients(out, leaves, d_out)}


def distill(ops, inputs):
    arguments = dict(inputs)
    d_loss = arguments.pop("d_loss", None)
    leaves = leaves_of({name: inputs[name] for name in ("q", "k", "weights")})
    loss = ops.indexer_loss(**arguments | leaves)
    return {"loss": loss.detach(), **gradients(loss, leaves, d_loss)}


def teacher_of(inputs, lse):
    optional = {name: inputs.get(name) for name in ("q_rope", "k_rope", "scale")}
    return Teacher(inputs["q"], inputs["kv"], lse, **optional)


def for_reference(inputs, device=None):
    return in_float64(moved(inputs, device) if device else inputs)


def check_attention(ops, inputs, *, repeatable=False, reference_device=None, **options):
    with deterministic(repeatable):
        actual = attend(ops, inputs, **options)
    expected = attend(reference, for_reference(inputs, reference_device))
    assert actual["out"].dtype == inputs["q"].dtype
    assert actual["lse"].dtype == torch.float32
    assert_accurate(actual, expected, inputs["q"].dtype)
    return actual


def check_loss(ops, inputs, *, repeatable=False, reference_device=None):
    with deterministic(repeatable):
        actual = distill(ops, inputs)
    expected = distill(reference, for_reference(inputs, reference_device))
    assert actual["loss"].dtype == torch.float32
    assert_accurate(actual, expected, inputs["q"].dtype)
    return actual


def check_target(ops, inputs, *, reference_device=None):
    """Takes attention's inputs. The LSE is the reference's, so that only the target is tested."""
    exact = for_reference(inputs, reference_device)
    lse = attend(reference, exact)["lse"].float()
    teacher = teacher_of(inputs, lse.to(inputs["q"].device))
    actual = ops.attention_target(teacher, inputs["indices"], inputs["ranges"])
    expected = reference.attention_target(teacher_of(exact, lse), exact["indices"], exact["ranges"])
    assert actual.dtype == torch.float32
    assert_accurate({"target": actual}, {"target": expected}, inputs["q"].dtype)
    assert_nowhere((expected == 0) & (actual.to(expected) != 0), "dead slots that are not 0")
    return actual


def check_topk(ops, inputs, topk, order="index", *, reference_device=None):
    indices, scores = ops.index_topk(**inputs, topk=topk, order=order, return_scores=True)
    assert (indices.dtype, scores.dtype) == (torch.int32, torch.float32)
    assert indices.shape == scores.shape == (*inputs["q"].shape[:-2], topk)
    exact = for_reference(inputs, reference_device)
    assert_best_keys(exact, indices.to(exact["q"].device), scores.to(exact["q"].device), order)
    return indices, scores


def assert_best_keys(inputs, indices, scores, order):
    """Keys may swap places only if they differ by under 1e-5 of their row's largest score."""
    truth = reference.index_scores(inputs["q"], inputs["k"], inputs["weights"])
    keys, topk = truth.shape[-1], indices.shape[-1]
    truth = torch.nn.functional.pad(truth, (0, 1), value=-torch.inf)  # the column for -1
    key = torch.arange(keys + 1, device=truth.device)
    visible = (key < keys).expand(truth.shape)
    if ranges := inputs.get("ranges"):
        visible = visible & (ranges.start[..., None] <= key) & (key < ranges.end[..., None])

    live = torch.arange(topk, device=truth.device) < visible.sum(dim=-1, keepdim=True)
    assert_nowhere((indices < -1) | (indices >= keys), "indices that name no key")
    assert_nowhere(live != (indices >= 0), "slots that are wrongly filled or empty")
    picks = indices.long().where(live, keys)
    assert_nowhere(live & ~visible.gather(-1, picks), "picks of hidden keys")
    assert_nowhere((picks.sort().values.diff() == 0) & live[..., 1:], "repeated picks")
    assert_close(scores, truth.gather(-1, picks), 1e-4, "scores")

    in_order = picks.diff() > 0
    if order == "score":
        in_order = (scores.diff() < 0) | ((scores.diff() == 0) & in_order)
    assert_nowhere(live[..., 1:] & ~in_order, f"neighbours that are not in {order} order")

    picked = torch.zeros(truth.shape, dtype=torch.bool, device=truth.device).scatter(
        -1, picks, True
    )
    worst_pick = truth.where(picked & visible, torch.inf).amin(dim=-1, keepdim=True)
    slack = 1e-5 * truth.where(visible, 0).abs().amax(dim=-1, keepdim=True)
    assert_nowhere(visible & ~picked & (truth > worst_pick + slack), "better keys left out")
