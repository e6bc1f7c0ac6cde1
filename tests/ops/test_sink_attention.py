"""Parameter sinks against their definition, and their dropout."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tercet
from support.backends import why_unavailable
from support.checks import for_reference
from support.compare import assert_accurate, assert_close, assert_identical, assert_zero
from support.inputs import int32, named
from support.sinks import attend_with_sinks, check_sinks, sink_inputs
from tercet import KeyRanges, reference

FEW = {"queries": 5, "heads": 4}

CASES = {
    "model": {"queries": 6, "heads": 16, "sinks": 128},
    "separate rope, dropout": FEW | {"separate_rope": True, "keep_prob": 0.7, "sinks": 128},
    "fp16": FEW | {"dtype": torch.float16, "keep_prob": 0.5},
    "no rope": FEW | {"rope": 0},
    "values as narrow as the keys'": FEW | {"out_width": 512},
    "one sink": FEW | {"sinks": 1},
    "no sinks": FEW | {"sinks": 0},
    "values that end inside a panel": FEW | {"out_width": 520},
    "sinks that end inside a draw": FEW | {"sinks": 101, "keep_prob": 0.8},
    "one sink too many to fuse": FEW | {"sinks": 129},
    "sinks past a tile": {"queries": 3, "heads": 2, "sinks": 203, "keep_prob": 0.9},
    "queries past a tile": {"queries": 203, "heads": 2, "sinks": 9, "slots": 4, "keep_prob": 0.9},
    "several parts": {"queries": 175, "heads": 3, "sinks": 5, "slots": 2, "mask": "documents"},
    "sink heads": {"queries": 5, "heads": 6, "sink_heads": 3, "keep_prob": 0.6},
    "a sink head for each": FEW | {"sink_heads": 4},
    "batched": FEW | {"batch": 3, "sink_batch": 3, "mask": "random", "keep_prob": 0.6},
    "batched, shared sinks": FEW | {"batch": 2, "sink_heads": 2},
    "packed runs": {"queries": 9, "heads": 2, "sink_batch": 3, "keep_prob": 0.6},
    "two key sets": FEW | {"queries": 12, "mask": "random", "extra": (30, None, "documents")},
    "no mask": FEW | {"mask": None},
    "no keys": FEW | {"keys": 0, "mask": None},
    "no queries": FEW | {"queries": 0},
    "no batch": FEW | {"batch": 0, "sink_batch": 0},
}


@named(CASES)
def test_matches_the_definition(backend, case):
    check_sinks(backend, sink_inputs(backend.device, **case))


@pytest.mark.sanitize
@pytest.mark.parametrize(("sinks", "keep_residual"), [(11, False), (11, True), (131, True)])
def test_every_kernel(backend, sinks, keep_residual):
    sizes = {"queries": 3, "heads": 2, "sinks": sinks, "slots": 5, "separate_rope": True}
    inputs = sink_inputs(backend.device, **sizes, keep_prob=0.8, mask="documents")
    check_sinks(backend, inputs, keep_residual=keep_residual)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("latent", "rope", "out_width"), [(24, 8, 40), (13, 6, 19), (130, 0, 131)])
def test_any_width(general_backend, dtype, latent, rope, out_width):
    widths = {"latent": latent, "rope": rope, "out_width": out_width, "separate_rope": True}
    inputs = sink_inputs(general_backend.device, queries=70, heads=2, dtype=dtype, **widths)
    check_sinks(general_backend, inputs | {"keep_prob": 0.75})


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*takes the slower cuda backend")
@pytest.mark.parametrize(
    ("latent", "rope", "out_width"), [(24, 8, 40), (136, 72, 264), (72, 0, 72)]
)
def test_the_sinks_take_sm90_where_the_keys_cannot(latent, rope, out_width):
    """More tiles than a card has SMs, so that each block takes several."""
    if reason := why_unavailable("sm90"):
        pytest.skip(reason)
    widths = {"latent": latent, "rope": rope, "out_width": out_width, "separate_rope": True}
    sizes = {"queries": 400, "heads": 100, "sink_heads": 2, "sinks": 77, "mask": "documents"}
    inputs = sink_inputs("cuda", **sizes, **widths, keep_prob=0.75)
    with tercet.record_backends() as plans:
        check_sinks(tercet, inputs, keep_residual=True)
    assert {plan.backend for plan in plans if "sinks" in plan.operator} == {"sm90"}


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    batch=st.sampled_from([None, 1, 2]),
    queries=st.integers(1, 70),
    group=st.sampled_from([1, 3, 65]),
    sink_heads=st.integers(1, 2),
    sinks=st.integers(1, 37),
    latent=st.integers(2, 33),
    rope=st.integers(0, 9),
    keep_prob=st.sampled_from([1.0, 0.5]),
)
def test_random_shapes(group, **sizes):
    torch.manual_seed(0)
    sizes |= {"heads": group * sizes["sink_heads"], "sink_batch": sizes["batch"]}
    check_sinks(tercet, sink_inputs("cpu", mask="random", slots=5, dtype=torch.float32, **sizes))


@pytest.mark.large
def test_several_slabs(gpu_backend):
    """Scratch holds 6912 of these queries in the backward, and 13952 in the forward."""
    sizes = {"queries": 14100, "heads": 2, "sinks": 3200, "slots": 2, "mask": "random"}
    with tercet.record_backends() as plans:
        check_sinks(gpu_backend, sink_inputs(gpu_backend.device, **sizes, keep_prob=0.9))
    assert max(plan.workspace_bytes for plan in plans) < 600 << 20


@pytest.mark.large
def test_over_two_billion_elements(gpu_backend):
    """Only the last queries have a gradient, so even the sinks' equals that of those alone."""
    last = sink_inputs(gpu_backend.device, queries=8, heads=128, sinks=128, slots=4, mask=None)
    whole = last | {name: last[name].repeat(4096, 1, 1) for name in ("q", "d_out")}
    whole["indices"] = last["indices"].repeat(4096, 1)
    whole["d_out"][:-8] = 0
    actual = attend_with_sinks(gpu_backend, whole)
    for name in ("out", "lse", "key_lse", "key_max", "d_q"):
        actual[name] = actual[name][-8:]
    assert_accurate(actual, attend_with_sinks(reference, for_reference(last)))


