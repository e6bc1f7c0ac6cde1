"""Attention with missing keys, sinks and peaked rows, mostly on values worked by hand."""

import math

import pytest
import torch

from support.checks import attend, check_attention, check_target
from support.compare import assert_accurate, assert_close, assert_identical, assert_zero
from support.inputs import attention_inputs, int32, moved


def uniform_inputs(device, kv, indices):
    """With q = 0 every listed key has the same weight. The upstream gradient is 1."""
    inputs = {
        "q": torch.zeros(len(indices), 16, kv.shape[-1], dtype=torch.bfloat16),
        "kv": kv.bfloat16(),
        "indices": int32(indices),
        "ranges": None,
        "value_dim": 512,
        "d_out": torch.ones(len(indices), 16, 512, dtype=torch.bfloat16),
    }
    return moved(inputs, device)


def test_dead_slots_read_no_key(backend):
    kv = torch.arange(1.0, 9)[:, None].repeat(1, 576)
    kv[[0, 7]] = torch.nan
    inputs = uniform_inputs(backend.device, kv, [[1, -1, 3] + [-1] * 61])
    results = check_attention(backend, inputs)
    assert_close(results["out"], 3, 1e-5, "out")
    assert_close(results["lse"], math.log(2), 1e-5, "lse")
    assert_zero(d_kv=results["d_kv"][[0, 2, 4, 5, 6, 7]])
    assert_close(check_target(backend, inputs)[0, :4], [0.5, 0, 0.5, 0], 1e-5, "target")


@pytest.mark.parametrize("slots", [150, None], ids=["lists", "ranges"])
def test_keys_outside_the_range_are_not_read(backend, slots):
    inputs = attention_inputs(backend.device, slots=slots)
    inputs["ranges"].start.fill_(7)
    inputs["ranges"].end.fill_(250)
    inputs["kv"][:7] = inputs["kv"][250:] = torch.nan
    d_kv = check_attention(backend, inputs)["d_kv"]
    assert_zero(before=d_kv[:7], after=d_kv[250:])


def test_a_repeated_key_counts_each_time(backend):
    kv = torch.tensor([[1.0], [5.0]]).repeat(1, 576)
    results = attend(backend, uniform_inputs(backend.device, kv, [[0, 1, 0, 0]]))
    assert_close(results["out"], 2, 1e-5, "out")
    assert_close(results["d_kv"][:, :512], [[12], [4]], 1e-5, "d_kv")


@pytest.mark.parametrize("sinks", [False, True], ids=["plain", "sinks"])
@pytest.mark.parametrize("empty", [[1], [0, 1, 2]], ids=["middle", "all"])
def test_queries_without_keys(backend, empty, sinks):
    inputs = attention_inputs(backend.device, queries=3, sinks=sinks, mask=None)
    inputs["indices"][empty] = -1
    results = check_attention(backend, inputs)
    assert_zero(out=results["out"][empty], d_q=results["d_q"][empty])
    lse = inputs["sinks"].tolist() if sinks else -math.inf
    assert_close(results["lse"][empty], lse, 1e-5, "lse")

    others = [query for query in range(3) if query not in empty]
    without = attend(backend, inputs | {n: inputs[n][others] for n in ("q", "indices", "d_out")})
    shared = {name: without[name] for name in ("d_kv", "d_sinks") if name in without}
    (assert_accurate if others else assert_identical)({n: results[n] for n in shared}, shared)


@pytest.mark.parametrize("width", [512, 576])
def test_a_sink_takes_its_share(backend, width):
    inputs = uniform_inputs(backend.device, torch.ones(3, width), [[0, 1, 2]])
    results = attend(backend, inputs | {"sinks": torch.zeros(16, device=backend.device)})
    assert_close(results["out"], 0.75, 1e-5, "out")
    assert_close(results["lse"], math.log(4), 1e-5, "lse")
    assert_close(results["d_sinks"], -96, 1e-5, "d_sinks")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_the_residual_keeps_peaked_rows_accurate(backend, dtype):
    inputs = attention_inputs("cpu", keys=256, slots=None, mask=None, scale=1 / 24, dtype=dtype)
    q, kv = inputs["q"], inputs["kv"]
    # The last channel lifts key 77 to 99 times the weight of the others together.
    kv[:, -1] = 0
    logits = q.double() @ kv.double().T / 24
    peak = logits[..., 77].clone()
    logits[..., 77] = -torch.inf
    q[..., -1], kv[77, -1] = math.log(99) + logits.logsumexp(dim=-1) - peak, 24
    assert_close((q.double() @ kv.double().T / 24).softmax(dim=-1)[..., 77], 0.99, 1e-3)

    check_attention(backend, moved(inputs, backend.device), keep_residual=True)


def test_key_gradients_are_summed_in_fp32(backend):
    inputs = uniform_inputs(backend.device, torch.randn(4, 576), [[0]] * 4096)
    d_kv = attend(backend, inputs)["d_kv"]
    assert_identical({"d_kv": d_kv[0, :512]}, {"d_kv": 65536})
    assert_zero(rope=d_kv[0, 512:], other_keys=d_kv[1:])
