"""The inputs that have broken other implementations of Kimi Delta Attention."""

import pytest
import torch

import tercet
from support.compare import assert_close, assert_identical, assert_zero
from support.inputs import named
from support.kda import (
    CORRELATED_LIMITS,
    PER_TOKEN,
    TOKENS,
    assert_kda_accurate,
    check_kda,
    kda_inputs,
    run_kda,
    tokens_of,
    without,
)

PER_TOKEN_RESULTS = ("out", *(f"d_{name}" for name in TOKENS))


def filled(inputs, **values):
    """The inputs with some tensors set to a number, or to a vector along their last dimension."""
    return inputs | {
        name: torch.empty_like(inputs[name]).copy_(torch.as_tensor(value))
        for name, value in values.items()
    }


@named(
    {
        "5": (-5, 0.50169),
        "20": (-20, 0.5),
        "1000": (-1000, 0.5),
        "5_and_none": ([-5, 0] * 64, 0.50169),
        "none_and_5": ([0, -5] * 64, 1),
    }
)
def test_strong_decay_settles(backend, case):
    g, settled = case
    first = torch.eye(128)[0]
    inputs = kda_inputs(backend.device, 128, gate="given") | {"scale": 1.0}
    actual = check_kda(backend, filled(inputs, q=first, k=first, v=1, beta=0.5, g=g))
    assert_close(actual["out"][8:], settled, 4e-3)


DECAYS = {
    "5": -5.0,
    "20": -20.0,
    "1000": -1000.0,
    "none": 0.0,
    "alternating_channels": [0.0, -5.0] * 64,
    "every_size": [0.0, -1e-3, -0.1, -1.0, -5.0, -20.0, -100.0, -1000.0] * 16,
}


@named(DECAYS)
def test_gradients_under_any_decay(backend, case):
    check_kda(backend, filled(kda_inputs(backend.device, 130, gate="given", states=True), g=case))


def test_gates_that_shut_now_and_then(backend):
    inputs = kda_inputs(backend.device, 130, gate="given", states=True)
    shut = (torch.rand(inputs["g"].shape) < 0.05).to(backend.device)
    check_kda(backend, inputs | {"g": inputs["g"].float().masked_fill(shut, -1000)})


@pytest.mark.parametrize("gate", ["mixed", "softplus"])
def test_saturated_activations(backend, gate):
    inputs = kda_inputs(backend.device, 130, heads=4, gate=gate)
    inputs["k"][::7] = 0
    check_kda(backend, inputs | {name: 40 * inputs[name] for name in ("g", "beta")})


@pytest.mark.parametrize("tokens", [256, 16384])
def test_a_repeated_key_returns_each_value(backend, tokens):
    inputs = kda_inputs(backend.device, tokens, heads=1, gate="given") | {"scale": 1.0}
    unit = torch.cat([torch.randn(64).sign() / 8, torch.zeros(64)])  # exact in bf16
    inputs = filled(inputs, q=unit, k=unit, beta=1, g=0)
    out, _ = backend.kda(**without(inputs, "d_out"))
    assert_close(out, inputs["v"], CORRELATED_LIMITS[0])
    if tokens == 256 or backend.name != "cpu":  # a host's reference would take too long
        misses = ("d_g",) * (backend.name == "sm90")
        check_kda(backend, inputs, CORRELATED_LIMITS, known_misses=misses)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("spread", [0.0, 0.3])
def test_gradients_on_correlated_keys(backend, spread, dtype):
    inputs = kda_inputs(backend.device, 256, heads=4, gate="slow", dtype=dtype)
    inputs |= {"k": inputs["k"][:1] + spread * inputs["k"], "beta": inputs["beta"] + 2}
    misses = (backend.name, spread, dtype) == ("sm90", 0, torch.bfloat16)
    check_kda(backend, inputs, CORRELATED_LIMITS, known_misses=("d_a_log", "d_dt_bias") * misses)


@pytest.mark.filterwarnings("ignore::tercet.BackendWarning")
def test_16_bit_heads_of_width_64_need_no_padding(device):
    check_kda(tercet, kda_inputs(device, 112, widths=(64, 64), states=True))


def test_empty_documents_pass_their_states_through(backend):
    inputs = kda_inputs(backend.device, 70, offsets=[0, 0, 5, 5, 70, 70], states=True)
    actual = check_kda(backend, inputs)
    empty = {name: actual[name][::2] for name in ("final_state", "d_initial_state")}
    passed = inputs["initial_state"][::2], inputs["d_final_state"][::2]
    assert_identical(empty, dict(zip(empty, passed, strict=True)))


@pytest.mark.parametrize("offsets", [[0], [0, 0]], ids=str)
def test_nothing_but_padding(backend, offsets):
    assert_zero(**run_kda(backend.kda, kda_inputs(backend.device, 70, offsets=offsets)))


@pytest.mark.sanitize
def test_a_padded_tail_is_never_read(backend):
    inputs = kda_inputs(backend.device, 128, offsets=[0, 37, 100])
    expected = check_kda(backend, tokens_of(inputs, slice(100)))
    for name in PER_TOKEN:
        inputs[name][100:] = torch.nan
    actual = run_kda(backend.kda, inputs)
    assert_zero(**{name: actual[name][100:] for name in PER_TOKEN_RESULTS})
    assert_kda_accurate(tokens_of(actual, slice(100)), expected, torch.float32)


def test_nan_stays_in_its_document(backend):
    widths = (128, 128) if backend.name == "sm90" else (20, 21)
    inputs = kda_inputs(backend.device, 120, widths=widths, offsets=[0, 37, 50, 120])
    expected = run_kda(backend.kda, inputs)
    for name in PER_TOKEN:
        inputs[name][37:50] = torch.nan
    actual = run_kda(backend.kda, inputs)
    others = [*range(37), *range(50, 120)]
    assert_identical(
        *({name: x[name][others] for name in PER_TOKEN_RESULTS} for x in (actual, expected))
    )
