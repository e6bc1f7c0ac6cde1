"""indexer_loss and its gradients against the float64 reference, and on values worked by hand."""

import math

import pytest
import torch

from support.checks import attend, check_loss, distill, teacher_of
from support.compare import assert_accurate, assert_close, assert_zero
from support.inputs import attention_inputs, in_float64, int32, loss_inputs, moved, named
from tercet import KeyRanges, KeySet, Teacher, reference


@pytest.mark.parametrize("heads", [1, 5, 16, 32, 64, 80])
def test_head_counts(backend, heads):
    check_loss(backend, loss_inputs(backend.device, heads=heads))


@pytest.mark.parametrize("slots", [0, 1, 2, 64, 65, 100, 128, 256, 2176])
def test_list_lengths(backend, slots):
    check_loss(backend, loss_inputs(backend.device, queries=9, slots=slots))


@named(
    {
        "no_mask": {"mask": None},
        "window": {"mask": "window"},
        "documents": {"mask": "documents"},
        "batched": {"batch": 3},
        "batched_any_ranges": {"batch": 3, "mask": "random"},
        "many_uneven_and_empty_rows": {"queries": 900, "slots": 140, "mask": "random"},
        "fp16": {"dtype": torch.float16, "heads": 64},
        "no_queries": {"queries": 0},
        "no_keys": {"keys": 0},
        "no_batch_rows": {"batch": 0},
    }
)
@pytest.mark.parametrize("normalize", [False, True], ids=["by_mass", "normalized"])
def test_masks_and_layouts(backend, case, normalize):
    check_loss(backend, loss_inputs(backend.device, **case) | {"normalize": normalize})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("width", [1, 37, 128, 200])
def test_any_width_and_fp32(general_backend, width, dtype):
    inputs = loss_inputs(general_backend.device, width=width, heads=5, slots=70, dtype=dtype)
    check_loss(general_backend, inputs)


@pytest.mark.parametrize("normalize", [False, True], ids=["by_mass", "normalized"])
def test_zero_targets_add_nothing_and_dead_slots_are_ignored(backend, normalize):
    inputs = loss_inputs(backend.device) | {"normalize": normalize}
    inputs["target"][:, ::3] = inputs["target"][4] = 0
    inputs["target"].masked_fill_(inputs["indices"] < 0, torch.nan)
    results = check_loss(backend, inputs)
    assert_zero(**{name: results[name][4] for name in ("loss", "d_q", "d_weights")})


def test_the_relu_has_no_slope_at_zero(backend):
    inputs = loss_inputs(backend.device)
    inputs["q"], inputs["k"] = (inputs[name].mul(0.4).round() for name in ("q", "k"))
    check_loss(backend, inputs)


def test_weights_may_be_16_bit(backend):
    inputs = loss_inputs(backend.device)
    inputs["weights"] = inputs["weights"].bfloat16()
    assert check_loss(backend, inputs)["d_weights"].dtype == torch.bfloat16


@named(
    {
        "sum": ({"reduction": "sum"}, "documents", 1),
        "mean_of_all_rows": ({"reduction": "mean"}, None, 40),
        "mean_without_padding": ({"reduction": "mean"}, "documents", 36),
        "divisor": ({"reduction": "mean", "divisor": 7.5}, "documents", 7.5),
        "tensor_divisor": ({"reduction": "mean", "divisor": torch.tensor([5])}, "documents", 5),
    }
)
def test_reductions(backend, case):
    options, mask, divisor = case
    inputs = loss_inputs(backend.device, batch=2, queries=20, mask=mask)
    losses = distill(backend, inputs)["loss"]
    reduced = check_loss(backend, inputs | moved(options, backend.device) | {"d_loss": None})
    assert_close(reduced["loss"], losses.sum() / divisor, 1e-6)


def test_the_mean_of_no_rows_is_zero(backend):
    inputs = loss_inputs(backend.device, keys=0) | {"reduction": "mean", "d_loss": None}
    assert_zero(**distill(backend, inputs))


