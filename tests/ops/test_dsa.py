"""The whole step: its results, the KL's two forms, and the hard inputs that reach it."""

import math
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tercet
from support.backends import deterministic
from support.checks import gradients
from support.compare import assert_accurate, assert_close, assert_identical, assert_zero
from support.dsa import V4, call, check_dsa, dsa_inputs, train, trainable
from support.inputs import int32, key_lists, named
from tercet import KeyRanges, KeySet

INDEXER = ("index_q", "index_k", "index_weights")
PER_QUERY = ("q", "index_q", "index_weights", "d_out", "d_term")


@named(
    {
        "V3.2": {"heads": 128, "queries": 5, "keys": 90, "topk": 70},
        "V4": V4,
        "batched, with separate RoPE": {"batch": 2, "separate_rope": True, "mask": "random"},
        "documents in fp16": {"queries": 21, "mask": "documents", "dtype": torch.float16},
        "one token": {"queries": 1, "mask": None},
        "no tokens": {"queries": 0},
        "no keys to pick": V4 | {"keys": 0},
    }
)
@pytest.mark.parametrize("return_kl", [False, True])
def test_a_step_is_its_three_operators(backend, case, return_kl):
    inputs = dsa_inputs(backend.device, **case) | {"return_kl": return_kl}
    actual = check_dsa(backend, inputs)
    picks = backend.index_topk(*(inputs[x] for x in INDEXER), inputs["topk"], inputs["ranges"])
    assert_identical({"indices": actual["indices"]}, {"indices": picks})
    assert_zero(kl_term=actual["kl_term"])
    assert ("kl" in actual) == return_kl


def test_any_width_and_fp32(general_backend):
    inputs = dsa_inputs(general_backend.device, latent=24, rope=8, dtype=torch.float32)
    check_dsa(general_backend, inputs | {"return_kl": False, "normalize": True})


@named({"mean": {}, "sum": {"reduction": "sum"}, "divisor": {"divisor": 40, "normalize": True}})
def test_reductions(backend, case):
    inputs = dsa_inputs(backend.device, mask="random", **V4) | {"reduction": "mean"}
    check_dsa(backend, inputs | case | {"d_term": torch.tensor(0.25, device=backend.device)})


def test_given_picks_run_no_top_k_and_the_teacher_no_gather(backend):
    inputs = dsa_inputs(backend.device)
    indices = key_lists((9,), 30, 50).to(backend.device)
    with tercet.record_backends() as plans:
        actual = check_dsa(backend, inputs | {"topk": None, "indices": indices})
    assert torch.equal(actual["indices"], indices)
    attention, loss = ["sparse_attention", "indexer_loss"]
    assert [plan.operator for plan in plans] == [
        attention,
        f"{attention}_backward",
        loss,
        f"{loss}_backward",
    ]


@pytest.mark.parametrize("frozen", [False, True], ids=["by its loss", "by freezing"])
@pytest.mark.parametrize("part", ["attention", "indexer"])
def test_either_part_trains_alone(backend, part, frozen):
    inputs = dsa_inputs(backend.device, **V4)
    expected = train(backend.dsa, inputs)
    leaves = trainable(inputs)
    own = {name: x for name, x in leaves.items() if (name in INDEXER) == (part == "indexer")}
    step = call(backend.dsa, inputs | (own if frozen else leaves))
    terms = {
        "attention": (step.out * inputs["d_out"]).sum(),
        "indexer": (step.kl_term * inputs["d_term"]).sum(),
    }
    with tercet.record_backends() as plans:
        actual = gradients(sum(terms.values()) if frozen else terms[part], own, None)
    assert_accurate(actual, {name: expected[name] for name in actual})
    unneeded = "indexer_loss" if part == "attention" else "sparse_attention_backward"
    assert unneeded not in {plan.operator for plan in plans}


def test_the_teacher_counts_the_mass_of_the_window_and_the_sink(backend):
    # Channel h of a key is head h's logit, in units of log 3. The indexer's head h scores key h,
    # so a weight's gradient is the student's 0.5 less the teacher's probability.
    q, kv, window = torch.eye(2, 512)[None], torch.eye(2, 512), torch.zeros(1, 512)
    index_q, index_k = torch.eye(2, 128)[None], torch.eye(2, 128)
    *operands, window = (
        x.to(backend.device, torch.bfloat16).requires_grad_()
        for x in (q, kv, index_q, index_k, window)
    )
    sinks = torch.tensor([4.0 - 1, 76.0 - 1], device=backend.device).log()

    def teacher(**others):
        weights = torch.ones(1, 2, device=backend.device, requires_grad=True)
        step = backend.dsa(*operands, weights, 2, scale=math.log(3), normalize=True, **others)
        (step.out.sum() + step.kl_term).backward()
        return 0.5 - weights.grad

    assert_close(teacher(extra_keys=KeySet(window), sinks=sinks), [0.7045, 0.2955], 2e-4)
    assert_close(teacher(), [0.5, 0.5], 1e-5)


