"""The reference against dense formulas and loops that share no code with it."""

import math

import pytest
import torch

from support.checks import attend, distill, gradients, leaves_of, teacher_of
from support.compare import assert_close
from support.inputs import attention_inputs, in_float64, indexer_inputs, loss_inputs, named
from tercet import KeySet, reference
from tercet.reference import _slots

SMALL = {"batch": 2, "queries": 6, "keys": 9, "heads": 3, "mask": "random", "dtype": torch.float64}
ATTENTION = SMALL | {"latent": 4, "rope": 2, "slots": 7}


@pytest.fixture(autouse=True, params=["whole", "chunked"])
def _chunks(request, monkeypatch):
    if request.param == "chunked":
        monkeypatch.setitem(_slots._CHUNK_ELEMENTS, "cpu", 200)


def assert_agree(actual, expected):
    assert actual.keys() == expected.keys()
    for name in actual:
        assert_close(actual[name], expected[name], 1e-10, name)


def is_live(indices, ranges):
    return (ranges.start[..., None] <= indices) & (indices < ranges.end[..., None])


def joined(x, rope):
    return x if rope is None else torch.cat([x, rope], dim=-1)


def dense_attention(inputs):
    """Softmax over all keys, each weighted by how often its query lists it."""
    leaves = leaves_of({name: x for name, x in inputs.items() if name != "d_out"})
    x = inputs | leaves
    keys, counts = [], []
    for prefix in ("", "extra_") if "extra_kv" in x else ("",):
        keys.append(joined(x[prefix + "kv"], x[prefix + "k_rope"]))
        key = torch.arange(keys[-1].shape[1])
        indices = x[prefix + "indices"]
        listed = 1 if indices is None else (indices[..., None] == key).sum(dim=-2)
        counts.append(listed * is_live(key, x[prefix + "ranges"]))
    k, q = torch.cat(keys, dim=1), joined(x["q"], x["q_rope"])
    logits = torch.einsum("bthd,bnd->bthn", q, k) * (x["scale"] or 1 / math.sqrt(6))
    mass = logits.exp() * torch.cat(counts, dim=-1)[:, :, None]
    total = mass.sum(dim=-1) + (0 if x["sinks"] is None else x["sinks"].exp())
    out = torch.einsum("bthn,bnd->bthd", mass / total.clamp(min=1e-100)[..., None], k[..., :4])
    return {"out": out, "lse": total.log(), **gradients(out, leaves, x["d_out"])}


@named(
    {
        "lists": {},
        "ranges": {"slots": None, "scale": 0.7},
        "everything": {"extra": (5, 4, "random"), "sinks": True, "separate_rope": True},
    }
)
def test_attention_is_a_dense_softmax(case):
    inputs = in_float64(attention_inputs("cpu", **ATTENTION | case))
    assert_agree(attend(reference, inputs), dense_attention(inputs))


def test_attention_passes_gradcheck():
    x = in_float64(attention_inputs("cpu", **ATTENTION, extra=(5, None, "window"), sinks=True))

    def attention(q, kv, extra_kv, sinks):
        options = {"extra_keys": KeySet(extra_kv, None, x["extra_ranges"]), "sinks": sinks}
        return reference.sparse_attention(q, kv, x["indices"], x["ranges"], **options)[0]

    leaves = [x[name].requires_grad_() for name in ("q", "kv", "extra_kv", "sinks")]
    assert torch.autograd.gradcheck(attention, leaves, fast_mode=True)


def test_the_target_is_the_mean_probability():
    x = attention_inputs("cpu", **ATTENTION, scale=0.3)
    lse = dense_attention(x)["lse"]
    p = (0.3 * torch.einsum("bthd,bnd->bthn", x["q"], x["kv"]) - lse[..., None]).exp().mean(dim=2)
    listed = p.gather(-1, x["indices"].clamp(min=0).long())
    actual = reference.attention_target(teacher_of(x, lse), x["indices"], x["ranges"])
    assert_close(actual, listed.where(is_live(x["indices"], x["ranges"]), 0), 1e-10)


@pytest.mark.parametrize("order", ["index", "score"])
@pytest.mark.parametrize("topk", [3, 12])
def test_topk_is_a_stable_sort(topk, order):
    x = in_float64(indexer_inputs("cpu", **SMALL, width=2))
    indices, scores = reference.index_topk(**x, topk=topk, order=order, return_scores=True)
    for b, t in torch.cartesian_prod(torch.arange(2), torch.arange(6)).tolist():
        score = (x["weights"][b, t] @ (x["q"][b, t] @ x["k"][b].T).clamp(min=0)).tolist()
        visible = range(x["ranges"].start[b, t], x["ranges"].end[b, t])
        best = [key for _, key in sorted((-score[key], key) for key in visible)][:topk]
        best = (best if order == "score" else sorted(best)) + [-1] * (topk - len(best))
        assert indices[b, t].tolist() == best
        assert scores[b, t].tolist() == pytest.approx([[*score, -math.inf][key] for key in best])


@pytest.mark.parametrize("normalize", [False, True])
def test_the_loss_and_its_gradients_follow_their_closed_forms(normalize):
    x = in_float64(loss_inputs("cpu", **SMALL, width=4, slots=7)) | {"normalize": normalize}
    expected = {f"d_{name}": torch.zeros_like(x[name]) for name in ("q", "k", "weights")}
    expected["loss"] = torch.zeros_like(x["d_loss"])
    live = is_live(x["indices"], x["ranges"])
    for b, t in live.any(dim=-1).nonzero().tolist():
        keys, p = x["indices"][b, t, live[b, t]].long(), x["target"][b, t, live[b, t]]
        q, k, w = x["q"][b, t], x["k"][b, keys], x["weights"][b, t]
        p = p / p.sum() if normalize else p
        a = (q @ k.T).clamp(min=0)
        y = (w @ a).softmax(dim=0)
        d_scores = x["d_loss"][b, t] * (p.sum() * y - p)
        d_a = w[:, None] * d_scores * (a > 0)
        expected["loss"][b, t] = p @ (p / p.sum() / y).log()
        expected["d_weights"][b, t] = a @ d_scores
        expected["d_q"][b, t] = d_a @ k
        expected["d_k"][b].index_add_(0, keys, d_a.T @ q)
    assert_agree(distill(reference, x), expected)
