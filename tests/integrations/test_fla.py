"""FLA's own ``chunk_kda`` on Tercet's kernels. None of FLA's is launched: they compile slowly."""

import importlib
import inspect
import math
import runpy
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import tercet
from integrations.models import build, step, tokens
from support.backends import Backend, why_unavailable
from support.compare import assert_accurate, assert_identical
from support.inputs import named
from support.kda import (
    assert_kda_accurate,
    expected_kda,
    fla_arguments,
    kda_inputs,
    run_kda,
    without,
)
from tercet.integrations import fla as integration

theirs = pytest.importorskip("fla.ops.kda")
naive = importlib.import_module("fla.ops.kda.naive")
gates = importlib.import_module("fla.ops.kda.gate")

pytestmark = pytest.mark.filterwarnings("ignore:.*sm90 needs key and value:tercet.BackendWarning")

IS_OLD = importlib.import_module("fla").__version__.startswith("0.5.")
NEW = pytest.mark.skipif(IS_OLD, reason="needs FLA 0.6")
KIMI = "transformers.models.kimi_linear.modeling_kimi_linear"


class ReachedFla(Exception):
    pass


@pytest.fixture(autouse=True)
def _enabled(monkeypatch):
    def refuse(*_):
        raise ReachedFla

    monkeypatch.setattr(sys.modules["fla.ops.kda.chunk"].ChunkKDAFunction, "apply", refuse)
    integration.enable()
    yield
    integration.disable()


def inputs_for(backend, tokens=70, batch=2, **options):
    """Only the sm90 kernels need bf16 and a square state. fp32 makes the limits tight."""
    torch.manual_seed(0)
    sizes = {} if backend.name == "sm90" else {"widths": (16, 12), "dtype": torch.float32}
    return kda_inputs(backend.device, tokens, batch=batch, **{"heads": 4} | sizes | options)


def through_fla(**extra):
    def call(**x):
        arguments = fla_arguments(x) | extra
        values_first = extra.get("state_v_first", False)
        if values_first:
            arguments["initial_state"] = x["initial_state"].mT.contiguous()
        out, state = theirs.chunk_kda(**arguments)
        assert all(result.is_contiguous() for result in (out, state) if result is not None)
        return out, state.mT if values_first else state

    return call


def through_naive(q, k, v, g, beta, initial_state=None, output_final_state=False, **x):
    """FLA's own definitions, in fp32, a document at a time."""
    q, k, v, g, beta = (each.float() for each in (q, k, v, g, beta))
    if x.get("normalize"):
        q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    if x.get("gate") == "softplus":
        g = gates.naive_kda_gate(g, x["a_log"], x.get("dt_bias"))
    elif x.get("gate") == "bounded":
        g = gates.naive_kda_lowerbound_gate(g, x["a_log"], x["dt_bias"], x.get("lower_bound", -5))
    if "beta_limit" in x:
        beta = x["beta_limit"] * beta.sigmoid()
    bounds = x["offsets"].tolist() if "offsets" in x else [0, q.shape[1]]
    states = [None] * len(bounds) if initial_state is None else initial_state.split(len(q))
    outs, finals = zip(
        *(
            naive.naive_recurrent_kda(
                *(each[:, start:end] for each in (q, k, v, g, beta)), x.get("scale"), state, True
            )
            for (start, end), state in zip(pairwise(bounds), states, strict=False)
        ),
        strict=True,
    )
    return torch.cat(outs, dim=1), torch.cat(finals) if output_final_state else None


def check(inputs, **extra):
    with tercet.record_backends() as plans:
        actual = run_kda(through_fla(**extra), inputs)
    assert [plan.operator.endswith("_backward") for plan in plans] == [False, True]
    assert actual["out"].dtype == inputs["q"].dtype
    for expected in (expected_kda(inputs), run_kda(through_naive, inputs)):
        assert_kda_accurate(actual, expected, inputs["q"].dtype)


PACKED = {"batch": 1, "offsets": [0, 3, 3, 68, 70]}

# The sizes of the inputs, Tercet's options in them, and keywords that only FLA has.
OPTIONS = {
    "nothing fused": ({"gate": "given"}, {}, {}),
    "l2norm alone": ({"gate": "given"}, {"normalize": True}, {}),
    "sigmoid alone": ({"gate": "given"}, {"beta_limit": 1.0}, {}),
    "softplus gate": ({"gate": "softplus"}, {}, {}),
    "bounded gate": ({}, {"lower_bound": -2.0}, {"safe_gate": True}),
    "bounded gate, not called safe": ({}, {}, {}),
    "negative eigenvalues": ({}, {"beta_limit": 2.0}, {}),
    "scale": ({}, {"scale": 0.3}, {}),
    "grouped value heads": ({"heads": 2, "group": 3}, {}, {}),
    "states": ({"states": True}, {}, {}),
    "values first": ({"states": True}, {}, {"state_v_first": True}),
    "packed": (PACKED, {}, {}),
    "no recomputation": ({}, {}, {"disable_recompute": True, "chunk_size": 32}),
    "all that FLA's layer asks": (
        PACKED | {"heads": 2, "group": 2, "states": True},
        {"beta_limit": 2.0},
        {"safe_gate": True, "state_v_first": True},
    ),
}


