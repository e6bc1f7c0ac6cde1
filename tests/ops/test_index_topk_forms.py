"""index_topk over FP8 and paged keys."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tercet
from support.checks import assert_best_keys
from support.compare import assert_identical
from support.inputs import (
    FP8,
    in_float64,
    indexer_inputs,
    int32,
    moved,
    named,
    paged,
    whole_numbers,
)
from tercet import KeyRanges, reference

BY_SCORE = {"order": "score", "return_scores": True}


def quantized(inputs):
    (q, q_scales), (k, k_scales) = (reference.quantize_fp8(inputs[name]) for name in ("q", "k"))
    return inputs | {"q": q, "k": k, "q_scales": q_scales, "k_scales": k_scales}


def fp8_inputs(**sizes):
    return whole_numbers(indexer_inputs("cpu", **sizes))


def picks(backend, inputs, topk=70):
    indices, scores = backend.index_topk(**moved(inputs, backend.device), topk=topk, **BY_SCORE)
    return {"indices": indices.cpu(), "scores": scores.cpu()}


def true_picks(inputs, topk=70):
    indices, scores = reference.index_topk(**in_float64(inputs), topk=topk, **BY_SCORE)
    return {"indices": indices, "scores": scores}


@named(
    {
        "5_heads": {"heads": 5},
        "32_heads": {"heads": 32, "mask": "random"},
        "64_heads": {"heads": 64, "batch": 2, "queries": 9},
        "80_heads": {"heads": 80, "queries": 9},
        "two_chunks": {"keys": 4200, "mask": None},
        "no_keys": {"keys": 0},
        "no_queries": {"queries": 0},
    }
)
def test_fp8_whole_numbers_match_the_reference_in_every_tie(backend, case):
    inputs = fp8_inputs(**case)
    assert_identical(picks(backend, inputs), true_picks(inputs))


@pytest.mark.parametrize("heads", [1, 16, 64])
def test_quantised_inputs_are_within_the_documented_error(backend, heads):
    plain = indexer_inputs("cpu", heads=heads)
    plain["k"] *= torch.rand(len(plain["k"]), 1) + 0.5
    inputs = quantized(plain)
    found, exact = picks(backend, inputs), in_float64(inputs)
    exact |= {name: exact[name] * exact[f"{name}_scales"][..., None] for name in ("q", "k")}
    if backend.name != "sm90":
        assert_best_keys(exact, found["indices"], found["scores"], "score")
        return
    truth = reference.index_scores(exact["q"], exact["k"], exact["weights"])
    largest = truth.abs().amax(-1, keepdim=True)
    picked = truth.gather(-1, found["indices"].long())
    assert ((found["scores"] - picked).abs() / largest).max() < 2e-3
    assert ((true_picks(inputs)["scores"] - picked).abs() / largest).max() < 2e-3


@pytest.mark.parametrize("width", [1, 37, 200])
def test_fp8_of_any_width(general_backend, width):
    inputs = fp8_inputs(width=width, heads=5, batch=2)
    assert_identical(picks(general_backend, inputs), true_picks(inputs))


def test_every_fp8_value_is_read_exactly(backend):
    codes = torch.arange(256, dtype=torch.uint8)
    k = torch.zeros(256, 128, dtype=torch.uint8).scatter_(
        1, codes[:, None].long() % 128, codes[:, None]
    )
    q, weights = (
        torch.tensor([1.0, -1.0])[None, :, None].expand(1, 2, 128),
        torch.tensor([[1.0, -1.0]]),
    )
    inputs = {"q": q.to(FP8), "k": k.view(FP8), "weights": weights, "k_scales": torch.ones(256)}
    _, scores = backend.index_topk(**moved(inputs, backend.device), topk=256, return_scores=True)
    torch.testing.assert_close(
        scores[0].cpu(), codes.view(FP8).float(), rtol=0, atol=0, equal_nan=True
    )


def test_fp8_queries_span_several_slabs(gpu_backend):
    if gpu_backend.device.type == "cpu":
        pytest.skip("too slow for the emulator")
    inputs = moved(fp8_inputs(batch=2, queries=1100, keys=40000, heads=2), gpu_backend.device)
    assert_identical(picks(gpu_backend, inputs), true_picks(inputs))
    torch.cuda.empty_cache()


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize(("size", "batch"), [(1, None), (16, 2), (100, 2), (1024, None)])
def test_paged_keys_give_the_bits_of_plain_ones(backend, size, batch, fp8):
    inputs = indexer_inputs("cpu", batch=batch, keys=333, mask="random")
    inputs = quantized(inputs) if fp8 else inputs
    assert_identical(picks(backend, paged(inputs, size)), picks(backend, inputs))


def test_paged_keys_match_the_reference_without_a_mask(backend):
    inputs = paged(fp8_inputs(batch=2, keys=96, mask=None), 32)
    assert_identical(picks(backend, inputs), true_picks(inputs))


def test_paged_fp32_of_any_width(general_backend):
    inputs = indexer_inputs("cpu", width=37, dtype=torch.float32)
    assert_identical(picks(general_backend, paged(inputs, 48)), picks(general_backend, inputs))


def test_a_cache_may_keep_each_block_s_scales_after_its_keys(backend):
    inputs = paged(fp8_inputs(keys=200), 16)
    parts = inputs["k"].view(torch.uint8).flatten(1), inputs["k_scales"].view(torch.uint8)
    cache = torch.cat(parts, dim=1).to(backend.device)
    k, k_scales = cache[:, :2048].view(FP8).unflatten(1, (16, 128)), cache[:, 2048:]
    views = {"k": k, "k_scales": k_scales.view(torch.float32)}
    assert_identical(picks(backend, inputs | views), picks(backend, inputs))


@pytest.mark.sanitize
@pytest.mark.parametrize("heads", [5, 24, 70])
def test_entries_for_hidden_keys_may_hold_anything(backend, heads):
    inputs = fp8_inputs(queries=3, heads=heads, keys=150)
    inputs["ranges"] = KeyRanges(int32([20, 30, 0]), int32([100, 110, 0]))
    broken = paged(inputs, 16)
    broken["block_table"][[0, 7, 8, 9]] = int32([-1, 12, 2**31 - 1, -(2**31)])
    assert_identical(picks(backend, broken), true_picks(inputs))


def test_fp8_pages_compile_and_pass_through_autocast(device):
    inputs = moved(paged(fp8_inputs(batch=2, keys=40), 16), device)
    with FlopCounterMode(display=False) as counter:
        expected = tercet.index_topk(**inputs, topk=9)
    assert counter.get_total_flops() == 2 * inputs["q"].numel() * 48
    compiled = torch.compile(tercet.index_topk, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.autocast(device.type, torch.bfloat16):
        assert_identical({"indices": compiled(**inputs, topk=9)}, {"indices": expected})


@named(
    {
        "no_scales": ({"k_scales": None}, "k_scales must be given exactly when q and k are float8"),
        "stray_scales": (
            {"q": torch.ones(21, 16, 128), "q_scales": None},
            "k_scales must be given exactly when .* got them with another type",
        ),
        "stray_q_scales": ({"q": torch.ones(21, 16, 128)}, "q_scales must come with a float8"),
        "q_scales": ({"q_scales": torch.ones(21)}, r"q_scales must be float32 \[21, 16\]"),
        "k_scales": ({"k_scales": torch.ones(5)}, r"k_scales must be float32 \[5, 16\]"),
        "mixed": ({"k": torch.ones(5, 16, 128)}, r"k must be float8_e4m3fn \[5, 16, 128\]"),
        "no_pool": ({"k": torch.ones(48, 128).to(FP8)}, "k must have 3 to 4 dimensions"),
        "table_type": ({"block_table": torch.arange(3)}, r"block_table must be int32 \[3\]"),
        "missing_block": (
            {"block_table": int32([0, 1, 5])},
            "block_table must be from 0 to 4 where keys are visible, got 5 at entry 2",
        ),
    }
)
def test_bad_input_is_named(case):
    changes, message = case
    with pytest.raises(ValueError, match=message):
        tercet.index_topk(**paged(fp8_inputs(keys=40), 16) | changes, topk=4)
