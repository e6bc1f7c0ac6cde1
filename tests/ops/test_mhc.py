"""The mHC operators against float64, over shapes, options and layouts."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import tercet
from support.backends import host_threads
from support.compare import assert_close, assert_identical, assert_zero
from support.inputs import named
from support.mhc import OPERATORS, check_mhc, mhc_inputs, run_mhc

each_operator = pytest.mark.parametrize("operator", OPERATORS)
each_pre = pytest.mark.parametrize("operator", ["mhc_pre", "mhc_post_pre"])


@each_operator
@named(
    {
        "one_token": {"tokens": (1,), "width": 64},
        "narrowest": {"tokens": (63,), "width": 8},
        "batched": {"tokens": (5, 13), "width": 128},
        "whole_steps": {"tokens": (112,), "width": 256},
        "ragged_slices_and_spans": {"tokens": (19,), "width": 1032},
        "fp16": {"tokens": (35,), "width": 264, "dtype": torch.float16},
    }
)
def test_shapes(backend, operator, case):
    check_mhc(backend, operator, mhc_inputs(backend.device, operator, **case))


@pytest.mark.parametrize("operator", ["mhc_pre", "mhc_post_pre"])
def test_enough_tokens_to_wrap_every_ring(backend, operator):
    """A block of the sm90 sweeps takes at least five steps, on up to 132 SMs."""
    check_mhc(backend, operator, mhc_inputs(backend.device, operator, tokens=(10700,), width=24))


@each_pre
def test_more_slices_than_run_at_once(backend, operator):
    """The first blocks of the sm90 sweep wait in vain for the last ones' sums."""
    check_mhc(backend, operator, mhc_inputs(backend.device, operator, tokens=(2,), width=34000))


@each_operator
@named(
    {
        "fp32": {"dtype": torch.float32, "width": 300},
        "odd_width": {"width": 37},
        "width_one": {"width": 1, "dtype": torch.float32},
        "two_streams": {"streams": 2, "tokens": (65,), "dtype": torch.float16},
        "three_streams": {"streams": 3, "tokens": (2, 7), "width": 259},
        "five_wide_streams": {"streams": 5, "tokens": (5,), "width": 1061, "dtype": torch.float32},
        "nine_streams": {"streams": 9, "width": 20},
    }
)
def test_any_streams_width_and_type(general_backend, operator, case):
    check_mhc(general_backend, operator, mhc_inputs(general_backend.device, operator, **case))


@each_pre
@named(
    {
        "one_round": {"iterations": 1},
        "many_rounds": {"iterations": 100},
        "clamp": {"clamp": (-0.5, 1.0)},
        "one_sided_clamp": {"clamp": (-math.inf, 0.0)},
        "large_eps": {"eps": 0.05, "norm_eps": 0.3},
        "no_eps": {"eps": 0, "norm_eps": 0},
        "single_pass": {"single_pass": True},
        "megatron": {"variant": "megatron"},
        "megatron_large_eps": {"variant": "megatron", "eps": 0.7, "norm_eps": 0.3},
    }
)
def test_options(backend, operator, case):
    check_mhc(backend, operator, mhc_inputs(backend.device, operator, width=40, **case))


@each_pre
@pytest.mark.parametrize("used", ["h_in", "h_post", "h_res", "h_pre", "streams"])
def test_one_result_alone_has_a_gradient(backend, operator, used):
    check_mhc(backend, operator, mhc_inputs(backend.device, operator, width=40), used={used})


def test_post_without_mixing(backend):
    check_mhc(backend, "mhc_post", mhc_inputs(backend.device, "mhc_post") | {"h_res": None})


@each_operator
@pytest.mark.parametrize("tokens", [(0,), (2, 0), (0, 3)])
def test_no_tokens(backend, operator, tokens):
    results = check_mhc(backend, operator, mhc_inputs(backend.device, operator, tokens=tokens))
    assert_zero(**results)


@pytest.mark.sanitize
@each_operator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_cases_of_every_kernel(gpu_backend, operator, dtype):
    check_mhc(gpu_backend, operator, mhc_inputs(gpu_backend.device, operator, dtype=dtype))


@pytest.mark.sanitize
@each_pre
@named(
    {
        "slices_trade_sums": {"tokens": (200,), "width": 264},
        "more_slices_than_a_warp_has_lanes": {"tokens": (3,), "width": 8456},
        "given_weights": {"single_pass": True},
    }
)
def test_small_cases_of_the_collapse(gpu_backend, operator, case):
    check_mhc(gpu_backend, operator, mhc_inputs(gpu_backend.device, operator, **case))


@pytest.mark.sanitize
def test_small_case_of_the_gates_for_any_streams(general_backend):
    inputs = mhc_inputs(general_backend.device, "mhc_pre", streams=3, width=5, dtype=torch.float32)
    check_mhc(general_backend, "mhc_pre", inputs)