@named(OPTIONS)
def test_options(backend, case):
    sizes, options, keywords = case
    check(inputs_for(backend, **sizes) | options, **keywords)


def test_gate_without_a_bias(backend):
    check(without(inputs_for(backend, gate="softplus"), "dt_bias"))


def test_every_parameter_by_position():
    inputs = inputs_for(Backend("cpu"), states=True, **PACKED) | {"scale": 0.3, "beta_limit": 2.0}

    def call(**x):
        bound = inspect.signature(theirs.chunk_kda).bind(**fla_arguments(x))
        bound.apply_defaults()
        return theirs.chunk_kda(*bound.args, **bound.kwargs)

    assert_identical(run_kda(call, inputs), run_kda(through_fla(), inputs))


def test_calls_without_gradients_come_ahead_of_flash_kda(monkeypatch):
    rival = importlib.import_module("fla.ops.kda.backends.flash_kda").FlashKDABackend
    for name in ("is_available", "is_enabled"):
        monkeypatch.setattr(rival, name, lambda _: True)
    monkeypatch.setattr(rival, "verify", lambda *_, **__: (True, None))
    monkeypatch.setattr(rival, "chunk_kda", lambda *_, **__: "FlashKDA")
    arguments = fla_arguments(inputs_for(Backend("cpu")))
    with torch.no_grad():
        out, _, states = theirs.chunk_kda(**arguments, return_intermediate_states=True)
        assert (out.shape, states.shape) == ((2, 70, 4, 12), (2, 2, 4, 16, 12))
        integration.disable()
        assert theirs.chunk_kda(**arguments) == "FlashKDA"


def test_off_and_on_again():
    inputs = inputs_for(Backend("cpu"))
    integration.enable()  # twice is once
    integration.disable()
    assert not integration.is_enabled()
    with pytest.raises(ReachedFla):
        through_fla()(**inputs)
    integration.enable()
    assert integration.is_enabled()
    check(inputs)


def test_backward_after_disable():
    def call(**x):
        results = through_fla()(**x)
        integration.disable()
        return results

    inputs = inputs_for(Backend("cpu"))
    assert_kda_accurate(run_kda(call, inputs), expected_kda(inputs), torch.float32)


@named(
    {
        "an option": ({"chunk_size": 16}, ValueError, "chunk_size must be 32 or 64"),
        "a type": ({"q": None}, TypeError, "q must be a"),
        "the kernels' check": ({"lower_bound": 1.0}, ValueError, "lower_bound must be negative"),
    }
)
def test_an_error_is_not_a_fallback(case):
    changes, error, message = case
    with pytest.raises(error, match=message):
        through_fla(**changes)(**inputs_for(Backend("cpu")))


def test_refuses_a_dispatcher_that_is_off(monkeypatch):
    integration.disable()
    dispatcher = sys.modules["fla.ops.backends" if IS_OLD else "fla.backends"]
    monkeypatch.setattr(dispatcher, "_DISPATCH_DISABLED", True)
    with pytest.raises(RuntimeError, match="FLA_DISABLE_BACKEND_DISPATCH=1"):
        integration.enable()
    assert not integration.is_enabled()


def test_refuses_an_option_that_it_does_not_know(monkeypatch):
    signature = inspect.signature(theirs.chunk_kda)
    *named_ones, others = signature.parameters.values()
    added = named_ones[-1].replace(name="use_magic")
    changed = signature.replace(parameters=[*named_ones, added, others])
    monkeypatch.setattr(theirs.chunk_kda, "__signature__", changed, raising=False)
    with pytest.raises(RuntimeError, match=r"needs fla-core 0\.5\.2 to 0\.6\.2, got .* use_magic"):
        integration.enable()


def test_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)
    with pytest.raises(ImportError, match=r"tercet\[fla\]"):
        integration.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("use_graph", [False, pytest.param(True, marks=NEW)])
def test_a_graph_follows_its_lengths(use_graph):
    if reason := why_unavailable("sm90"):
        pytest.skip(reason)
    inputs = inputs_for(Backend("sm90"), states=True, **PACKED)
    call = through_fla(use_graph=True, max_num_seqs=4) if use_graph else through_fla()
    run_kda(call, inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = run_kda(call, inputs)
    inputs["offsets"].copy_(torch.tensor([0, 40, 60, 60, 60]))
    graph.replay()
    assert_kda_accurate(actual, expected_kda(inputs))


@pytest.fixture(scope="module")
def delegated():
    """transformers' KDA as it is wherever FLA is installed, before conftest.py unwraps it."""
    return importlib.import_module(KIMI).chunk_kimi_delta_attention


def test_stock_kimi_linear(delegated, device, monkeypatch):
    model, ids = build("kimi_linear").to(device), tokens(2, 70).to(device)
    expected = step(model, ids)
    monkeypatch.setattr(f"{KIMI}.chunk_kimi_delta_attention", delegated)
    with tercet.record_backends() as plans:
        actual = step(model, ids)
    assert [plan.operator for plan in plans] == ["kda", "kda_backward"]
    assert_accurate(actual, expected, torch.float32)


def test_the_example():
    integration.disable()
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/fla/recall.py"))
    with tercet.record_backends() as plans:
        loss = example["main"]()
    assert {plan.operator for plan in plans} == {"kda", "kda_backward"}
    assert loss < 0.1 * math.log(example["PAIRS"])  # a guess among the row's values
