"""Every public operator behind one interface, for the tests that all of them must pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from support import dsa, rope
from support.checks import assert_best_keys, attend, for_reference, teacher_of
from support.compare import assert_accurate, assert_identical, assert_nowhere
from support.dense import dense_inputs
from support.draws import Draws
from support.inputs import (
    FP8,
    attention_inputs,
    indexer_inputs,
    is_float,
    loss_inputs,
    moved,
    paged,
    whole_numbers,
    with_extra_keys,
    without,
)
from support.kda import assert_kda_accurate, expected_kda, kda_inputs, step_arguments
from support.kda_layer import conv_inputs, norm_inputs
from support.mhc import check_mhc, mhc_inputs
from support.sinks import sink_inputs
from tercet import KeyRanges, Teacher, reference


@dataclass(frozen=True)
class Operator:
    """One way to call a public function. Inputs and results are dictionaries.

    The input ``d_x`` is the upstream gradient of the result ``x``; by default that is ``x``.
    """

    function: str
    make: Callable  # (device, tokens, *, batch, dtype, ...): inputs, by default with every option
    call: Callable  # (the function's module or backend, the inputs but d_*): results
    draw: Callable  # Draws: random arguments for make
    outputs: tuple = ()  # the differentiable results
    unordered: tuple = ()  # the gradients whose bits repeat only in deterministic mode
    uncast: tuple = ()  # the 16-bit inputs that autocast leaves in fp32
    precise: tuple = ()  # the results that meet the limit for fp32 with any inputs
    inference_differs: bool = False  # by rounding, from a forward pass that records gradients
    own_check: Callable | None = None  # (operator, ops, inputs), in place of the usual comparison

    def forward(self, ops, inputs):
        arguments = {name: x for name, x in inputs.items() if not name.startswith("d_")}
        return {name: x for name, x in self.call(ops, arguments).items() if x is not None}

    def upstream(self, results, inputs):
        """The differentiable results, and their gradients."""
        names = [name for name in self.outputs if name in results]
        given = [inputs.get(f"d_{name}", results[name].detach()) for name in names]
        return [results[name] for name in names], given

    def run(self, ops, inputs, forward=None):
        """The results, and a gradient for each input that they depend on."""
        leaves = leaves_in(inputs)
        results = (forward or self.forward)(ops, inputs | leaves)
        outputs, upstream = self.upstream(results, inputs)
        if outputs:
            found = torch.autograd.grad(outputs, [*leaves.values()], upstream, allow_unused=True)
            results |= {f"d_{n}": x for n, x in zip(leaves, found, strict=True) if x is not None}
        return {name: x.detach() for name, x in results.items()}

    def check(self, ops, inputs):
        """Compares every result and gradient with the reference in float64."""
        (self.own_check or check_accuracy)(self, ops, inputs)


def leaves_in(inputs):
    floats = without(inputs, "cos", "sin").items()  # which refuse to be trained
    trained = {name: x for name, x in floats if is_float(x) and x.dtype != FP8}
    return {name: x.detach().requires_grad_() for name, x in trained.items() if name[:2] != "d_"}


def packed(inputs, offsets):
    """The inputs with other documents. Masks are built on the device, as a model would."""
    if "offsets" in inputs:
        return inputs | {"offsets": offsets}
    windows = {name: w for name, w in (("ranges", None), ("extra_ranges", 16)) if name in inputs}
    return inputs | {
        name: KeyRanges.from_offsets(offsets, inputs["q"].shape[0], window=window)
        for name, window in windows.items()
    }


def exact(inputs):
    """For the reference, which lacks the options that only steer kernels."""
    return for_reference(without(inputs, "keep_residual", "recompute"))


def operand_type(inputs):
    return inputs["q" if "q" in inputs else "x"].dtype


def check_accuracy(operator, ops, inputs, expected=None, compare=assert_accurate):
    actual, dtype = operator.run(ops, inputs), operand_type(inputs)
    expected = expected or operator.run(reference, exact(inputs))
    for name, x in actual.items():
        if is_float(x) and not name.startswith("d_"):
            assert x.dtype == (dtype if name in ("out", "state") else torch.float32), name
    compare(actual, expected, dtype)
    precise = [name for name in operator.precise if name in actual]
    compare(*({name: x[name] for name in precise} for x in (actual, expected)), torch.float32)
    return actual


def named_results(function, *names):
    """The ``call`` of a function that takes the inputs as they are."""

    def call(ops, arguments):
        results = getattr(ops, function)(**with_extra_keys(arguments))
        if isinstance(results, torch.Tensor):
            results = (results,)
        return dict(zip(names or results._fields, results, strict=True))

    return call


def operator(function, make, draw, results=(), **fields):
    return Operator(function, make, named_results(function, *results), draw, **fields)


def three_documents(tokens, batch):
    return [0, tokens // 3, tokens // 3, tokens] if batch is None else None


# The indexer


def make_quantize(device, tokens, *, batch=None, heads=3, width=128, **options):
    shape = [size for size in (batch, tokens, heads, width) if size is not None]
    x = torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(2).exp()
    return {"x": x.to(device, options.pop("dtype", torch.bfloat16)), **options}


def check_bits(operator, ops, inputs):
    assert_identical(operator.run(ops, inputs), operator.run(reference, moved(inputs, "cpu")))


def make_topk(device, tokens, *, topk=20, order="score", **sizes):
    inputs = indexer_inputs(device, **{"queries": tokens, "keys": tokens, "heads": 4} | sizes)
    return inputs | {"topk": topk, "order": order, "return_scores": True}


def check_picks(operator, ops, inputs):
    indices, scores = operator.run(ops, inputs).values()
    assert (indices.dtype, scores.dtype) == (torch.int32, torch.float32)
    assert indices.shape == scores.shape == (*inputs["q"].shape[:-2], inputs["topk"])
    assert_best_keys(exact(inputs), indices, scores, inputs["order"])


def make_paged_fp8(device, tokens, *, page=2, **sizes):
    return moved(paged(whole_numbers(make_topk("cpu", tokens, **sizes)), page), device)


def reduced(inputs, name, *, reduction, normalize):
    """A reduced loss has one upstream gradient."""
    upstream = inputs[name] if reduction == "none" else inputs[name].new_full((), 0.25)
    return inputs | {name: upstream, "reduction": reduction, "normalize": normalize}


def make_loss(device, tokens, *, reduction="none", normalize=False, **sizes):
    sizes = {"queries": tokens, "keys": tokens, "heads": 4, "slots": 24} | sizes
    return reduced(loss_inputs(device, **sizes), "d_loss", reduction=reduction, normalize=normalize)


# Attention

EVERY_OPTION = {"heads": 4, "slots": 24, "separate_rope": True}


def make_attention(device, tokens, **sizes):
    usual = EVERY_OPTION | {"keys": tokens, "extra": (tokens, 9, "window"), "sinks": True}
    return attention_inputs(device, queries=tokens, **usual | sizes)


def make_trained_attention(device, tokens, **sizes):
    return make_attention(device, tokens, **sizes) | {"keep_residual": True, "return_max": True}


def make_ranges(device, tokens, **sizes):
    """DeepSeek-V4's layer without picks, whose backward has kernels of its own."""
    v4 = {"rope": 0, "separate_rope": False, "slots": None, "extra": (tokens, None, "window")}
    return make_trained_attention(device, tokens, **v4 | sizes)


