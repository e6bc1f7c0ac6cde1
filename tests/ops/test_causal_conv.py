"""The causal convolution against its definition."""

import pytest
import torch
from hypothesis import given, strategies
from torch.nn import functional

import tercet
from ops.test_properties import quick
from support.compare import assert_accurate, assert_close, assert_identical, assert_zero
from support.inputs import in_float64, int32, named
from support.kda_layer import check, conv_inputs, convolve
from tercet import reference

RAGGED = [0, 0, 2, 2, 3, 5, 8, 12, 64, 65, 66, 127, 130, 130, 255, 256, 290, 290]
PLAIN = {"bias": False, "initial": False, "final": False}

CASES = {
    "as in KDA": PLAIN,
    "every option": {},
    "no activation": {"activation": None},
    "only an initial state": {"final": False},
    "only a final state": {"initial": False},
    "batched": {"batch": 3, "tokens": 45},
    "decoding": {"batch": 37, "tokens": 1},
    "documents across runs": {"tokens": 300, "offsets": RAGGED},
    "documents without states": {"tokens": 300, "offsets": RAGGED, **PLAIN},
    "documents in a batch of one": {"batch": 1, "offsets": [0, 0, 5, 5, 70, 70]},
    "one token past a run": {"tokens": 129},
    "several blocks of channels": {"channels": 1096, "tokens": 40},
    "fp16": {"dtype": torch.float16},
    "fp32": {"dtype": torch.float32, "tokens": 300, "offsets": RAGGED},
    "odd channels": {"channels": 37, "tokens": 300, "offsets": RAGGED},
    **{f"width {w}": {"width": w, "tokens": 300, "offsets": RAGGED} for w in (1, 2, 3, 5, 16)},
    **{f"{t} tokens": {"tokens": t, "channels": 16} for t in (0, 1, 21, 63, 65, 112, 1500)},
    "empty rows": {"batch": 3, "tokens": 0},
    "no channels": {"channels": 0},
}


@named(CASES)
def test_matches_the_definition(backend, case):
    check(convolve, backend, conv_inputs(backend.device, **case))


@pytest.mark.sanitize
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("width", [4, 3])
def test_every_kernel(general_backend, width, activation):
    sizes = {"width": width, "activation": activation, "offsets": [0, 1, 1, 3, 67]}
    check(convolve, general_backend, conv_inputs(general_backend.device, **sizes))


def test_the_definition_is_conv1d():
    inputs = in_float64(conv_inputs("cpu", batch=2))
    x, weight, bias, before = (inputs[name] for name in ("x", "weight", "bias", "initial_state"))
    tokens = torch.cat([before, x], dim=1)
    expected = functional.conv1d(tokens.mT, weight[:, None], bias, groups=len(weight)).mT
    results = convolve(reference, inputs)
    assert_close(results["out"], functional.silu(expected), 1e-14)
    assert torch.equal(results["state"], tokens[:, -3:])


@quick
@given(
    cuts=strategies.lists(strategies.integers(0, 140), min_size=2, max_size=12),
    tail=strategies.integers(0, 5),
    channels=strategies.sampled_from([8, 13, 24]),
    width=strategies.sampled_from([4, 4, 4, 1, 2, 7]),
)
def test_any_documents(general_backend, cuts, tail, channels, width):
    backend, sizes = general_backend, {"channels": channels, "width": width, "dtype": torch.float32}
    offsets = [0, *sorted(cuts)]
    inputs = conv_inputs(backend.device, tokens=max(cuts) + tail, offsets=offsets, **sizes)
    check(convolve, backend, inputs)


def test_shards_that_pass_their_state_on_equal_one_call(backend):
    class InShards:
        @staticmethod
        def causal_conv(x, initial_state, **options):
            outs, state = [], initial_state
            for shard in x.split([30, 1, 0, 2, 37], dim=1):
                out, state = backend.causal_conv(shard, initial_state=state, **options)
                outs.append(out)
            return torch.cat(outs, dim=1), state

    inputs = conv_inputs(backend.device, batch=2, dtype=torch.float32)
    actual, expected = convolve(InShards, inputs), convolve(backend, inputs)
    assert torch.equal(actual["out"], expected["out"])
    assert_accurate(actual, expected, torch.float32)


