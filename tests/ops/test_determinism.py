"""Forward passes always repeat bit for bit; backward passes do on request, and stay accurate."""

from functools import partial

import pytest
import torch

import tercet
from support.backends import EMULATED, deterministic, host_threads
from support.checks import attend, check_attention, check_loss, distill
from support.compare import assert_accurate, assert_close, assert_identical
from support.dense import check_warm_up, dense_inputs
from support.inputs import attention_inputs, in_float64, loss_inputs, named
from support.operators import operators
from support.step import step, step_inputs
from tercet import reference

OPERATORS = {
    "attention": (attention_inputs, attend, "d_out", "d_kv"),
    "loss": (loss_inputs, distill, "d_loss", "d_k"),
}


@pytest.mark.parametrize("repeatable", [False, True], ids=["default", "deterministic"])
def test_ten_runs_over_64_shared_keys(backend, repeatable):
    queries = 200 if backend.name == "cpu" else 4096
    inputs = step_inputs(backend.device, queries, 64, mask=None)
    with deterministic(repeatable):
        first = step(backend, inputs, 64)
        first = {name: x for name, x in first.items() if repeatable or not name.startswith("d_")}
        for _ in range(9):
            again = step(backend, inputs, 64)
            assert_identical({name: again[name] for name in first}, first)


@pytest.mark.gpu
@pytest.mark.skipif(EMULATED, reason="needs a busy card")
@pytest.mark.parametrize("gpu_backend", ["sm90"], indirect=True)
@pytest.mark.parametrize("rope", [0, 64])
@pytest.mark.parametrize("repeatable", [False, True], ids=["default", "deterministic"])
def test_pairs_of_blocks_stay_in_order_while_adds_fill_their_queues(gpu_backend, rope, repeatable):
    """128 heads run in pairs of blocks, and 64 do not."""
    sizes = {"queries": 512, "heads": 128, "keys": 4096, "slots": 2048, "rope": rope}
    inputs = attention_inputs(gpu_backend.device, mask=None, **sizes)
    halves = [
        attend(gpu_backend, inputs | {name: inputs[name][:, heads] for name in ("q", "d_out")})
        for heads in (slice(64), slice(64, 128))
    ]
    with deterministic(repeatable):
        first, *others = (attend(gpu_backend, inputs) for _ in range(5))
    for again in others:
        assert_identical({"d_q": again["d_q"]}, {"d_q": first["d_q"]})
    assert_close(first["d_q"], torch.cat([half["d_q"] for half in halves], dim=1), 2e-3)
    assert_close(first["d_kv"], sum(half["d_kv"].double() for half in halves), 4e-3)


@named(
    {
        "lists": {"heads": 128},
        "separate_rope": {"separate_rope": True, "heads": 24, "dtype": torch.float16},
        "two_sets": {"rope": 0, "slots": None, "extra": (90, 70, "causal"), "sinks": True},
        "batched": {"batch": 3, "mask": "random"},
        "no_queries": {"queries": 0, "sinks": True},
        "sampled": {"batch": 2, "queries": 50, "mask": "documents"},
        "sampled_pairs": {"queries": 40, "heads": 128, "slots": 70, "dtype": torch.float16},
        "sampled_two_sets": {"queries": 70, "rope": 0, "slots": None, "extra": (90, 70, "causal")},
    }
)
def test_deterministic_attention_is_accurate(backend, case):
    check_attention(backend, attention_inputs(backend.device, **case), repeatable=True)


def test_each_key_keeps_its_accuracy_however_small_or_rare(backend):
    """Groups of keys differ by up to 2^15 in their gradients. Most have one query alone."""
    queries, groups, group_keys = 192, 3, 24
    inputs = attention_inputs(
        backend.device, queries=queries, keys=groups * group_keys + queries, slots=0, mask=None
    )
    query = torch.arange(queries, device=backend.device)[:, None]
    common = query % groups * group_keys + torch.arange(group_keys, device=backend.device)
    inputs["indices"] = torch.cat([common, groups * group_keys + query], dim=1).int()
    inputs["d_out"] *= (2.0 ** (-7.5 * (query % groups)))[..., None].bfloat16()
    with deterministic():
        actual = attend(backend, inputs)["d_kv"]
    expected = attend(reference, in_float64(inputs))["d_kv"]
    norms = expected.norm(dim=-1, keepdim=True)
    assert_close(actual / norms, expected / norms, 4e-3)