@pytest.mark.parametrize("loss_scale", [2.0**10, 2.0**16])
def test_fp16_with_a_mean_and_a_loss_scale(backend, loss_scale):
    inputs = loss_inputs(backend.device, heads=64, slots=1024, keys=2000, dtype=torch.float16)
    d_loss = torch.tensor(loss_scale, device=backend.device)
    check_loss(backend, inputs | {"reduction": "mean", "divisor": 4096, "d_loss": d_loss})


@named({"576": {}, "512_and_64": {"separate_rope": True}, "sinks": {"rope": 0, "sinks": True}})
def test_a_teacher_in_place_of_the_target(backend, case):
    attention = attention_inputs(backend.device, mask="documents", **case)
    lse = attend(backend, attention)["lse"]
    inputs = loss_inputs(backend.device, queries=13, keys=300)
    inputs |= {name: attention[name] for name in ("indices", "ranges")}
    actual = distill(backend, inputs | {"target": teacher_of(attention, lse)})
    exact = in_float64(inputs) | {"target": teacher_of(in_float64(attention), lse)}
    assert_accurate(actual, distill(reference, exact))


def test_the_target_gets_no_gradient(backend):
    inputs = loss_inputs(backend.device)
    del inputs["d_loss"]
    inputs["target"].requires_grad_()
    assert not backend.indexer_loss(**inputs).requires_grad


def test_the_teacher_counts_the_mass_of_the_window_and_the_sink(backend):
    # Channel h of a key is head h's logit, in units of log 3.
    q = torch.eye(2, 512)[None]
    compressed, window = torch.eye(2, 512), torch.zeros(1, 512)
    q, compressed, window = (x.to(backend.device, torch.bfloat16) for x in (q, compressed, window))
    indices, scale = int32([[0, 1]], backend.device), math.log(3)
    sinks = torch.tensor([4.0 - 1, 76.0 - 1], device=backend.device).log()

    def teacher(**others):
        _, lse = backend.sparse_attention(q, compressed, indices, scale=scale, **others)
        target = backend.attention_target(Teacher(q, compressed, lse, scale=scale), indices)
        return target / target.sum()

    assert_close(teacher(extra_keys=KeySet(window), sinks=sinks), [0.7045, 0.2955], 2e-4)
    assert_close(teacher(), [0.5, 0.5], 1e-5)


def test_micro_batches_add_up_to_the_whole(backend):
    inputs = loss_inputs(backend.device, queries=256, keys=256, slots=64)
    inputs |= {"reduction": "mean", "d_loss": torch.tensor(0.25, device=backend.device)}
    whole = check_loss(backend, inputs)

    def micro_batch(rows):
        part = {name: inputs[name][rows] for name in ("q", "weights", "indices", "target")}
        ranges = KeyRanges(inputs["ranges"].start[rows], inputs["ranges"].end[rows])
        return distill(backend, inputs | part | {"ranges": ranges, "divisor": 256})

    first, second = micro_batch(slice(64)), micro_batch(slice(64, 256))
    combined = {name: first[name].float() + second[name] for name in ("loss", "d_k")}
    combined |= {name: torch.cat([first[name], second[name]]) for name in ("d_q", "d_weights")}
    assert_accurate(combined, whole)
    unscaled = distill(backend, inputs | {"d_loss": None})
    assert_close(whole["d_weights"], 0.25 * unscaled["d_weights"], 1e-5)


def test_a_badly_wrong_student_is_not_clipped(backend):
    # Head j fires on key j alone, so its weight is that key's logit.
    inputs = {
        "q": torch.eye(2, 128)[None].bfloat16(),
        "k": torch.eye(2, 128).bfloat16(),
        "weights": torch.tensor([[0.0, -200.0]]),
        "target": torch.tensor([[0.5, 0.5]]),
        "indices": int32([[0, 1]]),
    }
    results = check_loss(backend, moved(inputs, backend.device))
    assert_close(results["loss"], 99.307, 1e-5)
    assert_close(results["d_weights"], [0.5, -0.5], 1e-5)
