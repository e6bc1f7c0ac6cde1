"""The norm and RoPE against their definition."""

import itertools
import weakref

import pytest
import torch
from hypothesis import given, strategies
from torch.nn import functional

import tercet
from ops.test_properties import quick
from support.compare import assert_accurate, assert_close, assert_identical, assert_zero
from support.inputs import in_float64, named
from support.rope import check, rope_inputs, turn
from tercet import reference

CASES = {
    "V4's queries": {"shape": (3, 64, 512)},
    "V4's output": {"shape": (3, 64, 512), "eps": None, "inverse": True},
    "one head with a weight": {"shape": (2, 35, 1, 512), "weight": True},
    "V3.2's indexer": {"eps": None, "interleaved": False, "trailing": False},
    "a whole head": {"shape": (9, 7, 64), "eps": None},
    "teams that do not fill a block": {"shape": (25, 6, 576), "eps": None},
    "idle lanes, and no eps": {"shape": (5, 3, 96), "eps": 0, "weight": True},
    "a large eps": {"eps": 0.5},
    "tables shared by the batch": {"shape": (3, 7, 2, 64), "table_rows": ()},
    "tables with a batch of 1": {"shape": (3, 7, 2, 64), "table_rows": (1,)},
    "fp16": {"dtype": torch.float16, "weight": True},
    "fp32": {"dtype": torch.float32, "weight": True},
    "the norm alone": {"rotary": 0, "weight": True, "trailing": False},
    "a copy": {"rotary": 0, "eps": None},
    "pairs that split a lane's bytes": {"rotary": 24, "interleaved": False},
    **{f"width {d}": {"shape": (7, 3, d), "rotary": 2, "weight": True} for d in (2, 3, 1500)},
    "too wide for a warp": {"shape": (7, 3, 528)},
    "too wide for a block": {"shape": (2, 3, 4112), "eps": None},
    "no tokens": {"shape": (0, 2, 64), "weight": True},
    "no heads": {"shape": (5, 0, 64), "weight": True},
    "more heads than the card holds at once": {"shape": (83, 53, 272), "weight": True},
    "the same at an odd width": {"shape": (50, 45, 5), "rotary": 4, "weight": True},
}


@named(CASES)
def test_matches_the_definition(backend, case):
    check(turn, backend, rope_inputs(backend.device, **case))


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [96, 37])
@pytest.mark.parametrize("norm", [{"eps": None}, {}, {"weight": True}], ids=str)
def test_every_kernel_in_every_convention(general_backend, width, norm):
    for flags in itertools.product([False, True], repeat=3):
        options = dict(zip(("interleaved", "trailing", "inverse"), flags, strict=True))
        inputs = rope_inputs(general_backend.device, (2, 2, 5, width), rotary=32, **norm, **options)
        check(turn, general_backend, inputs)


@quick
@given(
    outer=strategies.lists(strategies.integers(1, 6), min_size=2, max_size=3),
    sections=strategies.tuples(strategies.integers(1, 9), strategies.integers(0, 25)),
    unit=strategies.sampled_from([1, 4, 8]),
    norm=strategies.sampled_from([{"eps": None}, {"eps": 0.1}, {"weight": True}]),
    flags=strategies.fixed_dictionaries(
        dict.fromkeys(("interleaved", "trailing", "inverse"), strategies.booleans())
    ),
)
def test_any_shape(general_backend, outer, sections, unit, norm, flags):
    rotary, plain = 2 * unit * sections[0], unit * sections[1]
    options = {"rotary": rotary, "dtype": torch.float32, **norm, **flags}
    inputs = rope_inputs(general_backend.device, (*outer, rotary + plain), **options)
    check(turn, general_backend, inputs)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 2, -4, 3, 5, 6]),
        ({"inverse": True}, [1, 2, 4, -3, 5, 6]),
        ({"interleaved": False}, [1, 2, -5, 4, 3, 6]),
        ({"trailing": False}, [-2, 1, 3, 4, 5, 6]),
        ({"interleaved": False, "trailing": False}, [-3, 2, 1, 4, 5, 6]),
    ],
)
@pytest.mark.parametrize("ops", [tercet, reference])
def test_a_quarter_turn_of_the_first_pair(ops, options, expected):
    cos, sin = torch.tensor([[0.0, 1]]), torch.tensor([[1.0, 0]])
    out = ops.norm_rope(torch.arange(1.0, 7).view(1, 1, 6), cos, sin, **options)
    assert out.flatten().tolist() == expected