def test_padding_is_never_read(backend):
    inputs = sink_inputs(backend.device, queries=20, heads=2, mask="documents", keep_prob=0.8)
    clean = attend_with_sinks(backend, inputs)
    inputs["q"][18:] = inputs["d_out"][18:] = torch.nan
    actual = check_sinks(backend, inputs)
    assert_zero(out=actual["out"][18:], d_q=actual["d_q"][18:])
    names = ("out", "d_q", "d_sink_keys", "d_sink_values")
    assert_identical(*({name: results[name] for name in names} for results in (actual, clean)))


def test_a_query_without_keys_attends_to_the_sinks(backend):
    inputs = sink_inputs(backend.device, queries=3, heads=2, sinks=4)
    inputs["q"].zero_()
    inputs["indices"][0] = -1
    inputs["ranges"] = KeyRanges(int32([0, 0, 0]), int32([9, 0, 0])).to(backend.device)
    inputs["live"] = torch.tensor([True, True, False], device=backend.device)
    actual = check_sinks(backend, inputs)
    mean = inputs["sink_values"].double().mean(dim=0).expand(2, 2, -1)
    assert_close(actual["out"][:2], mean, 5e-3)
    assert_zero(out=actual["out"][2])
    assert actual["key_lse"].isneginf().all()


def test_queries_that_are_not_live_keep_their_keys(backend):
    inputs = sink_inputs(backend.device, batch=2, **FEW)
    check_sinks(backend, inputs | {"live": torch.arange(5, device=backend.device) % 2 == 0})


