"""The dense warm-up: both statistics, and the loss with its gradients, against float64."""

import math

import pytest
import torch

import tercet
from support.backends import deterministic, host_threads
from support.checks import distill
from support.compare import assert_accurate, assert_close, assert_identical, assert_zero
from support.dense import check_warm_up, dense_inputs, warm_up
from support.inputs import in_float64, int32, named
from tercet import KeyRanges, Teacher, reference

CASES = {
    "one token": {"queries": 1, "keys": 1},
    "a strip and one query": {"queries": 129, "keys": 129},
    "DeepSeek's heads and widths": {"heads": 64, "widths": (128, 64), "teacher": (8, 8)},
    "joined RoPE": {"widths": (192, 0), "queries": 65, "keys": 300, "mask": None},
    "one RoPE key for all heads": {"widths": (128, 64), "teacher": (4, 4), "shared_rope": True},
    "GLM's heads and width": {"heads": 32, "widths": (256, 0)},
    "absorbed": {"widths": (512, 64), "teacher": (3, None)},
    "key heads that outlast the ring": {"teacher": (10, 2), "heads": 7},
    "heads in three groups, and odd widths": {"heads": 40, "widths": (40, 24), "teacher": (6, 3)},
    "more heads than a tile has pairs": {"heads": 130, "queries": 3},
    "more tiles than stages": {"keys": 1000, "queries": 9, "heads": 17},
    "documents": {"queries": 300, "keys": 300, "mask": "documents", "heads": 2},
    "a window": {"queries": 63, "keys": 500, "mask": "window"},
    "more queries than keys": {"queries": 200, "keys": 30},
    "random ranges in a batch": {"batch": 3, "mask": "random", "keys": 260},
    "fp16": {"dtype": torch.float16, "queries": 112, "heads": 8},
    "no queries": {"queries": 0},
    "no keys": {"keys": 0},
    "no batch": {"batch": 0},
}


@named(CASES)
def test_matches_float64(backend, case):
    check_warm_up(backend, dense_inputs(backend.device, **case))


@pytest.mark.sanitize
@named(
    {
        "one low strip": {"queries": 50, "widths": (128, 64)},
        "two strips": {"batch": 2, "queries": 5, "keys": 300, "widths": (512, 0), "mask": "random"},
    }
)
def test_every_kernel(gpu_backend, case):
    inputs = dense_inputs(gpu_backend.device, **{"keys": 140, "heads": 3} | case)
    check_warm_up(gpu_backend, inputs, reduction="sum")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [5, 32, 150])
def test_any_width_and_fp32(general_backend, dtype, width):
    sizes = {"queries": 70, "width": width, "widths": (width + 2, 3), "teacher": (4, 2)}
    inputs = dense_inputs(general_backend.device, dtype=dtype, batch=2, mask="random", **sizes)
    check_warm_up(general_backend, inputs)


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_host_threads_share_out_every_query(threads):
    inputs = dense_inputs("cpu", queries=400, keys=90, mask=None, heads=2, teacher=(1, 1))
    with host_threads(threads):
        check_warm_up(tercet, inputs)


@named(
    {
        "sum": {"reduction": "sum"},
        "mean": {"reduction": "mean"},
        "divisor": {"reduction": "mean", "divisor": 7.5},
        "normalized": {"normalize": True},
        "a negative scale": {"scale": -0.2},
    }
)
def test_options(backend, case):
    check_warm_up(backend, dense_inputs(backend.device, mask="documents"), **case)


def test_several_bands_of_strips(backend):
    sizes = {"queries": 2200, "keys": 130, "heads": 1, "teacher": (1, 1), "mask": "random"}
    check_warm_up(backend, dense_inputs(backend.device, **sizes))


def test_the_definition_is_the_sparse_one_over_every_key():
    x = in_float64(dense_inputs("cpu", teacher=(3, None), widths=(8, 4), mask="random", batch=2))
    options = {"q_rope": x["q_rope"], "k_rope": x["k_rope"]}
    lse = reference.sparse_attention(x["teacher_q"], x["teacher_k"], None, x["ranges"], **options)[
        1
    ]
    dense = reference.attention_statistics(x["teacher_q"], x["teacher_k"], x["ranges"], **options)
    assert_close(dense.lse, lse, 1e-12)
    inputs = {name: x[name] for name in ("q", "k", "weights", "ranges", "d_loss")}
    inputs |= {"target": Teacher(x["teacher_q"], x["teacher_k"], lse + x["excess"], **options)}
    inputs |= {"reduction": "none"}
    every = torch.arange(150, dtype=torch.int32).expand(2, 21, 150)
    expected = distill(reference, inputs | {"indices": every})
    for name, result in distill(reference, inputs).items():
        assert_close(result, expected[name], 1e-12, name)


