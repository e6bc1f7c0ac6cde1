"""The convolution, the norms, RoPE and the compressor: parameter types, threads and FLOPs."""

import torch
from torch.utils.flop_counter import FlopCounterMode

import tercet
from support import rope
from support.backends import host_threads
from support.compare import assert_identical
from support.inputs import is_float, named
from support.kda_layer import check, conv_inputs, convolve, norm_inputs, normalize


def conv_case(device, tokens=150, **options):
    return conv_inputs(device, batch=2, tokens=tokens, **options)


def norm_case(device, tokens=150, **options):
    return norm_inputs(device, (2, tokens, 3, 32), **options)


def norm_rope_case(device, tokens=21):
    return rope.rope_inputs(device, (2, tokens, 3, 48), rotary=16, weight=True)


def rope_case(device, tokens=21):
    return rope.rope_inputs(device, (2, tokens, 3, 64), eps=None, table_rows=(), interleaved=False)


def compressor_case(device, tokens=21):
    offsets = [0, *torch.randint(tokens, (3,)).sort().values.tolist(), tokens - 1]
    return rope.compressor_inputs(device, (tokens, 48), overlap=True, offsets=offsets)


CASES = {
    "conv": (convolve, conv_case, check),
    "norm": (normalize, norm_case, check),
    "norm_rope": (rope.turn, norm_rope_case, rope.check),
    "rope": (rope.turn, rope_case, rope.check),
    "compressor": (rope.compress, compressor_case, rope.check),
}


@named(CASES)
def test_16_bit_parameters(backend, case):
    run, make, check_case = case
    inputs = {key: x.bfloat16() if is_float(x) else x for key, x in make(backend.device).items()}
    results = check_case(run, backend, inputs).values()
    assert {x.dtype for x in results if is_float(x)} == {torch.bfloat16}


@named(CASES)
def test_results_repeat_on_any_number_of_threads(backend, case):
    run, make, _ = case
    inputs = make(backend.device, tokens=1200)
    with host_threads(1):
        expected = run(backend, inputs)
    with host_threads(16):
        assert_identical(run(backend, inputs), expected)


def test_flops_of_the_convolution():
    with FlopCounterMode(display=False) as counter:
        convolve(tercet, conv_inputs("cpu", tokens=7, channels=8))
    assert counter.get_total_flops() == 3 * 2 * 7 * 8 * 4