def call_backward(ops, arguments):
    shared = with_extra_keys(without(arguments, "value_dim", "upstream"))
    out, lse = ops.sparse_attention(**shared, value_dim=arguments["value_dim"])
    upstream = arguments["upstream"]
    options = {"return_probabilities": True}
    return ops.sparse_attention_backward(upstream, out, lse, **shared, **options)._asdict()


def make_backward(device, tokens, **sizes):
    inputs = make_attention(device, tokens, **sizes)
    return without(inputs, "d_out") | {"upstream": inputs["d_out"]}


def check_backward(operator, ops, inputs):
    x = exact(without(inputs, "upstream") | {"d_out": inputs["upstream"]})
    expected = attend(reference, x)
    for prefix in ("", "extra_"):
        if (indices := x.get(prefix + "indices")) is not None:
            keys = {name: x[prefix + name] for name in ("kv", "k_rope")}
            teacher = teacher_of(x | keys, expected["lse"])
            target = reference.attention_target(teacher, indices, x[prefix + "ranges"])
            expected[prefix + "probabilities"] = target
    check_accuracy(operator, ops, inputs, without(expected, "out", "lse"))


def make_target(device, tokens, **sizes):
    inputs = make_attention(device, tokens, extra=None, sinks=False, **sizes)
    return inputs | {"lse": (3 + torch.rand(inputs["q"].shape[:-1])).to(device)}