@pytest.mark.parametrize("sampled_size", [0, 2.0**-9, 2.0**-6, 2.0**-5, 2.0**-4, 1, 2.0**9])
def test_equal_adds_of_any_size_beside_the_sample_do_not_overflow(backend, sampled_size):
    """Every query adds the same to one key, except every 32nd, from which sm90 takes its unit."""
    queries = 2047
    inputs = attention_inputs(backend.device, queries=queries, heads=1, keys=1, slots=1, mask=None)
    inputs["indices"].zero_()
    inputs["d_out"] = inputs["d_out"][:1].repeat(queries, 1, 1)
    inputs["d_out"][31::32] *= sampled_size
    with deterministic():
        d_kv = attend(backend, inputs)["d_kv"]
    assert_close(d_kv[:, :512], inputs["d_out"].double().sum(dim=0), 4e-3)


@named(
    {
        "packed": {"heads": 64},
        "fp16": {"heads": 80, "dtype": torch.float16},
        "batched": {"batch": 3, "mask": "random"},
        "no_queries": {"queries": 0},
    }
)
def test_deterministic_loss_is_accurate(backend, case):
    check_loss(backend, loss_inputs(backend.device, **case), repeatable=True)


def test_deterministic_fp32_is_accurate(general_backend):
    device, options = general_backend.device, {"dtype": torch.float32, "slots": 70}
    check_attention(general_backend, attention_inputs(device, **options), repeatable=True)
    check_loss(general_backend, loss_inputs(device, **options), repeatable=True)


@named(OPERATORS)
@pytest.mark.parametrize("factor", [2.0**-50, 2.0**50, 0.0], ids=["tiny", "huge", "zero"])
@pytest.mark.parametrize("repeatable", [False, True], ids=["default", "deterministic"])
def test_upstream_gradients_of_any_size(backend, case, factor, repeatable):
    make_inputs, run, upstream, _ = case
    inputs = make_inputs(backend.device, queries=7)
    inputs[upstream] *= factor

    def unscaled(results):
        return {n: x.double() / (factor or 1) for n, x in results.items() if n.startswith("d_")}

    with deterministic(repeatable):
        actual = run(backend, inputs)
    assert_accurate(unscaled(actual), unscaled(run(reference, in_float64(inputs))))


@named(OPERATORS)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("repeatable", [False, True], ids=["default", "deterministic"])
def test_an_overflow_upstream_stays_visible_to_a_loss_scaler(backend, case, value, repeatable):
    make_inputs, run, upstream, key_gradient = case
    inputs = make_inputs(backend.device)
    inputs[upstream].view(-1)[-3] = value
    with deterministic(repeatable):
        results = run(backend, inputs)
    assert not results[key_gradient].isfinite().all()
    assert not results["d_q"].isfinite().all()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_number_of_host_threads(threads):
    inputs = step_inputs("cpu", 70, mask="documents")
    expected = step(tercet, inputs)
    with host_threads(threads), deterministic():
        first, second = step(tercet, inputs), step(tercet, inputs)
    assert_identical(first, second)
    assert_accurate(first, expected)


@operators(lambda operator: not operator.function.endswith("_backward"))
def test_host_threads_change_no_forward_pass(operator):
    inputs, results = operator.make("cpu", 70), []
    for threads in (1, 16):
        with host_threads(threads):
            results.append(operator.forward(tercet, inputs))
    assert_identical(*results)


@pytest.mark.parametrize("operator", ["attention", "loss", "dense_loss"])
def test_host_threads_that_share_one_key_gradient(operator):
    """Copies for 48 threads would pass 32 MiB. Every query adds to the same few keys."""
    thin_dense_inputs = partial(dense_inputs, heads=1, teacher=(1, 1), widths=(8, 0))
    make, check, sizes = {
        "attention": (attention_inputs, check_attention, {"keys": 400, "queries": 96, "heads": 2}),
        "loss": (loss_inputs, check_loss, {"keys": 2000, "queries": 96, "heads": 2}),
        "dense_loss": (thin_dense_inputs, check_warm_up, {"keys": 7000, "queries": 704}),
    }[operator]
    inputs = make("cpu", mask=None, dtype=torch.float32, **sizes)
    if "indices" in inputs:
        inputs["indices"] %= 7
    with host_threads(48):
        check(tercet, inputs)
