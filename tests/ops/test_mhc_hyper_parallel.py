"""hyper-parallel's mHC functions: their results, their backward functions and their errors."""

import math

import pytest
import torch

from support.checks import for_reference, gradients, leaves_of
from support.compare import assert_accurate, assert_close, assert_identical
from support.mhc import mhc_inputs, upstream
from tercet import reference
from tercet.compat import hyper_parallel as hp

NAMES = (
    "h_in",
    "h_post",
    "h_res",
    "h_pre",
    "hc_before_norm",
    "inv_rms",
    "sum_out",
    "norm_out",
    "h_res_logits",
)
EPS = 0.01  # large enough to show where it is added

each_layout = pytest.mark.parametrize("tokens", [(7,), (2, 5)], ids=["packed", "batched"])


def pre_inputs(device, **sizes):
    return leaves_of(mhc_inputs(device, "mhc_pre", width=24, **sizes))


def definition(x, phi, alpha, bias, rounds, clamp):
    """All nine results."""
    n, u = x.shape[-2], x.flatten(-2)
    pre = reference.mhc_pre(x, phi, alpha, bias, iterations=rounds, eps=EPS, clamp=clamp)
    m, r = u @ phi.T, (u.square().mean(dim=-1, keepdim=True) + 1e-6).rsqrt()
    logits = (alpha[2] * m * r + bias)[..., 2 * n :].unflatten(-1, (n, n))
    bounded = logits.clamp(*clamp) if clamp else logits
    sums = [(bounded - bounded.amax(dim=-1, keepdim=True)).exp().sum(dim=-1) + EPS]
    matrices = [bounded.softmax(dim=-1) + EPS]
    for step in range(1, 2 * rounds):
        dim = -2 if step % 2 else -1
        sums.append(matrices[-1].sum(dim=dim) + EPS)
        matrices.append(matrices[-1] / sums[-1].unsqueeze(dim))
    traces = torch.stack(sums), torch.stack(matrices), torch.stack([logits] * 2 * rounds)
    return pre.h_in, pre.h_post, pre.h_res.flatten(-2), pre.h_pre, m, r, *traces


def given_for(results):
    return [upstream(name, x) for name, x in zip(NAMES, results[:3], strict=False)]


def differentiated(results, leaves):
    return gradients(results[:3], leaves, given_for(results))


@each_layout
@pytest.mark.parametrize("clamp", [None, (-1.0, 0.0), (-math.inf, 0.5)], ids=str)
@pytest.mark.parametrize("streams", [4, 3])
@pytest.mark.filterwarnings("ignore::tercet.BackendWarning")
def test_pre(device, tokens, clamp, streams):
    leaves = pre_inputs(device, tokens=tokens, streams=streams)
    function = hp.npu_mhc_pre_clamp_sinkhorn if clamp else hp.npu_mhc_pre_sinkhorn
    actual = function(*leaves.values(), streams, 3, EPS, 1e-6, True, *clamp or ())
    exact = leaves_of(for_reference(leaves))
    expected = definition(*exact.values(), 3, clamp)
    assert [x.requires_grad for x in actual] == [True] * 3 + [False] * (6 if clamp else 5)
    assert [x.dtype for x in actual] == [torch.bfloat16] + [torch.float32] * (len(actual) - 1)
    for name, result, truth in zip(NAMES, actual, expected, strict=False):
        assert_close(result, truth, 5e-3 if name == "h_in" else 1e-4, name)
    assert_accurate(differentiated(actual, leaves), differentiated(expected, exact))


def test_two_zeros_mean_no_clamp(device):
    leaves = pre_inputs(device)
    plain, clamped = hp.npu_mhc_pre_sinkhorn(**leaves), hp.npu_mhc_pre_clamp_sinkhorn(**leaves)
    assert_identical(*(dict(zip(NAMES[:8], x, strict=False)) for x in (clamped, plain)))
    assert clamped[8].stride(0) == 0


@pytest.mark.parametrize("function", [hp.npu_mhc_pre_sinkhorn, hp.npu_mhc_pre_clamp_sinkhorn])
def test_without_out_flag(device, function):
    leaves = pre_inputs(device)
    full, brief = function(**leaves), function(**leaves, out_flag=False)
    assert [(x.numel(), x.dtype) for x in brief[3:]] == [(0, torch.float32)] * (len(full) - 3)
    assert_identical(differentiated(brief, leaves), differentiated(full, leaves))


