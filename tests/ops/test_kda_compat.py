"""KDA under the signatures of hyper-parallel and FLA."""

from functools import partial

import pytest
import torch

import tercet
from support.checks import for_reference
from support.compare import assert_close, assert_identical
from support.inputs import named
from support.kda import (
    GATES,
    assert_kda_accurate,
    expected_kda,
    fla_arguments,
    kda_inputs,
    run_kda,
    tokens_of,
    without,
)
from tercet import reference
from tercet.compat import fla
from tercet.compat.hyper_parallel import fused_chunk_kda

ENTRY_POINTS = pytest.mark.parametrize("function", [fla.chunk_kda, fla.fused_recurrent_kda])


def small(device="cpu", tokens=40, batch=2, **options):
    """Off a GPU, narrow and in fp32, so that the limits are tight."""
    sizes = {"widths": (16, 12), "dtype": torch.float32} if str(device) == "cpu" else {}
    return kda_inputs(device, tokens, batch=batch, group=2, **sizes | options)


def check(function, inputs):
    assert_kda_accurate(run_kda(function, inputs), expected_kda(inputs), inputs["q"].dtype)


def hyper_parallel_arguments(x):
    names = {"query": "q", "key": "k", "value": "v", "gate": "g", "beta": "beta"}
    arguments = {theirs: x[ours] for theirs, ours in names.items()}
    arguments |= {name: x[name] for name in ("scale", "lower_bound") if name in x}
    parameters = {"a_log": x["a_log"].view(1, 1, -1, 1), "dt_bias": x["dt_bias"].view(4, -1)}
    return arguments | parameters | {"cu_seqlens": x.get("offsets")}


def through_hyper_parallel(**x):
    return fused_chunk_kda(**hyper_parallel_arguments(x), safe_gate=False, chunk_size=48), None


def through(function, **extra):
    return lambda **x: function(**fla_arguments(x) | extra)


@named({"batched": {}, "packed": {"batch": 1, "offsets": [0, 7, 40]}})
def test_hyper_parallel(device, case):
    check(through_hyper_parallel, small(device, **case) | {"scale": 0.3, "lower_bound": -2.0})


HYPER_PARALLEL_ERRORS = [
    (ValueError, "query must have 4 dimensions", {"query": torch.zeros(40, 2, 16)}),
    (ValueError, r"beta must be \[2, 40, 4\], got \[2, 40\]", {"beta": torch.zeros(2, 40)}),
    (TypeError, "key must be torch.float32", {"key": torch.zeros(2, 40, 2, 16).half()}),
    (TypeError, "dt_bias must be torch.float32", {"dt_bias": torch.zeros(64).bfloat16()}),
    (ValueError, "chunk_size must be positive", {"chunk_size": 0}),
    (ValueError, "a_log must have 4 elements, got 3", {"a_log": torch.zeros(3)}),
    (ValueError, r"lower_bound must be in \[-5, 0\)", {"lower_bound": -5.5}),
    (RuntimeError, "query must be on a CPU", {"query": torch.zeros(2, 40, 2, 16, device="meta")}),
    (ValueError, "gate must be on cpu", {"gate": torch.zeros(2, 40, 4, 16, device="meta")}),
]


def test_hyper_parallel_reports_the_first_of_its_errors():
    arguments = hyper_parallel_arguments(small())
    for error, message, change in reversed(HYPER_PARALLEL_ERRORS):
        arguments |= change
        with pytest.raises(error, match=f"fused_chunk_kda: {message}"):
            fused_chunk_kda(**arguments)


def test_hyper_parallel_needs_whole_groups_of_heads():
    three_heads = dict.fromkeys(("query", "key"), torch.zeros(2, 40, 3, 16))
    with pytest.raises(ValueError, match="value must have a multiple of 3 heads, got 4"):
        fused_chunk_kda(**hyper_parallel_arguments(small()) | three_heads)


@ENTRY_POINTS
@pytest.mark.parametrize("gate", GATES[:1] + GATES[-2:])
def test_fla_gates(device, function, gate):
    check(through(function, use_cache=True), small(device, gate=gate, states=True))


@ENTRY_POINTS
def test_fla_options(function):
    inputs = without(small(batch=1, offsets=[0, 7, 7, 40], states=True), "a_log", "dt_bias")
    inputs |= {"scale": 0.3, "lower_bound": -2.0, "beta_limit": 2.0}
    check(through(function, safe_gate=True, disable_recompute=True, chunk_size=32), inputs)


@ENTRY_POINTS
def test_fla_softplus_gate_needs_no_rate(function):
    check(through(function), without(small(gate="softplus"), "a_log"))


@ENTRY_POINTS
def test_fla_ignores_the_parameters_of_a_gate_that_is_not_fused(function):
    ignored = {"A_log": torch.ones(4), "dt_bias": torch.ones(64), "lower_bound": -1.0}
    check(through(function, **ignored), small(gate="given"))


@ENTRY_POINTS
@pytest.mark.parametrize("tokens", [1, 9])
def test_fla_states_with_values_first(device, function, tokens):
    def transposing(initial_state, **x):
        state = initial_state.mT.contiguous()
        out, state = through(function, state_v_first=True)(**x, initial_state=state)
        return out, state.mT

    inputs = small(device, tokens, states=True)
    check(transposing, inputs)
    with torch.no_grad(), tercet.record_backends() as plans:
        out, state = transposing(**inputs, output_final_state=True)
    assert (plans[0].operator == "kda_step") == (
        function is fla.fused_recurrent_kda and tokens == 1
    )
    actual, expected = {"out": out, "final_state": state}, expected_kda(inputs)
    assert_kda_accurate(actual, {name: expected[name] for name in actual}, inputs["q"].dtype)


