"""quantize_fp8, bit for bit against PyTorch's own rounding."""

import pytest
import torch

import tercet
from support.compare import assert_identical, assert_nowhere
from support.inputs import named
from tercet import reference
from tercet.cli.bench import contenders, meters
from tercet.cli.bench.case import Case
from tercet.cli.bench.indexer_forms import Quantize
from tercet.cli.bench.runner import measure

FP8 = torch.float8_e4m3fn
both_scales = pytest.mark.parametrize("power_of_two", [False, True])


def spread(*shape, dtype=torch.bfloat16):
    """Vectors of very different sizes, whose elements reach the subnormals."""
    sizes = 2.0 ** torch.randint(-20, 10, (*shape[:-1], 1))
    return (torch.randn(shape) * sizes * 2.0 ** torch.randint(-18, 1, shape)).to(dtype)


def check(backend, x, power_of_two=False):
    values, scales = backend.quantize_fp8(x, power_of_two=power_of_two)
    true_values, true_scales = reference.quantize_fp8(x.cpu(), power_of_two=power_of_two)
    assert (values.dtype, scales.dtype) == (FP8, torch.float32)
    assert_identical(
        {"values": values.view(torch.uint8), "scales": scales},
        {"values": true_values.view(torch.uint8), "scales": true_scales},
    )
    return values.cpu(), scales.cpu()


@both_scales
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape", [(70, 128), (6, 5, 37), (2, 3, 4, 576), (34, 1), (6, 16)], ids=str
)
def test_matches_the_reference(backend, shape, dtype, power_of_two):
    check(backend, spread(*shape, dtype=dtype).to(backend.device), power_of_two)


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(3, 2, 256), (2, 5)], ids=str)
def test_small_cases(gpu_backend, shape):
    check(gpu_backend, spread(*shape).to(gpu_backend.device))


def test_every_16_bit_value_up_to_448_rounds_to_nearest_even(backend):
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    x = every.where(every.abs() <= 448, 0).view(-1, 64)
    x = torch.cat([x, torch.full_like(x, 448)], dim=1)
    values, scales = check(backend, x.to(backend.device), power_of_two=True)
    assert_identical(
        {"scales": scales, "values": values.float()}, {"scales": 1, "values": x.to(FP8).float()}
    )


@both_scales
def test_the_error_is_half_a_step_against_float64(backend, power_of_two):
    x = spread(300, 128, dtype=torch.float32)
    values, scales = check(backend, x.to(backend.device), power_of_two)
    scales, largest = scales.double()[:, None], x.double().abs().amax(-1, keepdim=True)
    slack = scales * 448 / largest.clamp(min=1e-4)
    assert_nowhere((slack < 1 - 1e-6) | (slack > (2 if power_of_two else 1 + 1e-6)), "bad scales")
    assert (scales.log2() % 1 == 0).all() == power_of_two
    error = (values.double() * scales - x).abs()
    assert_nowhere(error > torch.maximum(x.abs() / 16, scales * 2**-10), "errors over half a step")


@both_scales
def test_zeros_stay_zeros_and_what_is_not_finite_becomes_nan(backend, power_of_two):
    x = torch.ones(4, 128)
    x[0], x[1, 5], x[2, 127] = 0, torch.nan, -torch.inf
    values, scales = backend.quantize_fp8(x.to(backend.device), power_of_two=power_of_two)
    assert scales.isnan().tolist() == [False, True, True, False]
    assert values.float().isnan().sum(-1).tolist() == [0, 128, 128, 0]
    assert (values.float() * scales[:, None])[[0, 3], 0].tolist() == pytest.approx([0, 1])


@named(
    {
        "slice": lambda x: x[:, :, 8:136],
        "misaligned": lambda x: x[:, :, 1:129],
        "transposed": lambda x: x.transpose(0, 1),
        "strided": lambda x: x[..., ::2],
        "expanded": lambda x: x[:1].expand(4, -1, -1),
    }
)
def test_views(backend, case):
    check(backend, case(spread(6, 4, 144).to(backend.device)))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8), (0, 2, 2, 8), (2, 2, 0, 8)], ids=str)
def test_no_vectors(device, shape):
    values, scales = tercet.quantize_fp8(torch.ones(shape, device=device))
    assert (values.shape, scales.shape) == (shape, shape[:-1])


def test_it_compiles_and_its_results_are_constants(device):
    x = spread(4, 3, 16).to(device).requires_grad_()
    values, scales = tercet.quantize_fp8(x)
    assert not values.requires_grad
    assert not scales.requires_grad
    compiled = torch.compile(tercet.quantize_fp8, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_identical({"scales": compiled(x)[1]}, {"scales": scales})
    results = torch.library.opcheck(torch.ops.tercet.quantize_fp8, (x.detach(), True, None))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "x", [torch.ones(8), torch.ones(2, 0), torch.ones(2, 8).double(), torch.ones(2, 8).to(FP8)]
)
def test_bad_input_is_named(x):
    with pytest.raises(ValueError, match="quantize_fp8: x must be bfloat16, float16 or float32"):
        tercet.quantize_fp8(x)


def test_its_benchmark_passes_its_check(device, monkeypatch):
    monkeypatch.setattr(meters, "_MAX_REPEATS", 1)
    found = measure(Case("test", Quantize(40, 2), "forward", device=device.type), contenders.TERCET)
    assert (found.status, found.errors) == ("ok", {"out": 0})