def call_target(ops, x):
    return {"target": ops.attention_target(teacher_of(x, x["lse"]), x["indices"], x["ranges"])}


def check_target(operator, ops, inputs):
    expected = operator.run(reference, exact(inputs))
    target = check_accuracy(operator, ops, inputs, expected)["target"]
    assert_nowhere((expected["target"] == 0) & (target != 0), "dead slots that are not 0")


def make_sinks(device, tokens, **sizes):
    usual = EVERY_OPTION | {"keys": tokens, "extra": (tokens, 9, "window"), "keep_prob": 0.5}
    inputs = sink_inputs(device, queries=tokens, **usual | sizes)
    return inputs | {"keep_residual": True, "return_max": True}


def make_dsa(device, tokens, *, reduction="none", normalize=False, return_kl=False, **sizes):
    usual = {"keys": tokens, "heads": 4, "extra": (tokens, None, "window"), "sinks": True}
    inputs = dsa.dsa_inputs(device, queries=tokens, **usual | sizes)
    inputs |= {"d_kl_term": inputs.pop("d_term"), "return_kl": return_kl, "keep_residual": True}
    return reduced(inputs, "d_kl_term", reduction=reduction, normalize=normalize)


def check_on_its_picks(operator, ops, inputs):
    picks = {"indices": operator.forward(ops, inputs)["indices"]}
    check_accuracy(operator, ops, inputs, operator.run(reference, exact(inputs) | picks))


def make_rope(device, tokens, *, batch=None, heads=3, width=128, **options):
    shape = [size for size in (batch, tokens, heads, width) if size is not None]
    return rope.rope_inputs(device, shape, **{"weight": True} | options)


def make_compressor(device, tokens, *, batch=None, channels=48, **options):
    shape = [size for size in (batch, tokens, channels) if size is not None]
    options = {"ratio": 2, "overlap": True, "offsets": three_documents(tokens, batch)} | options
    return rope.compressor_inputs(
        device, shape, **{n: x for n, x in options.items() if x is not None}
    )


def check_compressor(operator, ops, inputs):
    rope.check(rope.compress, ops, inputs)


# The dense warm-up


def make_dense(device, tokens, *, reduction="none", normalize=False, **sizes):
    inputs = dense_inputs(device, **{"queries": tokens, "keys": tokens, "widths": (64, 8)} | sizes)
    return reduced(inputs, "d_loss", reduction=reduction, normalize=normalize)


def call_attention_statistics(ops, x):
    rope = {"q_rope": x["q_rope"], "k_rope": x["k_rope"]}
    return ops.attention_statistics(x["teacher_q"], x["teacher_k"], x["ranges"], **rope)._asdict()


def call_index_statistics(ops, x):
    return ops.index_statistics(x["q"], x["k"], x["weights"], x["ranges"])._asdict()


def call_dense_loss(ops, x):
    top, total = call_attention_statistics(ops, x).values()
    lse = top + total.log() + x["excess"]
    teacher = Teacher(x["teacher_q"], x["teacher_k"], lse, q_rope=x["q_rope"], k_rope=x["k_rope"])
    options = {name: x[name] for name in ("ranges", "normalize", "reduction")}
    return {"loss": ops.indexer_loss(x["q"], x["k"], x["weights"], teacher, **options)}


# Kimi Delta Attention


