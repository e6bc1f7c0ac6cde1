"""The norm, RoPE and the compressor with 16-bit parameters, and on any number of threads."""

import pytest
import torch

from support.compare import assert_identical
from support.inputs import is_float
from support.rope import check, compress, compressor_inputs, rope_inputs, turn


def norm_case(device, tokens=21):
    return rope_inputs(device, (2, tokens, 3, 48), rotary=16, weight=True)


def rope_case(device, tokens=21):
    return rope_inputs(device, (2, tokens, 3, 64), eps=None, table_rows=(), interleaved=False)


def compressor_case(device, tokens=21):
    offsets = [0, *torch.randint(tokens, (3,)).sort().values.tolist(), tokens - 1]
    return compressor_inputs(device, (tokens, 48), overlap=True, offsets=offsets)


each = pytest.mark.parametrize(
    ("run", "make"),
    [
        (turn, norm_case),
        (turn, rope_case),
        (compress, compressor_case),
    ],
    ids=["norm", "rope", "compressor"],
)


@each
def test_16_bit_parameters(backend, run, make):
    inputs = make(backend.device)
    inputs = {key: x.bfloat16() if is_float(x) else x for key, x in inputs.items()}
    assert {x.dtype for x in check(run, backend, inputs).values() if is_float(x)} == {
        torch.bfloat16
    }


@each
def test_results_repeat_on_any_number_of_threads(backend, run, make):
    inputs, threads = make(backend.device, tokens=1200), torch.get_num_threads()
    expected = run(backend, inputs)
    torch.set_num_threads(threads + 2)
    try:
        assert_identical(run(backend, inputs), expected)
    finally:
        torch.set_num_threads(threads)
