"""Kimi Delta Attention at sizes that overflow 32-bit offsets and grid limits."""

import gc

import pytest
import torch

import tercet
from support.inputs import int32
from support.kda import (
    PER_TOKEN,
    assert_kda_accurate,
    expected_kda,
    kda_inputs,
    run_kda,
    tokens_of,
    without,
)

pytestmark = pytest.mark.large

GIB = 2**30
PARAMETER_GRADIENTS = "d_a_log", "d_dt_bias"


@pytest.fixture(autouse=True)
def _release_memory():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def large_inputs(tokens, heads, needs_gib, **options):
    """Like ``kda_inputs``, but drawn on the GPU."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < needs_gib * GIB:
        pytest.skip(f"needs {needs_gib} GiB of free GPU memory")
    x = kda_inputs("cuda", 0, heads=heads, **options)
    return x | {name: x[name].new_empty(tokens, *x[name].shape[1:]).normal_() for name in PER_TOKEN}


def test_over_2_to_the_31_elements(gpu_backend):
    tokens = 262208
    inputs = large_inputs(tokens, 64, 66, offsets=[0, tokens - 64, tokens])
    actual = without(run_kda(gpu_backend.kda, inputs), *PARAMETER_GRADIENTS)
    last = slice(-64, None)
    expected = expected_kda(without(tokens_of(inputs, last), "offsets"))
    assert_kda_accurate(tokens_of(actual, last), without(expected, *PARAMETER_GRADIENTS))


def test_2050_documents_equal_their_two_halves(gpu_backend):
    inputs = large_inputs(4100, 32, 30, offsets=range(0, 4101, 2))
    actual = run_kda(gpu_backend.kda, inputs)
    offsets = {"offsets": int32(range(0, 2051, 2), "cuda")}
    halves = slice(2050), slice(2050, None)
    first, second = (run_kda(gpu_backend.kda, tokens_of(inputs, h) | offsets) for h in halves)
    expected = {name: torch.cat([first[name], second[name]]) for name in actual}
    expected |= {name: first[name] + second[name] for name in PARAMETER_GRADIENTS}
    assert_kda_accurate(actual, expected, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("gate", ["mixed", "softplus"])
def test_the_default_backend_agrees_with_cuda_at_a_models_size(gate):
    inputs = large_inputs(8192, 32, 8, gate=gate, offsets=[0, 1000, 1003, 8100], states=True)
    expected = run_kda(lambda **x: tercet.kda(**x, backend="cuda"), inputs)
    assert_kda_accurate(run_kda(tercet.kda, inputs), expected)


def test_four_heads_of_a_models_size_against_float64(gpu_backend):
    """Its scratch makes the cuda backend take the sequence in several rounds."""
    inputs = large_inputs(8192, 32, 8)

    def last_heads(x):
        x = tokens_of(x, (slice(None), slice(-4, None)))
        sizes = {"a_log": 4, "dt_bias": 512, "d_a_log": 4, "d_dt_bias": 512}
        return x | {name: x[name][-size:] for name, size in sizes.items() if name in x}

    assert_kda_accurate(
        last_heads(run_kda(gpu_backend.kda, inputs)), expected_kda(last_heads(inputs))
    )