def test_padding_and_unseen_keys_may_hold_nan(backend):
    clean = dense_inputs(backend.device, queries=40, keys=200, widths=(128, 64))
    start = int32([3] * 10 + [0] * 5 + [90] * 20 + [7] * 5, backend.device)
    end = int32([50] * 10 + [0] * 5 + [170] * 20 + [7] * 5, backend.device)
    clean["ranges"] = KeyRanges(start, end)
    key = torch.arange(200, device=backend.device)
    padding, unseen = start == end, ~((start[:, None] <= key) & (key < end[:, None])).any(dim=0)
    inputs = dict(clean)
    for name in clean.keys() - {"ranges"}:
        inputs[name] = clean[name].clone()
        inputs[name][unseen if name in ("k", "teacher_k", "k_rope") else padding] = torch.nan
    results = check_warm_up(backend, inputs, clean=clean)
    assert_zero(d_k=results.pop("d_k")[unseen], **{n: x[padding] for n, x in results.items()})


def test_a_nan_that_is_seen_shows(backend):
    inputs = dense_inputs(backend.device, queries=5, keys=5)
    inputs["k"][3, 0] = inputs["teacher_k"][4, 1, 0] = torch.nan
    results = warm_up(backend, inputs)
    assert results["loss"].isnan().tolist() == [False] * 3 + [True] * 2
    assert results["index_max"].isnan().tolist() == [False] * 3 + [True] * 2
    assert results["max"].isnan().nonzero().tolist() == [[4, 1]]
    assert results["d_q"][3:].isnan().any()


def test_a_badly_wrong_student_is_not_clipped(backend):
    q, k = torch.zeros(1, 1, 128), torch.zeros(2, 128)
    q[0, 0, :2], k[0, 0], k[1, 1] = 1, 1, 201  # with weight -1, the scores are -1 and -201
    q, k = (x.to(backend.device, torch.bfloat16) for x in (q, k))
    teacher = Teacher(0 * q, k, torch.full((1, 1), math.log(2), device=backend.device))
    weights = torch.full((1, 1), -1.0, device=backend.device)
    results = distill(backend, {"q": q, "k": k, "weights": weights, "target": teacher})
    assert_close(results["loss"], 99.307, 1e-5)
    assert_close(results["d_k"][:, 0], [-0.5, 0.5], 1e-6)


def test_fp16_keeps_tiny_gradients_for_a_loss_scale(backend):
    """Unscaled, ``dI w`` is near 1e-9 and the queries' gradient near 1e-8."""
    x = dense_inputs(backend.device, dtype=torch.float16, keys=600)
    x["weights"] *= 1e-5
    teacher = Teacher(x["teacher_q"], x["teacher_k"], 7 + x["excess"])
    inputs = {name: x[name] for name in ("q", "k", "weights", "ranges")}
    inputs |= {"reduction": "sum", "d_loss": torch.tensor(2.0**18, device=backend.device)}
    expected = distill(reference, in_float64(inputs) | {"target": teacher})
    assert_accurate(distill(backend, inputs | {"target": teacher}), expected)


def test_micro_batches_add_up_with_the_callers_divisor(backend):
    x = dense_inputs(backend.device, queries=256, keys=256, heads=2, teacher=(1, 1))
    whole = warm_up(backend, x, reduction="mean")
    parts = []
    for rows in (slice(64), slice(64, 256)):
        own = {name: x[name][rows] for name in ("q", "weights", "teacher_q", "excess")}
        own["ranges"] = KeyRanges(x["ranges"].start[rows], x["ranges"].end[rows])
        parts.append(warm_up(backend, x | own, reduction="mean", divisor=256))
    joined = {name: torch.cat([part[name] for part in parts]) for name in ("d_q", "d_weights")}
    joined |= {name: parts[0][name] + parts[1][name] for name in ("loss", "d_k")}
    assert_accurate(joined, {name: whole[name] for name in joined})


def test_bits_repeat(backend):
    inputs = dense_inputs(backend.device, queries=260, keys=40, mask=None, heads=2)
    with deterministic():
        first = warm_up(backend, inputs)
        assert_identical(warm_up(backend, inputs), first)


def test_strided_and_unaligned_views(backend):
    inputs = dense_inputs(backend.device, batch=2, widths=(128, 64))
    views = dict(inputs)
    fused = torch.cat([inputs["teacher_q"], inputs["q_rope"]], dim=-1)
    views["teacher_q"], views["q_rope"] = fused.split([128, 64], dim=-1)
    views["teacher_k"] = inputs["teacher_k"].transpose(1, 2).contiguous().transpose(1, 2)
    views["q"] = inputs["q"].transpose(0, 1).contiguous().transpose(0, 1)
    views["weights"] = inputs["weights"].mT.contiguous().mT
    flat = inputs["k"].flatten()
    views["k"] = torch.cat([flat[:1], flat])[1:].view_as(inputs["k"])
    with deterministic():
        assert_identical(warm_up(backend, views), warm_up(backend, inputs))


def test_one_key_may_stand_for_a_whole_row(backend):
    inputs = dense_inputs(backend.device, batch=2, widths=(128, 64))
    inputs["k_rope"] = inputs["k_rope"][:1, :1].expand_as(inputs["k_rope"])
    check_warm_up(backend, inputs)


def test_a_reduced_loss_computes_its_target_once():
    inputs = dense_inputs("cpu")
    for reduction, launches in (("mean", 1), ("none", 2)):
        with tercet.record_backends() as plans:
            warm_up(tercet, inputs, reduction=reduction)
        assert [plan.operator for plan in plans[2:]] == ["dense_loss"] * launches
