"""The dense warm-up as PyTorch sees it, and its errors."""

import re

import pytest
import torch

import tercet
from support.compare import assert_accurate
from support.dense import dense_inputs, warm_up
from support.dispatch import flops
from support.inputs import named
from tercet import Teacher


def loss_of(x, reduction="mean"):
    lse = tercet.attention_statistics(x["teacher_q"], x["teacher_k"], x["ranges"]).lse
    teacher = Teacher(x["teacher_q"], x["teacher_k"], lse)
    inputs = x["q"], x["k"], x["weights"], teacher, None, x["ranges"]
    return tercet.indexer_loss(*inputs, reduction=reduction).sum()


def test_a_sum_can_be_differentiated_twice_over_but_has_no_second_derivative():
    x = dense_inputs("cpu")
    weights = x["weights"].requires_grad_()
    for reduction in ("none", "sum"):
        loss = loss_of(x, reduction)
        (first,) = torch.autograd.grad(2 * loss, weights, create_graph=True)
        (again,) = torch.autograd.grad(loss, weights, retain_graph=True)
        assert_accurate({"d_weights": first}, {"d_weights": 2 * again}, torch.float32)
        with pytest.raises(RuntimeError, match="no second derivative"):
            (first.sum() + weights.sum()).backward()


def test_flops():
    inputs = dense_inputs("cpu", queries=3, keys=5, widths=(128, 64))
    teacher, scores = 2 * 15 * 2 * 192, 2 * 15 * 4 * 128
    counts = flops(warm_up, tercet, inputs, reduction="sum")
    assert counts == {
        "attention_statistics": teacher,
        "index_statistics": scores,
        "dense_loss_sum": teacher + 3 * scores,
    }


@named(
    {
        "key heads": (
            {"teacher_k": torch.ones(150, 3, 128).bfloat16()},
            "attention_statistics: k must have a number of heads that divides 2, got 3",
        ),
        "width": (
            {"teacher_k": torch.ones(150, 2, 64).bfloat16()},
            "attention_statistics: k must be bfloat16 [150, 2, 128], got bfloat16 [150, 2, 64]",
        ),
        "half of RoPE": (
            {"q_rope": torch.ones(21, 2, 8).bfloat16()},
            "attention_statistics: k_rope must be bfloat16 [150, 2, 8], got nothing",
        ),
        "weights": (
            {"weights": torch.ones(21, 5)},
            "index_statistics: weights must be float32 [21, 4], got float32 [21, 5]",
        ),
        "the teacher's keys": (
            {"teacher_k": torch.ones(151, 2, 128).bfloat16()},
            "indexer_loss: teacher.kv must be bfloat16 [150, 2, 128], got bfloat16 [151, 2, 128]",
        ),
        "lse": (
            {"excess": torch.ones(21, 2).double()},
            "indexer_loss: teacher.lse must be float32 [21, 2], got float64 [21, 2]",
        ),
    }
)
def test_errors(case):
    changes, message = case
    with pytest.raises(ValueError, match=re.escape(message)):
        warm_up(tercet, dense_inputs("cpu") | changes)


def test_the_dense_loss_takes_no_given_target():
    x = dense_inputs("cpu")
    with pytest.raises(TypeError, match="must be a Teacher when there are no indices, got Tensor"):
        tercet.indexer_loss(x["q"], x["k"], x["weights"], torch.rand(21, 150))
