"""mHC on the inputs that break other implementations, and on bad ones."""

import math
import re

import pytest
import torch

import tercet
from support.checks import for_reference
from support.compare import assert_close, assert_identical, assert_zero
from support.inputs import named
from support.mhc import OPERATORS, check_mhc, mhc_inputs, run_mhc
from tercet import reference


def with_logits(backend, logits, **options):
    """Inputs of pre whose res logits are these, and pre's results."""
    inputs = mhc_inputs(backend.device, "mhc_pre", tokens=(1,), width=8, **options)
    inputs["phi"].zero_()
    inputs["bias"][8:] = logits.flatten()
    inputs["bias"].requires_grad_()
    return inputs, backend.mhc_pre(**inputs)


def test_orientation(backend):
    x = torch.arange(1.0, 5.0, device=backend.device).bfloat16()[None, :, None].expand(1, 4, 8)
    h_res = torch.eye(4, device=backend.device).roll(1, dims=1)[None]
    y = backend.mhc_post(x, x.new_zeros(1, 8), h_res.new_ones(1, 4), h_res)
    assert y[0, :, 0].tolist() == [4, 1, 2, 3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_keep_fp32_accuracy(backend, dtype):
    inputs = mhc_inputs(backend.device, "mhc_pre", tokens=(256,), width=7168, dtype=dtype)
    actual, expected = backend.mhc_pre(**inputs), reference.mhc_pre(**for_reference(inputs))
    for name in ("h_pre", "h_post", "h_res"):
        assert_close(getattr(actual, name), getattr(expected, name), 1e-5, name)


def test_fp16_streams_do_not_narrow_the_range_of_phi(backend):
    """Both phi and the gradient of the projection lie far outside fp16."""
    inputs = mhc_inputs(backend.device, "mhc_pre", dtype=torch.float16)
    inputs["phi"] *= 1e-9
    inputs["alpha"] *= 1e9
    check_mhc(backend, "mhc_pre", inputs)


def test_unconverged_sinkhorn(backend):
    inputs, pre = with_logits(backend, torch.full((4, 4), -30.0).tril(-1))
    (h_res,) = pre.h_res
    assert h_res.sum(dim=0).tolist() == pytest.approx([1] * 4, abs=1e-5)
    assert h_res.sum(dim=1).tolist() == pytest.approx([1.063, 1.019, 0.978, 0.940], abs=6e-4)
    (d_bias,) = torch.autograd.grad(h_res[0, 0], inputs["bias"])
    assert d_bias[8].item() == pytest.approx(0.003258, abs=1e-6)


@pytest.mark.parametrize("variant", ["deepseek", "megatron"])
def test_huge_logits(backend, variant):
    inputs = mhc_inputs(backend.device, "mhc_pre", variant=variant)
    inputs["bias"] = 100 * inputs["bias"].sign()
    actual = run_mhc(backend, "mhc_pre", inputs)
    expected = run_mhc(reference, "mhc_pre", for_reference(inputs))
    assert all(result.isfinite().all() for result in actual.values())
    for name, limit in (("h_res", 1e-4), ("h_post", 1e-4), ("d_x", 1.5e-2)):
        assert_close(actual[name], expected[name], limit, name)


def test_a_logit_on_its_bound_keeps_its_gradient(backend):
    logits = torch.tensor([-2.0, -1.0, 1.0, 2.0]).repeat(4, 1)
    inputs, pre = with_logits(backend, logits, clamp=(-1, 1))
    (d_bias,) = torch.autograd.grad(pre.h_res[0, 0, 1], inputs["bias"])
    assert (d_bias[8:].view(4, 4) != 0).tolist() == [[False, True, True, False]] * 4


@pytest.mark.parametrize("variant", ["deepseek", "megatron"])
def test_a_token_of_zeros(backend, variant):
    inputs = mhc_inputs(backend.device, "mhc_pre", variant=variant, norm_eps=1e-3)
    inputs["x"][3] = 0
    assert_zero(h_in=check_mhc(backend, "mhc_pre", inputs)["h_in"][3])


@pytest.mark.parametrize("operator", OPERATORS)
def test_nan_stays_in_its_token(backend, operator):
    inputs = mhc_inputs(backend.device, operator)
    clean = run_mhc(backend, operator, inputs)
    inputs["x"][0] = math.nan
    spoiled = run_mhc(backend, operator, inputs)
    names = clean.keys() - {"d_phi", "d_alpha", "d_bias"}
    assert_identical(*({name: x[name][1:] for name in names} for x in (spoiled, clean)))


@pytest.mark.parametrize("operator", ["mhc_pre", "mhc_post_pre"])
def test_nan_changes_no_bit_of_later_tokens(backend, operator):
    """A NaN looks like a missing sum to the sm90 sweep, which leaves the rest to another kernel."""
    inputs = mhc_inputs(backend.device, operator, tokens=(300,), width=2048)
    clean = getattr(backend, operator)(**inputs).h_in
    inputs["x"][:16] = math.nan
    spoiled = getattr(backend, operator)(**inputs).h_in
    assert spoiled[:16].isnan().all()
    assert_identical({"h_in": spoiled[16:]}, {"h_in": clean[16:]})


@pytest.mark.gpu
def test_a_busy_card_changes_no_bit():
    """Other streams hold some SMs, so not all blocks of the sm90 sweep run together."""
    inputs = mhc_inputs("cuda", "mhc_post_pre", tokens=(2048,), width=4096)
    alone = tercet.mhc_post_pre(**inputs)._asdict()
    torch.cuda.synchronize()
    for _ in range(7):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
    assert_identical(tercet.mhc_post_pre(**inputs)._asdict(), alone)


def whole_and_from(backend, operator, inputs, first):
    """The results for the tokens from ``first`` on: among the others, and run alone."""
    per_token = inputs.keys() - {"phi", "alpha", "bias"}

    def run(start):
        leaves = {name: inputs[name][start:].detach().requires_grad_() for name in per_token}
        output = getattr(backend, operator)(**inputs | leaves)
        results = [output] if isinstance(output, torch.Tensor) else list(output)
        gradients = torch.autograd.grad(results, list(leaves.values()), results)
        return {str(i): x[first - start :].clone() for i, x in enumerate((*results, *gradients))}

    return run(0), run(first)


@pytest.mark.parametrize("operator", ["mhc_post", "mhc_post_pre"])
def test_more_tokens_than_a_grid_dimension(backend, operator):
    inputs = mhc_inputs(backend.device, operator, tokens=(70000,), width=8)
    assert_identical(*whole_and_from(backend, operator, inputs, 35000))


@pytest.mark.large
@pytest.mark.parametrize("operator", ["mhc_pre", "mhc_post", "mhc_post_pre"])
def test_over_2_to_the_31_elements(gpu_backend, operator):
    tokens, few = 2**17 + 64, mhc_inputs(gpu_backend.device, operator, tokens=(64,), width=4096)
    inputs = {
        name: x if name in ("phi", "alpha", "bias") else torch.cat([x] * (tokens // 64))
        for name, x in few.items()
    }
    assert_identical(*whole_and_from(gpu_backend, operator, inputs, tokens - 64))


@named(
    {
        "x_rank": ({"x": torch.ones(4, 8)}, "x must have 3 dimensions (packed) or 4 (batched)"),
        "x_type": ({"x": torch.ones(3, 4, 8).double()}, "x must be float32 [3, 4, 8], got float64"),
        "no_streams": ({"x": torch.ones(3, 0, 8)}, "the number of streams must be from 1 to 256"),
        "no_width": ({"x": torch.ones(3, 4, 0)}, "the width of x must be from 1"),
        "h_out": ({"h_out": torch.ones(3, 8)}, "h_out must be bfloat16 [3, 8], got float32 [3, 8]"),
        "h_post": (
            {"h_post": torch.ones(3, 5)},
            "h_post must be float32 [3, 4], got float32 [3, 5]",
        ),
        "h_res": ({"h_res": torch.ones(3, 16)}, "h_res must be float32 [3, 4, 4], got"),
        "phi": ({"phi": torch.ones(32, 24)}, "phi must be float32 [24, 32], got float32 [32, 24]"),
        "alpha": ({"alpha": torch.ones(())}, "alpha must be float32 [3], got float32 []"),
        "bias": ({"bias": torch.ones(4)}, "bias must be float32 [24], got float32 [4]"),
        "pre_mix": ({"pre_mix": torch.ones(4)}, "pre_mix must be float32 [3, 4], got float32 [4]"),
        "iterations": ({"iterations": 0}, "iterations must be from 1 to 65536, got 0"),
        "eps": ({"eps": -1.0}, "eps must be at least 0, got -1"),
        "norm_eps": ({"norm_eps": math.nan}, "norm_eps must be finite, got nan"),
        "clamp": ({"clamp": (0.5, 0)}, "clamp must be a lower and then an upper bound, got 0.5"),
        "variant": ({"variant": "v4"}, "variant must be one of ('deepseek', 'megatron'), got 'v4'"),
        "backend": ({"backend": "sm90"}, "backend must be cpu for tensors on the CPU, got sm90"),
    }
)
def test_bad_values_are_named(case):
    changes, message = case
    inputs = mhc_inputs("cpu", "mhc_post_pre", tokens=(3,), width=8)
    with pytest.raises(ValueError, match=re.escape(f"mhc_post_pre: {message}")):
        tercet.mhc_post_pre(**inputs | changes)


@pytest.mark.parametrize(("name", "value"), [("h_res", None), ("phi", [1.0]), ("clamp", 3.0)])
def test_bad_types_are_named(name, value):
    with pytest.raises(TypeError, match=f"mhc_post_pre: {name} must be"):
        tercet.mhc_post_pre(**mhc_inputs("cpu", "mhc_post_pre") | {name: value})


@pytest.mark.gpu
@pytest.mark.parametrize("case", [{"streams": 3}, {"width": 12}, {"dtype": torch.float32}], ids=str)
def test_sm90_says_what_it_needs(case):
    with pytest.raises(ValueError, match=r"mhc_pre: backend sm90 needs .*, got"):
        tercet.mhc_pre(**mhc_inputs("cuda", "mhc_pre", **case), backend="sm90")