def test_any_small_problem(general_backend):
    @settings(max_examples=20, derandomize=True, deadline=None, database=None)
    @given(
        operator=st.sampled_from(["mhc_pre", "mhc_post_pre"]),
        tokens=st.lists(st.integers(2, 9), min_size=1, max_size=2),
        streams=st.integers(2, 6),
        width=st.integers(2, 70),
        iterations=st.integers(1, 25),
        variant=st.sampled_from(["deepseek", "megatron"]),
        single_pass=st.booleans(),
    )
    def check(operator, **case):
        torch.manual_seed(0)
        inputs = mhc_inputs(general_backend.device, operator, dtype=torch.float32, **case)
        h_res = check_mhc(general_backend, operator, inputs)["h_res"]
        assert_close(h_res.sum(dim=-2), 1, 1e-4)

    check()


def test_one_stream(general_backend):
    """Sinkhorn gives 1 whatever the logit, so its row has no gradient to compare."""
    inputs = mhc_inputs(general_backend.device, "mhc_post_pre", streams=1)
    assert_close(check_mhc(general_backend, "mhc_post_pre", inputs)["h_res"], 1, 1e-5)


def test_fused_forward_equals_post_and_then_pre(backend):
    inputs = mhc_inputs(backend.device, "mhc_post_pre")
    x, h_out, h_post, h_res, *parameters = inputs.values()
    separate = backend.mhc_pre(backend.mhc_post(x, h_out, h_post, h_res), *parameters)
    assert_identical(backend.mhc_post_pre(**inputs)._asdict(), separate._asdict())


def test_streams_are_handed_through_without_a_copy(backend):
    inputs = mhc_inputs(backend.device, "mhc_pre")
    x = inputs["x"].requires_grad_()
    assert backend.mhc_pre(**inputs).streams.data_ptr() == x.data_ptr()


def sliced(x):
    """Part of a tensor that is wider in every dimension."""
    wide = x.new_full([size + 8 for size in x.shape], math.nan)
    return wide[tuple(slice(8, None) for _ in x.shape)].copy_(x)


def shifted(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def reversed_strides(x):
    order = list(range(x.dim()))[::-1]
    return x.permute(order).contiguous().permute(order)


@each_operator
@pytest.mark.parametrize("layout", [sliced, shifted, reversed_strides])
@pytest.mark.parametrize("tokens", [(9,), (2, 5)], ids=["packed", "batched"])
def test_views_equal_copies(backend, operator, layout, tokens):
    inputs = mhc_inputs(backend.device, operator, tokens=tokens, width=24)
    views = {name: layout(x) for name, x in inputs.items()}
    assert_identical(run_mhc(backend, operator, views), run_mhc(backend, operator, inputs))


@each_operator
def test_expanded_streams(backend, operator):
    inputs = mhc_inputs(backend.device, operator, tokens=(2, 5))
    inputs["x"] = inputs["x"][:, :, :1].expand(-1, -1, 4, -1)
    check_mhc(backend, operator, inputs)


@each_operator
def test_gradient_of_a_sum(backend, operator):
    inputs = mhc_inputs(backend.device, operator, width=24)
    x = inputs["x"].requires_grad_()
    output = getattr(backend, operator)(**inputs)
    results = [output] if isinstance(output, torch.Tensor) else list(output)
    expected = torch.autograd.grad(results, x, [*map(torch.ones_like, results)], retain_graph=True)
    actual = torch.autograd.grad([result.sum() for result in results], x)
    assert_identical({"d_x": actual[0]}, {"d_x": expected[0]})


@each_operator
def test_repeats_bit_for_bit(backend, operator):
    inputs = mhc_inputs(backend.device, operator, tokens=(70,))
    assert_identical(run_mhc(backend, operator, inputs), run_mhc(backend, operator, inputs))


def test_cpu_results_do_not_depend_on_the_threads():
    inputs = mhc_inputs("cpu", "mhc_post_pre", tokens=(200,))
    results = []
    for threads in (1, 16):
        with host_threads(threads):
            results.append(run_mhc(tercet, "mhc_post_pre", inputs))
    assert_identical(*results)


def test_16_bit_parameters_are_widened(device):
    narrow = {name: x.bfloat16() for name, x in mhc_inputs(device, "mhc_pre").items()}
    wide = {name: x.float() for name, x in narrow.items()} | {"x": narrow["x"]}
    expected = {name: x.bfloat16() for name, x in run_mhc(tercet, "mhc_pre", wide).items()}
    actual = run_mhc(tercet, "mhc_pre", narrow)
    assert_identical({name: x.bfloat16() for name, x in actual.items()}, expected)


@pytest.mark.parametrize(
    ("operator", "products"),
    [("mhc_pre", 25), ("mhc_post", 5), ("mhc_post_pre", 30), ("mhc_head", 5)],
)
def test_flops(operator, products):
    inputs = mhc_inputs("cpu", operator)
    with FlopCounterMode(display=False) as counter:
        run_mhc(tercet, operator, inputs)
    assert counter.get_total_flops() == 6 * products * inputs["x"].numel()