def test_no_tokens(device):
    results = hp.npu_mhc_pre_clamp_sinkhorn(**pre_inputs(device, tokens=(2, 0)))
    assert [list(x.shape) for x in results[6:]] == [[40, 2, 0, 4], *[[40, 2, 0, 4, 4]] * 2]


@each_layout
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("clamp", [(), (-1.0, 0.5)], ids=str)
def test_pre_backward_functions_equal_autograd(device, tokens, flat, clamp):
    leaves = pre_inputs(device, tokens=tokens)
    name = "npu_mhc_pre_clamp_sinkhorn" if clamp else "npu_mhc_pre_sinkhorn"
    results = getattr(hp, name)(*leaves.values(), 4, 3, EPS, 0.1, True, *clamp)
    d_h_in, d_h_post, d_h_res = given_for(results)
    d_h_res = d_h_res if flat else d_h_res.unflatten(-1, (4, 4))
    arguments = d_h_in, d_h_post, d_h_res, *leaves.values(), *results[3:], EPS, *clamp
    actual = getattr(hp, f"{name}_backward")(*arguments)
    expected = differentiated(results, leaves)
    assert not any(x.requires_grad for x in actual)
    assert_identical(dict(zip(expected, actual, strict=True)), expected)


@each_layout
@pytest.mark.parametrize("form", ["square", "flat", "absent"])
def test_post_and_its_backward(device, tokens, form):
    x, h_out, h_post, square = mhc_inputs(device, "mhc_post", tokens=tokens).values()
    h_res = {"square": square, "flat": square.flatten(-2), "absent": None}[form]
    inputs = {"x": x, "h_res": h_res, "h_out": h_out, "h_post": h_post}
    leaves = leaves_of(inputs)
    y = hp.npu_mhc_post(**inputs | leaves)
    truth = reference.mhc_post(x.double(), h_out, h_post, None if h_res is None else square)
    assert_close(y, truth, 5e-3)
    d_y = upstream("y", y)
    actual = dict(zip(inputs, hp.npu_mhc_post_backward(d_y, **inputs | leaves), strict=True))
    assert (actual["h_res"] is None) == (h_res is None)
    assert not actual["x"].requires_grad
    assert_identical({f"d_{name}": actual[name] for name in leaves}, gradients(y, leaves, d_y))


def test_classes_take_arguments_by_position_or_name():
    leaves = pre_inputs("cpu")
    x = leaves["x"]
    plain = hp.NpuMhcPreSinkhornDFunction.apply(*leaves.values(), 4, num_iters=2)
    clamped = hp.NpuMhcPreClampSinkhornDFunction.apply(*leaves.values(), 4, 2, clamp_min=-99.0)
    assert (len(plain), len(clamped), len(plain[6])) == (8, 9, 4)
    h_in, h_post, h_res = plain[:3]
    y = hp.NpuMhcPostDFunction.apply(x, h_res, h_in, h_post=h_post)
    assert torch.equal(y, hp.npu_mhc_post(x, h_res, h_in, h_post))


@pytest.mark.parametrize(
    ("positional", "names"), [(5, []), (4, ["x"]), (4, ["other"]), (3, [])], ids=str
)
def test_classes_refuse_surplus_repeated_unknown_and_missing_arguments(positional, names):
    with pytest.raises(TypeError, match="argument"):
        hp.NpuMhcPostDFunction.apply(*[torch.ones(1, 1, 1)] * positional, **dict.fromkeys(names))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hc_mult": 2}, "hc_mult must be the streams of x, 4, got 2"),
        ({"num_iters": 0}, "num_iters must be at least 1, got 0"),
        ({"clamp_min": 0.5}, "clamp_min must be at most clamp_max, 0.0, got 0.5"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=f"npu_mhc_pre_clamp_sinkhorn: {message}"):
        hp.npu_mhc_pre_clamp_sinkhorn(**pre_inputs("cpu"), **options)


def test_the_backward_function_needs_the_saved_results():
    leaves = pre_inputs("cpu")
    results = hp.npu_mhc_pre_sinkhorn(**leaves, out_flag=False)
    with pytest.raises(ValueError, match=r"sum_out must be \[2 \* num_iters, 21, 4\]"):
        hp.npu_mhc_pre_sinkhorn_backward(*results[:3], *leaves.values(), *results[3:])
