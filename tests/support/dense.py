"""Inputs of the dense warm-up, and a run of all its operators."""

import torch

from support.checks import for_reference, gradients, leaves_of
from support.compare import assert_accurate, assert_close
from support.inputs import indexer_inputs, moved
from tercet import Teacher, reference


def dense_inputs(device, *, teacher=(2, 2), widths=(128, 0), shared_rope=False, **sizes):
    """``teacher`` is its heads and key heads, where None leaves that axis out."""
    inputs = indexer_inputs("cpu", **{"queries": 21, "keys": 150, "heads": 4} | sizes)
    q, k = inputs["q"], inputs["k"]
    if q.dtype == torch.float32:  # exact products, so that rounding crosses no ReLU's kink
        inputs["q"], inputs["k"] = (q * 64).round() / 64, (k * 64).round() / 64
    (heads, key_heads), (width, rope) = teacher, widths
    key_axis = () if key_heads is None else (key_heads,)

    def normal(*shape):
        return (1.3 * torch.randn(shape)).to(q.dtype)

    inputs |= {
        "teacher_q": normal(*q.shape[:-2], heads, width),
        "teacher_k": normal(*k.shape[:-1], *key_axis, width),
        "q_rope": normal(*q.shape[:-2], heads, rope) if rope else None,
        "k_rope": normal(*k.shape[:-1], *() if shared_rope else key_axis, rope) if rope else None,
        "excess": torch.rand(*q.shape[:-2], heads),  # on the lse, so that no row's mass is 1
        "d_loss": torch.randn(q.shape[:-2]),
    }
    return moved(inputs, device)


def warm_up(ops, x, *, scale=None, reduction="none", **options):
    """Both statistics, then the loss and its gradients."""
    logits = {"q_rope": x["q_rope"], "k_rope": x["k_rope"], "scale": scale}
    attention = ops.attention_statistics(x["teacher_q"], x["teacher_k"], x["ranges"], **logits)
    index = ops.index_statistics(x["q"], x["k"], x["weights"], x["ranges"])
    teacher = Teacher(x["teacher_q"], x["teacher_k"], attention.lse + x["excess"], **logits)
    leaves = leaves_of({name: x[name] for name in ("q", "k", "weights")})
    loss = ops.indexer_loss(
        **leaves, target=teacher, ranges=x["ranges"], reduction=reduction, **options
    )
    upstream = x["d_loss"] if reduction == "none" else torch.full_like(loss, 0.25)
    return {
        "max": attention.max,
        "sum": attention.sum,
        "index_max": index.max,
        "index_sum": index.sum,
        "loss": loss.detach(),
        **gradients(loss, leaves, upstream),
    }


def check_warm_up(ops, inputs, *, clean=None, **options):
    """``clean`` is what the reference gets, if not the same inputs."""
    actual = warm_up(ops, inputs, **options)
    expected = warm_up(reference, for_reference(clean or inputs), **options)
    assert_accurate(actual, expected, inputs["q"].dtype)
    for name in ("max", "sum", "index_max", "index_sum"):  # nothing in these is rounded to 16 bits
        assert actual[name].dtype == torch.float32
        assert_close(actual[name], expected[name], 1e-4, name)
    return actual