@ENTRY_POINTS
def test_fla_old_name_of_state_v_first(function):
    arguments = fla_arguments(small()) | {"output_final_state": True}
    with pytest.warns(DeprecationWarning, match="old name of state_v_first"):
        _, state = function(**arguments, transpose_state_layout=True)
    assert torch.equal(state, function(**arguments)[1].mT)


def test_fla_types_of_results():
    arguments = fla_arguments(small())
    arguments["v"] = arguments["v"].bfloat16()
    assert fla.chunk_kda(**arguments)[0].dtype == torch.float32
    out, state = fla.fused_recurrent_kda(**arguments)
    assert (out.dtype, state) == (torch.bfloat16, None)


@pytest.mark.parametrize(
    ("sizes", "chunks"),
    [
        ({"batch": 2}, [(row, row, 0, end) for row in (0, 1) for end in (0, 32, 64)]),
        (
            {"batch": 1, "offsets": [0, 5, 5, 70]},
            [(0, 0, 0, 0), *((0, 2, 5, e) for e in (5, 37, 69))],
        ),
    ],
    ids=["batched", "packed"],
)
def test_fla_intermediate_states(device, sizes, chunks):
    inputs = small(device, 70, gate="slow", states=True, **sizes)
    with torch.no_grad():
        _, _, states = through(fla.chunk_kda, return_intermediate_states=True, chunk_size=32)(
            **inputs
        )
    assert (len(states), states.dtype) == (sizes["batch"], inputs["k"].dtype)
    exact = for_reference(without(inputs, "offsets", "d_out", "d_final_state"))
    for actual, (row, document, start, end) in zip(states.flatten(0, 1), chunks, strict=True):
        before = tokens_of(exact, (row, slice(start, end)))
        before["initial_state"] = exact["initial_state"][document, None]
        _, (expected,) = reference.kda(**before, output_final_state=True)
        assert_close(actual, expected, 1e-4 if actual.dtype == torch.float32 else 1e-2)


FLA_ERRORS = {
    "packed_batch": (
        {"cu_seqlens": torch.tensor([0, 40])},
        "cu_seqlens must come with a batch of 1",
    ),
    "eigenvalues": (
        {"allow_neg_eigval": True, "use_beta_sigmoid_in_kernel": False},
        "allow_neg_eigval must come with use_beta_sigmoid_in_kernel",
    ),
    "both_names": ({"state_v_first": True, "transpose_state_layout": True}, "must not come with"),
    "rank": ({"q": torch.zeros(40, 2, 16)}, "q must have 4 dimensions"),
    "shape": ({"g": torch.zeros(2, 40, 2, 16)}, r"g must be float32 \[2, 40, 4, 16\]"),
    "width": ({"q": torch.zeros(2, 40, 2, 257)}, "key width must be from 1 to 256"),
}
CHUNK_ERRORS = {
    "chunk_size": ({"chunk_size": 16}, "chunk_size must be 32 or 64, got 16"),
    "unbounded": ({"safe_gate": True, "lower_bound": None}, "with safe_gate, got None"),
    "deep": ({"safe_gate": True, "lower_bound": -6.0}, "with safe_gate, got -6"),
    "state_type": ({"initial_state": torch.zeros(2, 4, 16, 12).half()}, "must be float32"),
    "training": ({"return_intermediate_states": True}, "must come with torch.no_grad"),
    "captured_states": (
        {"return_intermediate_states": True, "use_graph": True},
        "use_graph must not come with",
    ),
    "captured_shard": ({"cp_context": object(), "use_graph": True}, "use_graph must not come with"),
}


@ENTRY_POINTS
@named(FLA_ERRORS)
def test_fla_errors(function, case):
    changes, message = case
    with pytest.raises(ValueError, match=message):
        through(function, **changes)(**small())


@named(CHUNK_ERRORS)
def test_fla_errors_of_the_chunked_form(case):
    test_fla_errors(fla.chunk_kda, case)


@ENTRY_POINTS
def test_fla_needs_a_state_for_each_document(function):
    inputs = small(batch=1, states=True) | {"offsets": torch.tensor([0, 7, 40])}
    with pytest.raises(ValueError, match="a state for each of 2 sequences, got 1"):
        through(function)(**inputs)


def test_fla_context_must_be_one():
    with pytest.raises(TypeError, match="cp_context must come from build_cp_context, got object"):
        through(fla.chunk_kda, cp_context=object())(**small())


@named({"fla": through(fla.chunk_kda, safe_gate=True), "hyper_parallel": through_hyper_parallel})
def test_full_graph_compilation(case):
    torch.compiler.reset()
    compiled = torch.compile(partial(case), backend="eager", fullgraph=True, dynamic=True)
    inputs = small(batch=1, offsets=[0, 7, 40])
    assert_identical(run_kda(compiled, inputs), run_kda(case, inputs))


@pytest.mark.gpu
def test_against_fla_itself():
    """In the benchmark's configuration, because FLA compiles for minutes for each one."""
    theirs = pytest.importorskip("fla.ops.kda").chunk_kda
    inputs = kda_inputs("cuda", 512, batch=1, heads=32)
    actual, expected = (
        run_kda(through(f, safe_gate=True), inputs) for f in (fla.chunk_kda, theirs)
    )
    assert_kda_accurate(actual, expected, limits=(2e-2, 4e-2))  # each may be off by half of this
