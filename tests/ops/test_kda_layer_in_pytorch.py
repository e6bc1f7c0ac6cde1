"""The convolution and the gated norm as PyTorch sees them: parameter types, threads and FLOPs."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tercet
from support.compare import assert_identical
from support.inputs import is_float
from support.kda_layer import check, conv_inputs, convolve, norm_inputs, normalize


def conv_case(device, tokens=150, **options):
    return conv_inputs(device, batch=2, tokens=tokens, **options)


def norm_case(device, tokens=150, **options):
    return norm_inputs(device, (2, tokens, 3, 32), **options)


both = pytest.mark.parametrize(
    ("run", "make"),
    [(convolve, conv_case), (normalize, norm_case)],
    ids=["conv", "norm"],
)


@both
def test_16_bit_parameters(backend, run, make):
    inputs = make(backend.device)
    inputs = {key: x.bfloat16() if is_float(x) else x for key, x in inputs.items()}
    assert check(run, backend, inputs)["d_weight"].dtype == torch.bfloat16


@both
def test_results_repeat_on_any_number_of_threads(backend, run, make):
    inputs, threads = make(backend.device, tokens=700), torch.get_num_threads()
    expected = run(backend, inputs)
    torch.set_num_threads(threads + 2)
    try:
        assert_identical(run(backend, inputs), expected)
    finally:
        torch.set_num_threads(threads)


def test_flops_of_the_convolution():
    with FlopCounterMode(display=False) as counter:
        convolve(tercet, conv_inputs("cpu", tokens=7, channels=8))
    assert counter.get_total_flops() == 3 * 2 * 7 * 8 * 4
