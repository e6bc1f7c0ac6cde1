"""Every operator at awkward lengths, and on views that are not fresh contiguous tensors."""

import pytest
import torch

from support.backends import deterministic
from support.checks import attend, check_topk, distill
from support.compare import assert_accurate, assert_identical
from support.inputs import attention_inputs, indexer_inputs, is_float, loss_inputs
from support.step import check_step, step, step_inputs
from tercet import KeyRanges


@pytest.mark.parametrize("length", [1, 21, 63, 65, 112, 1500])
def test_lengths(backend, length):
    topk = 16 if length > 1000 and backend.name == "cpu" else 100
    check_topk(backend, indexer_inputs(backend.device, queries=length, keys=length), topk)
    check_step(backend, step_inputs(backend.device, length), topk)


def garbage(like, *shape):
    return like.new_full(shape, torch.nan if like.is_floating_point() else 2**30)


def sequence_first(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1) if x.dim() > 1 else x


def heads_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2) if x.dim() == 4 else x


def padded_rows(x, before=8, after=16):
    return garbage(x, *x.shape[:-1], before + x.shape[-1] + after)[..., before:-after].copy_(x)


def unaligned_rows(x):
    return padded_rows(x, 1, 2)


def one_element_in(x):
    return garbage(x, x.numel() + 1)[1:].view(x.shape).copy_(x)


def every_other_element(x):
    return garbage(x, *x.shape, 2)[..., 0].copy_(x)


def shared_by_the_batch(x):
    return x[:1].expand(x.shape) if x.dim() > 1 else x


def each_tensor(function, inputs):
    def convert(x):
        if isinstance(x, KeyRanges):
            return KeyRanges(function(x.start), function(x.end))
        return function(x) if isinstance(x, torch.Tensor) else x

    return {name: convert(x) for name, x in inputs.items()}


def assert_same_as_on_copies(run, views):
    copies = each_tensor(lambda x: x.clone(memory_format=torch.contiguous_format), views)
    with deterministic():
        assert_identical(run(views), run(copies))
    assert_accurate(run(views), run(copies))


VIEWS = [
    sequence_first,
    heads_first,
    padded_rows,
    unaligned_rows,
    one_element_in,
    every_other_element,
    shared_by_the_batch,
]


@pytest.mark.parametrize("view", VIEWS)
def test_a_step_on_views(backend, view):
    inputs = step_inputs(backend.device, 21, 90, batch=2, mask="random")
    assert_same_as_on_copies(lambda inputs: step(backend, inputs), each_tensor(view, inputs))


@pytest.mark.parametrize("view", VIEWS)
def test_two_key_sets_and_separate_rope_on_views(backend, view):
    options = {"batch": 2, "mask": "random", "extra": (50, 33, "random"), "separate_rope": True}
    views = each_tensor(view, attention_inputs(backend.device, **options))
    assert_same_as_on_copies(lambda inputs: attend(backend, inputs), views)


@pytest.mark.parametrize("view", VIEWS)
def test_a_given_target_on_views(backend, view):
    views = each_tensor(view, loss_inputs(backend.device, batch=2, mask="random"))
    assert_same_as_on_copies(lambda inputs: distill(backend, inputs), views)


def test_slices_of_one_fused_projection(backend):
    inputs = step_inputs(backend.device, 70)
    names = ("q", "kv", "index_q", "index_k", "weights")
    parts = [inputs[name].bfloat16().flatten(1) for name in names]
    slices = torch.cat(parts, dim=1).split([part.shape[1] for part in parts], dim=1)
    views = {name: x.view(inputs[name].shape) for name, x in zip(names, slices, strict=True)}
    assert_same_as_on_copies(lambda inputs: step(backend, inputs), inputs | views)


@pytest.mark.parametrize("shape", [(), (512,), (16, 512)], ids=["all", "heads", "queries"])
def test_the_stride_0_gradient_of_a_sum(backend, shape):
    inputs = step_inputs(backend.device, 21)
    inputs["d_out"] = torch.randn(shape).to(inputs["d_out"]).expand(21, 16, 512)
    inputs["d_loss"] = inputs["d_loss"][0].expand(21)
    assert_same_as_on_copies(lambda inputs: step(backend, inputs), inputs)


def test_inputs_are_left_as_they_were(backend):
    inputs = step_inputs(backend.device, 21)
    before = {name: x.clone() for name, x in inputs.items() if is_float(x)}
    step(backend, inputs)
    assert_identical({name: inputs[name] for name in before}, before)
