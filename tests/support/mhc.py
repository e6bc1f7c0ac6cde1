"""Inputs for the mHC operators, and a check of every result and gradient against float64."""

import torch

from support.checks import for_reference, leaves_of
from support.compare import assert_accurate
from support.inputs import moved
from tercet import reference

OPERATORS = ("mhc_pre", "mhc_post", "mhc_post_pre", "mhc_head")

# Held to the limit for fp32, whatever the type of the streams.
FP32 = {"h_pre", "h_post", "h_res"}
FP32 |= {f"d_{name}" for name in (*FP32, "phi", "alpha", "bias", "pre_mix")}


def mhc_inputs(
    device,
    operator,
    *,
    tokens=(21,),
    streams=4,
    width=136,
    dtype=torch.bfloat16,
    single_pass=False,
    **options,
):
    """The arguments of an operator. Logits have a deviation near 1, and tokens differ in scale."""
    n = streams
    scale = torch.randn(*tokens, 1, 1).mul(0.5).exp()
    inputs = {"x": (scale * torch.randn(*tokens, n, width)).to(dtype)}
    if "post" in operator:
        inputs["h_out"] = torch.randn(*tokens, width).to(dtype)
        inputs["h_post"] = 2 * torch.rand(*tokens, n)
        inputs["h_res"] = torch.randn(*tokens, n, n).softmax(dim=-2)
    if operator != "mhc_post":
        rows, parts = (n, 1) if operator == "mhc_head" else (n * n + 2 * n, 3)
        inputs["phi"] = torch.randn(rows, n * width) * (n * width) ** -0.5
        inputs["alpha"] = 0.5 + torch.rand(parts)
        inputs["bias"] = 0.5 * torch.randn(rows)
    if single_pass:
        inputs["pre_mix"] = torch.rand(*tokens, n)
    return moved(inputs, device) | options


def upstream(name, like):
    """The same gradient for a result on every device, and exact in every type."""
    generator = torch.Generator().manual_seed(sum(name.encode()))
    return (torch.randint(-64, 65, like.shape, generator=generator) / 32).to(like)


def run_mhc(ops, operator, inputs, *, used=None):
    """Results and gradients by name. Only the results in ``used``, if given, have gradients."""
    leaves = leaves_of(inputs)
    output = getattr(ops, operator)(**inputs | leaves)
    results = {"out": output} if isinstance(output, torch.Tensor) else output._asdict()
    chosen = {name: x for name, x in results.items() if used is None or name in used}
    given = [upstream(name, x) for name, x in chosen.items()]
    gradients = torch.autograd.grad(
        list(chosen.values()), list(leaves.values()), given, materialize_grads=True
    )
    named = {f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: x.detach() for name, x in results.items()} | named


class _RoundedStreams:
    """``mhc_post_pre`` in float64, with pre reading the streams as the kernel rounded them."""

    def __init__(self, streams):
        self.streams = streams

    def mhc_post_pre(self, x, h_out, h_post, h_res, **rest):
        exact = reference.mhc_post(x, h_out, h_post, h_res)
        rounded = exact + (self.streams.to(exact) - exact).detach()
        return reference.mhc_pre(rounded, **rest)._replace(streams=exact)


def check_mhc(ops, operator, inputs, *, used=None):
    actual = run_mhc(ops, operator, inputs, used=used)
    fused = operator == "mhc_post_pre"
    truth = _RoundedStreams(actual["streams"]) if fused else reference
    expected = run_mhc(truth, operator, for_reference(inputs), used=used)
    dtype = inputs["x"].dtype
    assert {name: x.dtype for name, x in actual.items()} == {
        name: torch.float32 if name in FP32 else dtype for name in actual
    }
    assert_accurate(actual, expected, dtype)
    # The portable backends round the gradient of the streams before post's backward reads it.
    precise = (FP32 - {"d_h_post", "d_h_res"} if fused else FP32) & actual.keys()
    assert_accurate(
        *({name: x[name] for name in precise} for x in (actual, expected)), torch.float32
    )
    return actual