def make_kda(device, tokens, *, batch=None, recompute=True, **sizes):
    usual = {"heads": 1, "group": 2, "offsets": three_documents(tokens, batch), "states": True}
    inputs = kda_inputs(device, tokens, batch=batch, **usual | sizes)
    return inputs | {"output_final_state": "d_final_state" in inputs, "recompute": recompute}


def check_kda(operator, ops, inputs):
    expected = expected_kda(without(inputs, "output_final_state", "recompute"))
    check_accuracy(operator, ops, inputs, expected, assert_kda_accurate)


def make_step(device, tokens, *, batch=None, **sizes):
    sizes = {"batch": tokens * (batch or 1), "heads": 1, "group": 2, "states": True} | sizes
    x = kda_inputs(device, 1, **sizes)
    return step_arguments(x) | {"d_out": x["d_out"][:, 0], "d_next_state": x["d_final_state"]}


def call_decoding(ops, x, inplace=False):
    with torch.no_grad():
        state = {"state": x["state"].clone(), "inplace": True} if inplace else {}
        return dict(zip(("out", "next_state"), ops.kda_step(**x | state), strict=True))


def check_step(operator, ops, inputs):
    expected = (operator if operator.outputs else DECODING).run(reference, exact(inputs))
    check_accuracy(operator, ops, inputs, expected, assert_kda_accurate)


def make_summary(device, tokens, **sizes):
    x = make_kda(device, tokens, **sizes | {"states": False})
    return without(x, "d_out", "output_final_state", "recompute") | {"upstream": x["d_out"]}


def call_summary(ops, x):
    summary = ops.kda_summary(**without(x, "upstream"), d_out=x["upstream"])
    return {f"{name}_of_documents": result for name, result in summary._asdict().items()}


def make_conv(device, tokens, *, batch=None, **sizes):
    sizes = {"tokens": tokens, "batch": batch, "offsets": three_documents(tokens, batch)} | sizes
    inputs = conv_inputs(device, **sizes)
    return inputs | {"output_final_state": inputs["d_state"] is not None}


def make_norm(device, tokens, *, batch=None, heads=3, width=32, **options):
    shape = [size for size in (batch, tokens, heads, width) if size is not None]
    return norm_inputs(device, shape, **options)


# mHC


def mhc(function, draw, results, **usual):
    def make(device, tokens, *, batch=None, **sizes):
        shape = (tokens,) if batch is None else (batch, tokens)
        return mhc_inputs(device, function, tokens=shape, **usual | sizes)

    def check(operator, ops, inputs):
        check_mhc(ops, function, inputs)

    return operator(function, make, draw, results, outputs=results, own_check=check)


KEYS = ("d_kv", "d_k_rope", "d_extra_kv", "d_extra_k_rope")
STATISTICS = {"make": make_dense, "draw": Draws.dense, "precise": ("max", "sum")}
GATES = ("g", "beta")
PRE = ("streams", "h_in", "h_post", "h_res", "h_pre")

TOPK = operator("index_topk", make_topk, Draws.topk, ("indices", "scores"), own_check=check_picks)
ATTENTION = operator(
    "sparse_attention",
    make_trained_attention,
    Draws.attention,
    ("out", "lse", "max"),
    outputs=("out",),
    unordered=KEYS,
)
DENSE_LOSS = Operator("indexer_loss", make_dense, call_dense_loss, Draws.dense_loss, ("loss",))
DSA = operator(
    "dsa",
    make_dsa,
    Draws.dsa,
    outputs=("out", "kl_term"),
    unordered=(*KEYS, "d_index_k"),
    own_check=check_on_its_picks,
)
KDA = operator(
    "kda",
    make_kda,
    Draws.kda,
    ("out", "final_state"),
    outputs=("out", "final_state"),
    uncast=GATES,
    own_check=check_kda,
)
DECODING = Operator(
    "kda_step",
    make_step,
    call_decoding,
    Draws.kda_step,
    uncast=GATES,
    precise=("next_state",),
    own_check=check_step,
)

