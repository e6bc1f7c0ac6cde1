"""The gated RMSNorm against its definition."""

import pytest
import torch
from hypothesis import given, strategies
from torch.nn import functional

import tercet
from ops.test_properties import quick
from support.compare import assert_accurate, assert_close, assert_zero
from support.inputs import in_float64, named
from support.kda_layer import check, norm_inputs, normalize
from tercet import reference

CASES = {
    "as in KDA": {},
    "silu": {"activation": "silu"},
    "silu at an odd width": {"activation": "silu", "shape": (9, 3, 37)},
    "batched": {"shape": (3, 17, 5, 64)},
    "fp16": {"dtype": torch.float16},
    "fp32": {"dtype": torch.float32},
    "a large eps": {"eps": 0.5},
    "no eps, and idle lanes": {"eps": 0, "shape": (5, 1, 96)},
    **{f"width {d}": {"shape": (33, 3, d)} for d in (2, 8, 24, 256, 264, 1500)},
    **{f"{t} tokens": {"shape": (t, 2, 16)} for t in (0, 1, 63, 65, 112, 1500)},
    "no heads": {"shape": (5, 0, 16)},
    "more heads than the card holds at once": {"shape": (83, 81, 256)},
    "the same at an odd width": {"shape": (50, 45, 5)},
}


@named(CASES)
def test_matches_the_definition(backend, case):
    check(normalize, backend, norm_inputs(backend.device, **case))


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [96, 37])
def test_every_kernel(general_backend, width):
    check(normalize, general_backend, norm_inputs(general_backend.device, (2, 11, 3, width)))


def test_the_definition_is_rms_norm_and_then_the_gate():
    inputs = in_float64(norm_inputs("cpu"))
    normalized = functional.rms_norm(inputs["x"], [128], inputs["weight"], 1e-5)
    assert_close(normalize(reference, inputs)["out"], normalized * inputs["gate"].sigmoid(), 1e-14)


@quick
@given(
    outer=strategies.lists(strategies.integers(1, 6), min_size=2, max_size=3),
    width=strategies.integers(2, 140) | strategies.integers(1, 34).map(lambda n: 4 * n),
    activation=strategies.sampled_from(["sigmoid", "silu"]),
)
def test_any_shape(general_backend, outer, width, activation):
    backend, options = general_backend, {"activation": activation, "dtype": torch.float32}
    check(normalize, backend, norm_inputs(backend.device, (*outer, width), **options))


@pytest.mark.parametrize("activation", ["sigmoid", "silu"])
def test_large_gates_saturate(backend, activation):
    inputs = norm_inputs(backend.device, activation=activation)
    check(normalize, backend, inputs | {"gate": 100 * inputs["gate"]})


def test_a_head_of_zeros_stays_zero(backend):
    inputs = norm_inputs(backend.device)
    inputs["x"][4] = 0
    results = check(normalize, backend, inputs)
    assert_zero(out=results["out"][4], d_gate=results["d_gate"][4])


@pytest.mark.large
def test_more_than_2_to_the_31_elements(gpu_backend):
    small = norm_inputs(gpu_backend.device, (64, 64, 128))
    large = {n: functional.pad(small[n], (0, 0, 0, 0, 2**18, 0)) for n in ("x", "gate", "d_out")}
    actual, expected = normalize(gpu_backend, small | large), normalize(gpu_backend, small)
    assert_accurate(actual | {n: actual[n][-64:] for n in ("out", "d_x", "d_gate")}, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(5, 8)}, ValueError, r"x must have 3 dimensions \(packed\)"),
        ({"x": torch.ones(5, 2, 8).int()}, ValueError, "x must be bfloat16, .* got int32"),
        ({"x": torch.ones(5, 2, 0)}, ValueError, "the width of x must be from 1 to 65536, got 0"),
        ({"gate": None}, TypeError, "gate must be a tensor, got NoneType"),
        ({"gate": torch.ones(5, 16)}, ValueError, r"gate must be float32 \[5, 2, 8\], got"),
        ({"gate": torch.ones(5, 2, 8).half()}, ValueError, "gate must be float32 .* got float16"),
        ({"weight": torch.ones(2, 8)}, ValueError, r"weight must be float32 \[8\], got"),
        ({"eps": -1.0}, ValueError, "eps must be at least 0, got -1"),
        ({"eps": float("nan")}, ValueError, "eps must be finite"),
        ({"activation": None}, ValueError, "activation must be 'sigmoid' or 'silu', got None"),
    ],
)
def test_errors(change, error, message):
    good = {"x": torch.ones(5, 2, 8), "gate": torch.ones(5, 2, 8), "weight": torch.ones(8)}
    with pytest.raises(error, match=f"gated_rms_norm: {message}"):
        tercet.gated_rms_norm(**good | change)
