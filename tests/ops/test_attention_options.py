"""The forward's true maximum, and the backward as a plain function with its optional parts."""

import pytest
import torch

import tercet
from support.backends import deterministic
from support.checks import attend, for_reference, teacher_of
from support.compare import assert_accurate, assert_close, assert_identical, assert_nowhere
from support.inputs import attention_inputs, named
from tercet import KeySet, reference, sparse_attention_backward


def arguments_of(inputs):
    """The keyword arguments that both directions take."""
    given = {name: x for name, x in inputs.items() if name not in ("d_out", "value_dim")}
    extra = {name[6:]: given.pop(name) for name in inputs if name.startswith("extra_")}
    return given | {"extra_keys": KeySet(**extra) if extra else None}


def forward(ops, inputs, **options):
    return ops.sparse_attention(**arguments_of(inputs), value_dim=inputs["value_dim"], **options)


def backward(backend, inputs, out, lse, **options):
    options |= arguments_of(inputs) | {"backend": backend.name}
    results = sparse_attention_backward(inputs["d_out"], out, lse, **options)
    return {name: x for name, x in results._asdict().items() if x is not None}


@named(
    {
        "one list": {"mask": "random"},
        "sinks above every key": {"sinks": True, "rope": 0, "extra": (90, None, "window")},
        "many heads and chunks": {"queries": 3, "heads": 70, "slots": 600, "scale": -0.05},
        "few heads and a long list": {"queries": 3, "heads": 24, "slots": 520, "mask": "random"},
    }
)
def test_the_maximum_is_that_of_the_keys(backend, case):
    inputs = attention_inputs(backend.device, **case)
    out, lse, top = forward(backend, inputs, return_max=True)
    *_, expected = forward(reference, for_reference(inputs), return_max=True)
    assert_close(top, expected, 1e-5, "max")
    plain_out, plain_lse = forward(backend, inputs)
    assert_identical({"out": out, "lse": lse}, {"out": plain_out, "lse": plain_lse})


def check_probabilities(backend, inputs):
    out, lse = forward(backend, inputs)
    actual = backward(backend, inputs, out, lse, return_probabilities=True)
    exact = for_reference(inputs)
    expected = attend(reference, exact)
    exact_lse = expected.pop("lse")
    for prefix in ("", "extra_"):
        if (indices := exact.get(prefix + "indices")) is None:
            continue
        keys = {name: exact[prefix + name] for name in ("kv", "k_rope")}
        teacher = teacher_of(exact | keys, exact_lse)
        truth = reference.attention_target(teacher, indices, exact[prefix + "ranges"])
        found = actual[prefix + "probabilities"]
        assert_close(found, truth, 1e-4, prefix + "probabilities")
        assert_nowhere((truth == 0) & (found != 0), "dead slots that are not 0")
        expected[prefix + "probabilities"] = truth
    assert_accurate(actual | {"out": out}, expected, inputs["q"].dtype)
    return actual


@named(
    {
        "one list": {"mask": "random", "separate_rope": True},
        "two lists": {"batch": 2, "queries": 5, "extra": (90, 70, "random"), "sinks": True},
        "a window and a list": {"slots": None, "mask": "window", "extra": (90, 9, None), "rope": 0},
        "two chunks": {"queries": 3, "heads": 128, "slots": 600, "dtype": torch.float16},
        "no slots": {"slots": 0, "sinks": True},
    }
)
def test_probabilities(backend, case):
    check_probabilities(backend, attention_inputs(backend.device, **case))


@pytest.mark.sanitize
def test_probabilities_of_more_heads_than_a_layer_takes(backend):
    sizes = {"queries": 2, "heads": 130, "keys": 40, "slots": 20}
    check_probabilities(backend, attention_inputs(backend.device, **sizes))


@pytest.mark.parametrize("heads", [128, 320])
def test_probabilities_repeat_outside_deterministic_mode(backend, heads):
    inputs = attention_inputs(backend.device, queries=9, heads=heads, slots=70)
    saved = forward(backend, inputs)
    runs = [backward(backend, inputs, *saved, return_probabilities=True) for _ in range(3)]
    assert all(torch.equal(run["probabilities"], runs[0]["probabilities"]) for run in runs)


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_key_set_gets_its_share_of_a_joint_softmax(backend, repeatable):
    """The other set's values are far larger, so the output is no mean of this set's."""
    inputs = attention_inputs(backend.device, queries=5, slots=40, extra=(30, None, None), rope=0)
    inputs["q"][..., :64] = 0
    inputs["extra_kv"][..., :64] *= 2.0**20
    expected = attend(reference, for_reference(inputs))
    alone = {name: x for name, x in inputs.items() if not name.startswith("extra_")}
    with deterministic(repeatable):
        actual = backward(backend, alone, *forward(backend, inputs))
    assert_accurate({"d_kv": actual["d_kv"]}, {"d_kv": expected["d_kv"]})


@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.parametrize("slots", [40, None], ids=["a list", "a range"])
def test_delta_gives_the_gradient_of_lse(backend, slots, repeatable):
    inputs = attention_inputs(backend.device, queries=5, keys=40, slots=None, mask=None, rope=0)
    if slots:
        inputs["indices"] = torch.arange(slots).int().expand(5, -1).to(backend.device)
    inputs["d_out"].zero_()
    out, lse = forward(backend, inputs)
    d_lse = torch.randn_like(lse)
    with deterministic(repeatable):
        actual = backward(backend, inputs, out, lse, delta=-d_lse)
    q, kv = (inputs[name].double().requires_grad_() for name in ("q", "kv"))
    d_q, d_kv = torch.autograd.grad((q @ kv.T / 512**0.5).logsumexp(-1), (q, kv), d_lse.double())
    assert_accurate(actual, {"d_q": d_q, "d_kv": d_kv})


def test_the_plain_backward_builds_no_graph_and_names_bad_arguments():
    q, kv = torch.randn(3, 2, 8, requires_grad=True), torch.randn(5, 8)
    out, lse = tercet.sparse_attention(q, kv)
    results = sparse_attention_backward(out, out, lse, q, kv, return_probabilities=True)
    assert not results.d_q.requires_grad
    assert results.probabilities is None
    with pytest.raises(ValueError, match=r"delta must be float32 \[3, 2\], got float32 \[3\]"):
        sparse_attention_backward(out, out, lse, q, kv, delta=torch.zeros(3))