OPERATORS = {
    "quantize_fp8": operator(
        "quantize_fp8",
        make_quantize,
        Draws.quantize,
        ("values", "scales"),
        uncast=("x",),
        own_check=check_bits,
    ),
    "index_topk": TOPK,
    "paged_fp8_topk": replace(
        TOPK, make=make_paged_fp8, draw=Draws.paged_topk, own_check=check_bits
    ),
    "sparse_attention": ATTENTION,
    "attention_over_ranges": replace(ATTENTION, make=make_ranges, draw=Draws.attention_over_ranges),
    "sparse_attention_backward": Operator(
        "sparse_attention_backward",
        make_backward,
        call_backward,
        Draws.attention,
        unordered=KEYS,
        own_check=check_backward,
    ),
    "sink_attention": operator(
        "sink_attention",
        make_sinks,
        Draws.sink_attention,
        outputs=("out",),
        unordered=KEYS,
        inference_differs=True,
    ),
    "attention_target": Operator(
        "attention_target", make_target, call_target, Draws.listed_attention, own_check=check_target
    ),
    "indexer_loss": operator(
        "indexer_loss", make_loss, Draws.loss, ("loss",), outputs=("loss",), unordered=("d_k",)
    ),
    "dsa": DSA,
    "dsa_with_kl": replace(DSA, make=partial(make_dsa, reduction="mean", return_kl=True)),
    "norm_rope": operator(
        "norm_rope", make_rope, Draws.norm_rope, ("out",), outputs=("out",), precise=("d_weight",)
    ),
    "rope_alone": operator(
        "norm_rope",
        partial(make_rope, eps=None, weight=False),
        Draws.norm_rope,
        ("out",),
        outputs=("out",),
    ),
    "compress_kv": operator(
        "compress_kv",
        make_compressor,
        Draws.compressor,
        ("out", "starts"),
        outputs=("out",),
        own_check=check_compressor,
    ),
    "attention_statistics": Operator(
        "attention_statistics", call=call_attention_statistics, **STATISTICS
    ),
    "index_statistics": Operator("index_statistics", call=call_index_statistics, **STATISTICS),
    "dense_loss": DENSE_LOSS,
    "mean_dense_loss": replace(DENSE_LOSS, make=partial(make_dense, reduction="mean")),
    "kda": KDA,
    "kda_saving": replace(KDA, make=partial(make_kda, recompute=False)),
    "kda_step": DECODING,
    "kda_step_in_place": replace(DECODING, call=partial(call_decoding, inplace=True)),
    "trained_kda_step": replace(
        DECODING,
        call=named_results("kda_step", "out", "next_state"),
        outputs=("out", "next_state"),
        precise=(),
        inference_differs=True,
    ),
    "kda_summary": Operator(
        "kda_summary",
        make_summary,
        call_summary,
        Draws.kda_summary,
        uncast=GATES,
        own_check=partial(check_accuracy, compare=assert_kda_accurate),
    ),
    "causal_conv": operator(
        "causal_conv",
        make_conv,
        Draws.conv,
        ("out", "state"),
        outputs=("out", "state"),
        precise=("d_weight", "d_bias"),
    ),
    "gated_rms_norm": operator(
        "gated_rms_norm", make_norm, Draws.norm, ("out",), outputs=("out",), precise=("d_weight",)
    ),
    "mhc_pre": mhc("mhc_pre", Draws.mhc_pre, PRE, clamp=(-2.0, 2.0)),
    "mhc_post": mhc("mhc_post", Draws.mhc_post, ("out",)),
    "mhc_post_pre": mhc("mhc_post_pre", Draws.mhc_pre, PRE, single_pass=True),
    "mhc_head": mhc("mhc_head", Draws.mhc_head, ("out",)),
}


def operators(condition=lambda operator: True):
    """Parametrises a test's ``operator`` by those of the table that meet a condition."""
    chosen = {name: each for name, each in OPERATORS.items() if condition(each)}
    return pytest.mark.parametrize("operator", chosen.values(), ids=chosen.keys())


def taking(*names):
    """Parametrises by the operators whose usual inputs include one of these."""
    return operators(lambda each: any(each.make("meta", 6).get(name) is not None for name in names))


every_operator = operators()
differentiable_operators = operators(lambda operator: operator.outputs)
