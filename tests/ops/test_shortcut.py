"""Plain eager calls go around the dispatcher, and every other call still goes through it."""

from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import tercet
from support.compare import assert_identical
from support.inputs import named
from support.mhc import OPERATORS, mhc_inputs, run_mhc
from tercet.ops._common import _shortcuts


def is_plain(args):
    return _shortcuts["mhc_post"].plain_kernel(args) is not None


@pytest.fixture(autouse=True)
def _after_a_plain_call():
    """So that the tests meet a remembered layout too."""
    tercet.mhc_post(*arguments()[:-1])


def arguments(device="cpu"):
    return *mhc_inputs(device, "mhc_post", tokens=(3,), width=8).values(), None


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("context", [nullcontext, torch.no_grad, torch.inference_mode])
def test_ordinary_calls_are_plain(device, context):
    with context(), torch.autocast(device.type):
        x, h_out, h_post, *_ = arguments(device)
        assert is_plain((x, h_out, torch.nn.Parameter(h_post), None, "cpu"))


@named(
    {
        "subclass": lambda x: x.as_subclass(Subclass),
        "meta": lambda x: x.to("meta"),
        "sparse": torch.Tensor.to_sparse,
        "negated_lazily": torch._neg_view,
        "functional": torch._to_functional_tensor,
        "absent": lambda _: None,
        "number": lambda _: 1.0,
    }
)
def test_an_unusual_argument_is_dispatched(case):
    x, h_out, *rest = arguments()
    assert not is_plain((x, case(h_out), *rest))


@pytest.mark.parametrize(
    "context",
    [
        BaseTorchFunctionMode,
        FakeTensorMode,
        lambda: FlopCounterMode(display=False),
        torch.autograd.profiler.profile,
    ],
    ids=["function_mode", "fake", "dispatch_mode", "profiler"],
)
def test_an_observed_call_is_dispatched(context):
    args = arguments()
    with context():
        assert not is_plain(args)
    assert is_plain(args)


@pytest.mark.parametrize("operator", OPERATORS)
def test_both_ways_give_the_same_bits(device, operator):
    inputs = mhc_inputs(device, operator, tokens=(3,), width=8)
    with FlopCounterMode(display=False) as counter:
        dispatched = run_mhc(tercet, operator, inputs)
    assert counter.get_total_flops() > 0
    assert_identical(run_mhc(tercet, operator, inputs), dispatched)


def test_the_schema_still_converts_numbers():
    inputs = mhc_inputs("cpu", "mhc_pre", tokens=(3,), width=8)
    converted = tercet.mhc_pre(**inputs, iterations=torch.tensor(3), eps=0)
    assert_identical(converted._asdict(), tercet.mhc_pre(**inputs, iterations=3, eps=0.0)._asdict())
