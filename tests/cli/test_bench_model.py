"""The benchmark's whole models, at small sizes."""

import functools
import importlib
import inspect
import re
import sys
from dataclasses import replace
from types import ModuleType

import pytest
import torch

from integrations.models import CONFIGS
from tercet.cli.bench import meters, model, model_problem, runner, tables
from tercet.cli.bench.contenders import TERCET, Contender
from tercet.cli.bench.model_problem import Model, Training
from tercet.cli.bench.results import Result
from tercet.cli.bench.runner import measure

SMALL = {"vocab_size": 64, "hidden_size": 32, "moe_intermediate_size": 16, "num_attention_heads": 2}


def shrunk(name):
    case = next(case for case in model.cases() if case.name == name)
    real = case.shape.model
    settings = CONFIGS[real.model_type] | real.settings | SMALL
    for unwanted in ("num_hidden_layers", "rope_parameters"):
        settings.pop(unwanted, None)
    small = Model(real.model_type, settings, checked=6)
    return replace(case, shape=Training(small, 19), device="cpu")


@pytest.fixture(autouse=True)
def fla_calls(monkeypatch):
    """Stands where transformers puts FLA's KDA, and counts its calls."""
    monkeypatch.setattr(meters, "_MAX_STEPS", 1)
    kimi = importlib.import_module("transformers.models.kimi_linear.modeling_kimi_linear")
    own, calls = inspect.unwrap(kimi.chunk_kimi_delta_attention), []

    @functools.wraps(own)
    def fla(*args, **options):
        calls.append(None)
        return own(*args, chunk_size=4, **options)

    monkeypatch.setattr(kimi, "chunk_kimi_delta_attention", fla)
    monkeypatch.setattr(kimi, "causal_conv1d_fn", inspect.unwrap(kimi.causal_conv1d_fn))
    monkeypatch.setitem(sys.modules, "fla.ops.kda", ModuleType("fla.ops.kda"))
    return calls


def row(case, *measurements):
    result = Result(case.name, "", "", case.passes, case.device, list(measurements))
    assert not result.failed
    return tables.row(result, None)


@pytest.mark.parametrize("name", ["model-v32-8k", "model-v4-8k", "model-kimi-8k"])
def test_stock_and_patched_pass_their_check(name, fla_calls):
    case, measurements = shrunk(name), []
    for contender in case.contenders:
        fla_calls.clear()
        found = measure(case, contender)
        assert (found.status, found.message) == ("ok", ""), contender
        assert found.errors.keys() == {"out", "d_self_attn", "d_mlp", "d_rest"}
        assert found.backend == ("cpu" if contender == TERCET else "")
        assert bool(fla_calls) == ("FLA" in contender.name)
        measurements.append(found)
    assert re.search(r"x stock.*\n +stock \(.*\) takes .*s and .*iB", row(case, *measurements))


def test_a_wrong_gradient_and_a_bad_last_token_fail():
    def steeper(problem):
        return lambda: (losses := problem.run(None)) + 1e-3 * (losses - losses.detach())

    def spoilt(problem):
        return lambda: problem.run(None).index_fill(1, torch.tensor(18), torch.nan)

    case = shrunk("model-v32-8k")
    assert measure(case, Contender("", steeper)).message.startswith("d_")
    assert measure(case, Contender("", spoilt)).message.startswith("out is off by inf")


def test_only_a_peer_may_run_out_of_memory():
    def too_large():
        raise torch.OutOfMemoryError

    case, greedy = shrunk("model-v32-8k"), Contender("stock", lambda problem: too_large)
    assert row(case, measure(case, TERCET), measure(case, greedy)).endswith("stock does not fit")
    with pytest.raises(torch.OutOfMemoryError):
        measure(replace(case, contenders=(greedy,)), greedy)


def test_transformers_and_fla_are_optional(monkeypatch):
    case = shrunk("model-kimi-8k")
    monkeypatch.setitem(sys.modules, "fla.ops.kda", None)
    assert measure(case, case.contenders[-1]).status == "missing"
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(runner, "_problems", {})
    monkeypatch.setattr(model_problem, "_weights", {})
    assert row(case, *(measure(case, who) for who in case.contenders)).endswith(" missing")