def test_the_definition_is_rms_norm_and_then_a_complex_product():
    inputs = in_float64(rope_inputs("cpu", rotary=128, weight=True))
    normalized = functional.rms_norm(inputs["x"], [128], inputs["weight"], 1e-6)
    pairs = torch.view_as_complex(normalized.unflatten(-1, (-1, 2)))
    product = pairs * torch.complex(inputs["cos"], inputs["sin"])[:, None]
    assert_close(turn(reference, inputs)["out"], torch.view_as_real(product).flatten(-2), 1e-14)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [4096, 7], ids=["in vectors", "one by one"])
def test_the_cpu_rounds_to_nearest_even(dtype, width):
    """A head of ones returns its weight, which lies on and beside every tie of bfloat16."""
    low = torch.tensor([0, 1, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    high = torch.arange(-(2**15), 2**15) if width > 8 else torch.tensor([1, 0x7F7F, 0x7F80, -1])
    bits = (high[:, None] << 16 | low).flatten().int()
    table = torch.empty(1, 0)
    for weight in bits.view(torch.float32).split(width):
        x = torch.ones(1, 1, len(weight), dtype=dtype)
        out = tercet.norm_rope(x, table, table, weight, eps=0).flatten()
        torch.testing.assert_close(out, weight.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [128, 67])
def test_without_the_norm_other_channels_pass_exactly(backend, width):
    inputs = rope_inputs(backend.device, (9, 5, width), eps=None)
    inputs["x"][1, 2, 0] = inputs["x"][1, 2, -1] = torch.inf
    before = inputs["x"].clone()
    results = turn(backend, inputs)
    actual = {"x": inputs["x"], **{name: x[..., :-64] for name, x in results.items()}}
    assert_identical(
        actual, {"x": before, "out": before[..., :-64], "d_x": inputs["d_out"][..., :-64]}
    )


def test_without_the_norm_the_input_is_not_saved():
    inputs = rope_inputs("cpu")
    x = inputs["x"].requires_grad_().clone()
    out, alive = tercet.norm_rope(x, inputs["cos"], inputs["sin"]), weakref.ref(x)
    del x
    assert out.requires_grad
    assert alive() is None


def test_a_head_of_zeros_stays_zero(backend):
    inputs = rope_inputs(backend.device, weight=True)
    inputs["x"][4] = 0
    assert_zero(out=check(turn, backend, inputs)["out"][4])


@pytest.mark.large
def test_more_than_2_to_the_31_elements(gpu_backend):
    small = rope_inputs(gpu_backend.device, (16, 64, 512), weight=True)
    large = {n: functional.pad(small[n], (0, 0, 0, 0, 2**16, 0)) for n in ("x", "d_out")}
    large |= {n: functional.pad(small[n], (0, 0, 2**16, 0)) for n in ("cos", "sin")}
    actual, expected = turn(gpu_backend, small | large), turn(gpu_backend, small)
    assert_accurate(actual | {n: actual[n][-16:] for n in ("out", "d_x")}, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(5, 8)}, ValueError, r"x must have 3 dimensions \(packed\)"),
        ({"x": torch.ones(5, 2, 8).int()}, ValueError, "x must be bfloat16, .* got int32"),
        ({"x": torch.ones(5, 2, 3)}, ValueError, "cos must have a column .* at most 1, got 2"),
        ({"cos": None}, TypeError, "cos must be a tensor, got NoneType"),
        ({"cos": torch.ones(2)}, ValueError, "cos must have 2 dimensions"),
        ({"cos": torch.ones(6, 2)}, ValueError, r"cos must be float32 \[5, 2\], got .* \[6, 2\]"),
        ({"cos": torch.ones(1, 5, 2)}, ValueError, r"cos must be float32 \[5, 2\], got"),
        ({"sin": torch.ones(5, 4)}, ValueError, r"sin must be float32 \[5, 2\], got"),
        ({"sin": torch.ones(5, 2).double()}, ValueError, "sin must be float32 .* got float64"),
        ({"sin": torch.ones(5, 2).requires_grad_()}, ValueError, "sin must be a constant"),
        ({"weight": torch.ones(8)}, ValueError, "weight must come with the norm's eps"),
        ({"weight": torch.ones(2, 8), "eps": 1.0}, ValueError, r"weight must be float32 \[8\]"),
        ({"eps": -1.0}, ValueError, "eps must be at least 0, got -1"),
        ({"eps": float("nan")}, ValueError, "eps must be finite"),
    ],
)
def test_errors(change, error, message):
    good = {"x": torch.ones(5, 2, 8), "cos": torch.ones(5, 2), "sin": torch.ones(5, 2)}
    with pytest.raises(error, match=f"norm_rope: {message}"):
        tercet.norm_rope(**good | change)