def test_the_state_alone_is_differentiable(backend):
    inputs = conv_inputs(backend.device)
    x = inputs["x"].requires_grad_()
    _, state = backend.causal_conv(x, inputs["weight"], output_final_state=True)
    state.backward(inputs["d_state"])
    assert torch.equal(x.grad, functional.pad(inputs["d_state"][0], (0, 0, 67, 0)))


@pytest.mark.parametrize("offsets", [[0, 37, 100], [0, 0], [0]])
def test_tokens_outside_documents_are_not_read(backend, offsets):
    inputs = conv_inputs(backend.device, tokens=128, offsets=offsets)
    expected = convolve(backend, inputs)
    outside = slice(offsets[-1], None)
    inputs["x"][outside] = inputs["d_out"][outside] = torch.nan
    actual = convolve(backend, inputs)
    assert_identical(actual, expected)
    assert_zero(out=actual["out"][outside], d_x=actual["d_x"][outside])


@pytest.mark.parametrize("width", [2, 4])
def test_a_nan_reaches_only_its_window_and_document(backend, width):
    inputs = conv_inputs(backend.device, width=width, offsets=[0, 32, 70])
    inputs["x"][[10, 31], 5] = torch.nan
    spoiled = convolve(backend, inputs)["out"].isnan().nonzero().tolist()
    assert spoiled == [[t, 5] for t in (*range(10, 10 + width), 31)]


def test_large_inputs_saturate(backend):
    inputs = conv_inputs(backend.device)
    check(convolve, backend, inputs | {"x": 300 * inputs["x"]})


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [4, 3])
def test_bad_offsets_stay_in_bounds(gpu_backend, width):
    inputs = conv_inputs(gpu_backend.device, width=width, offsets=[0, 20, 30, 40, 50, 70])
    expected = convolve(gpu_backend, inputs)["out"][:20]
    inputs["offsets"] = int32([-(2**31), 20, 2**31 - 1, 40, 25, 900], gpu_backend.device)
    assert torch.equal(convolve(gpu_backend, inputs)["out"][:20], expected)


@pytest.mark.large
def test_more_than_2_to_the_31_elements(gpu_backend):
    channels, tokens = 8192, 2**18 + 64
    small = conv_inputs(gpu_backend.device, tokens=64, channels=channels, **PLAIN)
    large = {n: functional.pad(small[n], (0, 0, tokens - 64, 0)) for n in ("x", "d_out")}
    actual, expected = convolve(gpu_backend, small | large), convolve(gpu_backend, small)
    assert_accurate(actual | {n: actual[n][-64:] for n in ("out", "d_x")}, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(5)}, ValueError, r"x must have 2 dimensions \(packed\)"),
        ({"x": torch.ones(5, 8).double()}, ValueError, "x must be bfloat16, .* got float64"),
        ({"weight": None}, TypeError, "weight must be a tensor, got NoneType"),
        ({"weight": torch.ones(8, 1, 4)}, ValueError, r"weight must be .* got \[8, 1, 4\]"),
        ({"weight": torch.ones(7, 4)}, ValueError, r"weight must be float32 \[8, 4\]"),
        ({"weight": torch.ones(8, 17)}, ValueError, "the width of weight must be from 1 to 16"),
        ({"bias": torch.ones(7)}, ValueError, r"bias must be float32 \[8\], got float32 \[7\]"),
        ({"activation": "relu"}, ValueError, "activation must be None or 'silu', got 'relu'"),
        ({"initial_state": torch.ones(1, 4, 8)}, ValueError, r"initial_state must .* \[1, 3, 8\]"),
        ({"offsets": []}, ValueError, "offsets must be"),
        ({"offsets": [0.0, 5.0]}, ValueError, "offsets must be int32"),
        ({"offsets": [0, 4, 2]}, ValueError, "offsets"),
        ({"offsets": [0, 2**32]}, ValueError, "offsets"),
        ({"offsets": [0, 5], "x": torch.ones(2, 5, 8)}, ValueError, "offsets must come with"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=f"causal_conv: {message}"):
        tercet.causal_conv(**{"x": torch.ones(5, 8), "weight": torch.ones(8, 4)} | change)