def test_micro_batches_add_up_to_the_whole(backend):
    inputs = dsa_inputs(backend.device, queries=32, keys=32, topk=8) | {"reduction": "mean"}
    inputs["d_term"] = torch.tensor(0.25, device=backend.device)
    whole = check_dsa(backend, inputs)

    def micro_batch(rows):
        part = {name: inputs[name][rows] for name in PER_QUERY[:-1]}
        ranges = KeyRanges(inputs["ranges"].start[rows], inputs["ranges"].end[rows])
        return train(backend.dsa, inputs | part | {"ranges": ranges, "divisor": 32})

    first, second = micro_batch(slice(8)), micro_batch(slice(8, 32))
    combined = {name: first[name].float() + second[name] for name in ("d_kv", "d_index_k")}
    combined["d_index_q"] = torch.cat([first["d_index_q"], second["d_index_q"]])
    assert_accurate(combined, {name: whole[name] for name in combined})


def test_compressed_documents_equal_separate_calls_and_padding_may_hold_nan(backend):
    device, offsets, key_offsets = backend.device, [0, 3, 13, 20], [0, 0, 2, 3]
    sizes = {"queries": 24, "keys": 6, "topk": 2, "extra": (24, None, None)}
    inputs = dsa_inputs(device, **V4 | sizes)
    for name in (*PER_QUERY, "extra_kv"):
        inputs[name][20:] = torch.nan
    inputs["kv"][3:] = inputs["index_k"][3:] = torch.nan

    def run(rows, keys, bounds):
        part = {name: inputs[name][rows] for name in (*PER_QUERY, "extra_kv")}
        part |= {name: inputs[name][keys] for name in ("kv", "index_k")}
        length, bounds = len(part["q"]), int32(bounds, device)
        part["ranges"] = KeyRanges.from_offsets(bounds, length, ratio=4)
        part["extra_ranges"] = KeyRanges.from_offsets(bounds, length, window=4)
        return train(backend.dsa, inputs | part)

    packed = run(slice(24), slice(6), offsets)
    parts = [
        run(slice(first, end), slice(*keys), [0, end - first])
        for (first, end), keys in zip(pairwise(offsets), pairwise(key_offsets), strict=True)
    ]
    assert_close(packed.pop("d_sinks"), sum(part["d_sinks"] for part in parts), 1e-5)
    for name in packed.keys() - {"indices", "lse"}:
        separate = torch.cat([part[name] for part in parts])
        assert_accurate({name: packed[name][: len(separate)]}, {name: separate})
        assert_zero(**{name: packed[name][len(separate) :]})


@named(
    {
        "neither": ({"topk": None}, "topk or indices must be given"),
        "both": ({"indices": int32([[0]] * 9)}, "topk must be None or 1 with indices, got 20"),
        "keys": ({"index_k": torch.zeros(7, 128).bfloat16()}, r"index_k must be .* \[50, 128\]"),
        "type": ({"index_k": torch.zeros(50, 128)}, "index_k must be torch.bfloat16"),
        "weights": ({"index_weights": torch.zeros(9)}, r"index_weights must be .* got .* \[9\]"),
        "values": ({"value_dim": 600}, "value_dim must be from 1 to 576, got 600"),
    }
)
def test_bad_arguments_are_named(case):
    change, message = case
    with pytest.raises(ValueError, match=f"dsa: {message}"):
        call(tercet.dsa, dsa_inputs("cpu") | change)


@pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])
def test_checkpointing_interleaved_micro_batches_that_share_picks(backend, reentrant):
    batches = [dsa_inputs(backend.device, queries=queries, **V4) for queries in (7, 5)]

    def two_layers(wrap, inputs):
        def layer(q, indices):
            step = call(backend.dsa, inputs | {"q": q, "indices": indices})
            return step.out, step.kl_term, step.indices

        out, first, indices = wrap(layer, inputs["q"], None)
        out, second, _ = wrap(layer, out, indices)
        return (out * inputs["d_out"]).sum() + ((first + second) * inputs["d_term"]).sum()

    def gradients(wrap):
        leaves = [trainable(inputs) for inputs in batches]
        for loss in [two_layers(wrap, x | own) for x, own in zip(batches, leaves, strict=True)]:
            loss.backward()
        return {f"{i}.{name}": x.grad for i, own in enumerate(leaves) for name, x in own.items()}

    with deterministic():
        plain = gradients(lambda layer, *args: layer(*args))
        assert_identical(gradients(partial(checkpoint, use_reentrant=reentrant)), plain)


def test_flops_leave_out_a_teacher():
    with FlopCounterMode(display=False) as counter:
        train(tercet.dsa, dsa_inputs("cpu"))
    attention = 9 * 20 * 8 * (4 * 576 + 3 * 512)
    assert counter.get_total_flops() == 2 * (attention + 9 * 4 * 128 * (50 + 4 * 20))
