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
        check_kda(backend, inputs, CORRELATED_LIMITS)


def correlated(device, spread, tokens=256, **sizes):
    inputs = kda_inputs(device, tokens, gate="slow", **sizes)
    return inputs | {"k": inputs["k"][:1] + spread * inputs["k"], "beta": inputs["beta"] + 2}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("spread", [0.0, 0.03, 0.3])
def test_gradients_on_correlated_keys(backend, spread, dtype):
    check_kda(backend, correlated(backend.device, spread, heads=4, dtype=dtype), CORRELATED_LIMITS)


def test_identical_keys_over_many_heads(gpu_backend):
    """Enough sums that none can pass by luck."""
    check_kda(gpu_backend, correlated(gpu_backend.device, 0, heads=16), CORRELATED_LIMITS)


def test_identical_keys_in_segments(gpu_backend):
    """Long enough for sm90 to cut it. One head's a_log would be a single sum."""
    inputs = without(correlated(gpu_backend.device, 0, 2240, heads=1), "a_log")
    check_kda(gpu_backend, inputs, CORRELATED_LIMITS)


@pytest.mark.parametrize(("values", "upstream"), [(0, -30), (-15, -15), (30, 30), (-40, 40)])
def test_bf16_gradients_keep_their_range(backend, values, upstream):
    """The gradients are linear in the values and in the upstream ones, far beyond fp16's range."""
    inputs = kda_inputs(backend.device, 100, states=True)
    expected = run_kda(backend.kda, inputs)
    powers = dict.fromkeys(("v", "initial_state"), values)
    powers |= dict.fromkeys(("d_out", "d_final_state"), upstream)
    actual = run_kda(
        backend.kda, inputs | {name: inputs[name] * 2.0**n for name, n in powers.items()}
    )
    powers = {"out": values, "final_state": values, "d_v": upstream, "d_initial_state": upstream}
    restored = {name: x * 2.0 ** -powers.get(name, values + upstream) for name, x in actual.items()}
    assert_kda_accurate(restored, expected, torch.float32)


@named(
    {
        "small_queries": {"q": 1e-6},
        "large_queries": {"q": 1e6},
        "small_beta": {"beta": 1e-6},
        "small_keys_and_queries": {"q": 1e-6, "k": 1e-6},
        "large_keys": {"k": 1e3, "beta": 1e-6},
        "nothing_written": {"k": 0, "v": 0, "d_out": 1e6},
        "nothing_but_states": {"q": 0, "k": 0, "v": 0, "d_out": 0, "d_final_state": 1e6},
    }
)
def test_factors_of_unlike_sizes(backend, case):
    inputs = kda_inputs(backend.device, 100, gate="given", states=True)
    inputs["initial_state"] *= case.get("beta", 1)  # or it would hide what the tokens write
    check_kda(backend, inputs | {name: factor * inputs[name] for name, factor in case.items()})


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
