"""KDA with ``recompute=False``, where the forward pass keeps a buffer for the backward pass."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

import tercet
from support.checks import leaves_of
from support.compare import assert_identical
from support.dispatch import Calls
from support.inputs import named
from support.kda import assert_kda_accurate, check_kda, expected_kda, kda_inputs, run_kda, without
from tercet._backends import launch
from tercet.compat import fla
from tercet.nn import KimiDeltaAttention
from tercet.ops._kda_inputs import NUM_FIELDS


def saving(backend):
    return partial(backend.kda, recompute=False)


def check(backend, inputs):
    check_kda(SimpleNamespace(kda=saving(backend)), inputs)


def op_arguments(function, *args, **kwargs):
    """What reaches ``torch.ops.tercet.kda``."""
    with Calls() as calls:
        function(*args, **kwargs)
    return calls.by_name["kda"]


def saved_size(function, inputs):
    """The elements of the op's last result."""
    saved = torch.ops.tercet.kda(*op_arguments(function, **without(inputs, "d_out")))[-1]
    return 0 if saved is None else saved.numel()


@pytest.mark.sanitize
def test_every_option_at_once(backend):
    sizes = {"heads": 1, "group": 2, "offsets": [0, 3, 3, 80], "states": True}
    check(backend, kda_inputs(backend.device, 85, **sizes))


CASES = {
    "one_token": {"tokens": 1, "heads": 1},
    "batched": {"tokens": 130, "batch": 2},
    "fp16_given_gate": {"tokens": 70, "dtype": torch.float16, "gate": "given", "states": True},
    "packed": {"tokens": 215, "offsets": [0, 0, 1, 66, 66, 200, 200], "states": True},
    "grouped": {"tokens": 70, "batch": 2, "heads": 1, "group": 3, "states": True},
}


@named(CASES)
def test_against_float64(backend, case):
    check(backend, kda_inputs(backend.device, **case))


def test_a_document_in_segments(backend):
    """With one head, a_log's gradient is a single sum, which here falls near zero."""
    inputs = kda_inputs(backend.device, 1700, heads=1, gate="slow", states=True)
    results = run_kda(saving(backend), inputs), expected_kda(inputs)
    assert_kda_accurate(*(without(each, "d_a_log") for each in results))
    try:
        assert_kda_accurate(*results)
    except AssertionError as miss:
        if backend.name != "sm90":
            raise
        pytest.xfail(str(miss).partition(";")[0])


def test_no_tokens(backend):
    inputs = kda_inputs(backend.device, 0, states=True)
    assert_identical(run_kda(saving(backend), inputs), run_kda(backend.kda, inputs))


@pytest.mark.parametrize(("tokens", "size"), [(10, 4 * 2560), (2**17, 3 * 2**25 + 2**24)])
def test_the_size_of_the_buffer(tokens, size):
    with torch.device("meta"):
        inputs = kda_inputs("meta", tokens, gate="given")
    function = partial(tercet.kda, recompute=False, backend="sm90")
    assert saved_size(function, inputs | leaves_of(inputs)) == size


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {"recompute": True}),
        ({}, {"backend": "cuda"}),
        ({}, {"backend": None}),
        ({"dtype": torch.float32}, {}),
        ({"widths": (64, 128)}, {}),
        ({"widths": (128, 64)}, {}),
    ],
    ids=str,
)
def test_no_buffer_where_it_would_not_be_read(sizes, options):
    inputs = kda_inputs("meta", 10, **sizes)
    function = partial(tercet.kda, **{"recompute": False, "backend": "sm90"} | options)
    assert saved_size(function, inputs | leaves_of(inputs)) == 0


def test_no_buffer_without_gradients():
    inputs = kda_inputs("meta", 10)
    function = partial(tercet.kda, recompute=False, backend="sm90")
    assert saved_size(function, inputs) == 0
    assert saved_size(torch.no_grad()(function), inputs | leaves_of(inputs)) == 0


def test_an_open_backend_has_a_buffer_if_it_takes_sm90(device):
    inputs = kda_inputs(device, 10)
    with tercet.record_backends() as plans:
        size = saved_size(partial(tercet.kda, recompute=False), inputs | leaves_of(inputs))
    assert size == (4 * inputs["v"].numel() if plans[0].backend == "sm90" else 0)


def test_a_forward_pass_cannot_leave_a_readable_buffer_unfilled(gpu_backend):
    inputs = kda_inputs(gpu_backend.device, 10)
    fields = op_arguments(gpu_backend.kda, **without(inputs, "d_out"))[:NUM_FIELDS]
    v = inputs["v"]
    saved, shifted = v.new_empty(4 * v.numel()), v.new_empty(v.numel() + 1)[1:].view(v.shape)
    with pytest.raises(ValueError, match="out must have rows that start on 16 bytes with saved"):
        launch("kda", None, v.device, *fields, None, shifted, None, saved)
    with pytest.raises(ValueError, match="backend must be sm90 or automatic with saved, got cuda"):
        launch("kda", "cuda", v.device, *fields, None, torch.empty_like(v), None, saved)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_layer_and_fla_pass_the_option_on(recompute):
    layer = KimiDeltaAttention(8, 1, head_dim=4, recompute=recompute)
    tokens = leaves_of(without(kda_inputs("cpu", 3, batch=1, gate="given"), "d_out"))
    for *_, save, _ in (
        op_arguments(layer, torch.randn(3, 8)),
        op_arguments(fla.chunk_kda, **tokens, disable_recompute=not recompute),
    ):
        assert save is not recompute