@pytest.mark.parametrize("holder", ["sink_keys", "kv"])
def test_peaked_rows(backend, holder):
    """Each query has a sink or key that holds about 0.99 of every head's weight."""
    inputs = sink_inputs(backend.device, queries=12, heads=2, sinks=100, slots=None, mask=None)
    directions = torch.randn(12, 1, 576).sign().to(inputs["q"])
    inputs["q"] = 0.1 * inputs["q"] + directions
    inputs[holder][:12] = 0.42 * directions.view_as(inputs[holder][:12])
    actual = check_sinks(backend, inputs, keep_residual=True)
    assert (actual["lse"] - 0.42 * 24).max() < 0.2


@pytest.mark.parametrize("logit", [-300, 300])
def test_sinks_far_from_the_keys(backend, logit):
    inputs = sink_inputs(backend.device, **FEW)
    inputs["q"][..., -1] = 24
    inputs["sink_keys"][..., -1] = logit
    actual = attend_with_sinks(backend, inputs, keep_residual=True)
    expected = attend_with_sinks(reference, inputs)
    assert all(x.isfinite().all() for x in actual.values())
    assert_accurate(*({"out": x["out"], "lse": x["lse"]} for x in (actual, expected)))


def test_views(backend):
    """Slices of wider tensors, sinks expanded over the batch, and a gradient of stride 0."""
    inputs = sink_inputs(backend.device, batch=2, sink_batch=2, keep_prob=0.8, **FEW)
    fused = torch.cat([inputs["sink_keys"][:1], inputs["sink_values"][:1]], dim=-1)
    inputs["sink_keys"], inputs["sink_values"] = fused.expand(2, -1, -1, -1).chunk(2, dim=-1)
    inputs["q"] = inputs["q"].transpose(0, 2).contiguous().transpose(0, 2)
    inputs["d_out"] = inputs["d_out"][0, 0, 0, 0].expand_as(inputs["d_out"])
    check_sinks(backend, inputs)


def test_one_row_for_every_query_and_head(backend):
    inputs = sink_inputs(backend.device, batch=2, **FEW)
    check_sinks(
        backend, inputs | {x: inputs[x][0, 0, 0].expand_as(inputs[x]) for x in ("q", "d_out")}
    )


def test_the_sinks_gradients_always_repeat(backend):
    inputs = sink_inputs(backend.device, queries=130, heads=4, slots=1, keep_prob=0.8)
    first, second = (attend_with_sinks(backend, inputs) for _ in range(2))
    names = ("out", "lse", "d_sink_keys", "d_sink_values")
    assert_identical(*({name: results[name] for name in names} for results in (first, second)))


def test_philox_gives_its_published_answer():
    """At the counter and key 0, its words are known; a word is kept from just above its value."""
    for sink, word in enumerate([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]):
        below, above = (
            reference.sink_dropout_mask(int32([0, 0]), int32([0]), 1, 4, limit / 2**32)[0, 0, sink]
            for limit in (word, word + 1)
        )
        assert (below, above) == (False, True)


def test_every_backend_has_the_same_mask(backend):
    """With equal logits and one channel for each sink's value, the output is the mask."""
    inputs = sink_inputs(
        backend.device, batch=2, **FEW, sinks=150, keys=0, mask=None, keep_prob=0.3
    )
    inputs["q"].zero_()
    inputs["sink_values"] = torch.eye(150, 576).to(inputs["q"])[:, None]
    kept = attend_with_sinks(backend, inputs)["out"][..., :150].flatten(0, 1) > 0
    queries = torch.arange(10, device=backend.device)
    assert torch.equal(kept, reference.sink_dropout_mask(inputs["seed"], queries, 4, 150, 0.3))
    assert abs(kept.float().mean() - 0.3) < 0.02
