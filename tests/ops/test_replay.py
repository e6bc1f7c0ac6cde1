"""A call like an earlier one skips its Python, and nothing else can tell it from the first."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tercet
from support.backends import deterministic
from support.compare import assert_accurate, assert_identical
from support.inputs import named
from support.operators import OPERATORS, every_operator
from support.views import VIEWS, one_element_in
from tercet import reference
from tercet.ops import _replay, _shortcut
from tercet.ops._common import _shortcuts


def forget():
    for shortcut in _shortcuts.values():
        shortcut._forms.clear()


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Starts without any known layout, and gains an entry for each replay."""
    forget()
    seen = []

    def launch(*args, real=_replay.launch):
        seen.append(args[0])
        real(*args)

    monkeypatch.setattr(_replay, "launch", launch)
    return seen


def norm_inputs(device="cpu", tokens=5, dtype=torch.bfloat16):
    x, gate = torch.randn(2, tokens, 2, 16).to(device, dtype).unbind()
    return {"x": x, "gate": gate, "weight": torch.randn(16, device=device)}


def check_norm(inputs, **options):
    exact = {name: x.double() for name, x in inputs.items()}
    actual = tercet.gated_rms_norm(**inputs, **options)
    assert actual.dtype == inputs["x"].dtype
    assert_accurate({"out": actual}, {"out": reference.gated_rms_norm(**exact, **options)})


@every_operator
def test_a_later_call_gives_the_bits_of_a_first_one(backend, operator):
    earlier, inputs = (operator.make(backend.device, 21) for _ in range(2))
    with deterministic():
        first = operator.run(backend, inputs)
        forget()
        operator.run(backend, earlier)
        assert_identical(operator.run(backend, inputs), first)


def test_both_passes_are_replayed(device, replays):
    for _ in range(3):
        inputs = {name: x.requires_grad_() for name, x in norm_inputs(device).items()}
        out = tercet.gated_rms_norm(**inputs)
        out.backward(torch.ones_like(out))
    assert replays == ["gated_rms_norm", "gated_rms_norm_backward"] * 2


@named(
    {
        "length": ({"tokens": 6}, {}),
        "type": ({"dtype": torch.float16}, {}),
        "number": ({}, {"eps": 0.5}),
        "flag": ({}, {"activation": "silu"}),
    }
)
def test_a_call_that_differs_is_not_replayed(device, replays, case):
    sizes, options = case
    check_norm(norm_inputs(device))
    check_norm(norm_inputs(device, **sizes), **options)
    assert not replays


@pytest.mark.parametrize("view", VIEWS, ids=lambda view: view.__name__)
def test_views_and_fresh_tensors_in_turn(device, view):
    for _ in range(2):
        inputs = norm_inputs(device)
        check_norm(inputs)
        check_norm({name: view(x) for name, x in inputs.items()})


@pytest.mark.filterwarnings("error::tercet.BackendWarning")
def test_a_tensor_that_starts_elsewhere_is_still_copied(backend):
    q, kv = (torch.randn(shape).to(backend.device).bfloat16() for shape in [(3, 2, 512), (5, 512)])
    out, _ = backend.sparse_attention(q, kv)
    assert torch.equal(backend.sparse_attention(one_element_in(q), kv)[0], out)


def test_one_tensor_in_two_places(device):
    for _ in range(2):
        inputs = norm_inputs(device)
        check_norm(inputs | {"gate": inputs["x"]})
        check_norm(inputs)


def test_a_step_in_place_always_counts_as_a_change(device):
    q, k, v, g = -torch.rand(4, 2, 1, 8, device=device)
    beta, state = torch.rand(2, 1, device=device), torch.zeros(2, 1, 8, 8, device=device)
    for steps in (1, 2, 3):
        tercet.kda_step(q, k, v, g, beta, state, inplace=True)
        assert state._version == steps


def test_a_replay_still_checks_values(device, monkeypatch):
    q, kv = torch.ones(1, 2, 8, device=device), torch.ones(5, 8, device=device)
    indices = torch.zeros(1, 4, dtype=torch.int32, device=device)
    tercet.sparse_attention(q, kv, indices)
    monkeypatch.setenv("TERCET_CHECK", "1")
    with pytest.raises(ValueError, match="sparse_attention: indices must"):
        tercet.sparse_attention(q, kv, indices + 5)


def test_results_are_ordinary_tensors(device, replays):
    """Trainers free a result's storage by resizing it."""
    inputs = norm_inputs(device)
    first, second, third = (tercet.gated_rms_norm(**inputs) for _ in range(3))
    second.untyped_storage().resize_(0)
    assert len(replays) == 2
    assert torch.equal(third, first)


def test_no_tensor_is_kept(device):
    inputs = norm_inputs(device)
    results = [tercet.gated_rms_norm(**inputs) for _ in range(2)]
    references = [weakref.ref(x) for x in (*inputs.values(), *results)]
    del inputs, results
    gc.collect()
    assert all(each() is None for each in references)


def test_what_is_remembered_is_bounded():
    for number in range(1, 3 * _shortcut._MAX_SETTINGS):
        tercet.gated_rms_norm(**norm_inputs(), eps=1 / number)
    for number in range(1, 3 * _shortcut._MAX_LAYOUTS):
        tercet.gated_rms_norm(**norm_inputs(tokens=number))
    (form,) = _shortcuts["gated_rms_norm"]._forms.values()
    assert len(form.known) <= _shortcut._MAX_SETTINGS
    assert max(map(len, form.known.values())) == _shortcut._MAX_LAYOUTS


@pytest.mark.parametrize("view", VIEWS, ids=lambda view: view.__name__)
def test_saved_tensors_that_come_back_in_another_layout(device, view):
    operator = OPERATORS["gated_rms_norm"]
    inputs = operator.make(device, 5)
    expected = operator.run(tercet, inputs)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, view):
        for _ in range(2):
            assert_accurate(operator.run(tercet, inputs), expected)


def test_results_follow_the_mode_of_each_call(device):
    inputs = norm_inputs(device)
    for inference in (False, True, False, True):
        with torch.inference_mode(inference):
            assert tercet.gated_rms_norm(**inputs).is_inference() == inference


def test_threads_that_learn_and_evict_layouts_at_once(device):
    lengths = [*range(1, 2 * _shortcut._MAX_LAYOUTS)] * 4
    batches = [norm_inputs(device, tokens) for tokens in lengths]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda inputs: tercet.gated_rms_norm(**inputs), batches))
    for inputs, out in zip(batches, results, strict=True):
        assert torch.equal(out, tercet.gated_rms_norm(**inputs))
