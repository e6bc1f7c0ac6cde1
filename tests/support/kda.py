"""Seeded inputs for Kimi Delta Attention, and its comparison with float64."""

import torch

from support.checks import for_reference, gradients, leaves_of
from support.compare import assert_close
from support.inputs import int32, moved, without
from tercet import reference
from tercet.cli.bench.kda_problem import gate_parameters
from tercet.reference.kda_chunked import chunked_kda

TOKENS = ("q", "k", "v", "g", "beta")
PER_TOKEN = (*TOKENS, "d_out")
GATES = ("given", "slow", "fast", "mixed", "softplus")

# Relative L2 error with 16-bit inputs: for outputs, and for gradients.
LIMITS = 1e-2, 2e-2
CORRELATED_LIMITS = 4e-2, 4e-2

# Past this many tokens, the chunked form stands in for the recurrence.
LONGEST_RECURRENCE = 300


def kda_inputs(
    device,
    tokens=100,
    *,
    batch=None,
    heads=2,
    group=1,
    widths=(128, 128),
    dtype=torch.bfloat16,
    gate="mixed",
    offsets=None,
    states=False,
):
    """Arguments and upstream gradients. A given gate comes with nothing fused, others with all."""
    rows = (tokens,) if batch is None else (batch, tokens)
    key_width, value_width = widths
    value_heads = heads * group
    x = {name: torch.randn(*rows, heads, key_width) for name in "qk"}
    x |= {name: torch.randn(*rows, value_heads, value_width) for name in ("v", "d_out")}
    x |= {"g": torch.randn(*rows, value_heads, key_width), "beta": torch.randn(*rows, value_heads)}
    if gate == "given":
        x["k"] = torch.nn.functional.normalize(x["k"], dim=-1)
        x["g"], x["beta"] = -0.05 * x["g"].exp(), x["beta"].sigmoid()
    x = {name: tensor.to(dtype) for name, tensor in x.items()}
    if gate != "given":
        x |= gate_parameters(gate, value_heads, key_width) | {"normalize": True, "beta_limit": 1.0}
        x["gate"] = "softplus" if gate == "softplus" else "bounded"
    if offsets is not None:
        x["offsets"] = int32(offsets)
    if states:
        documents = len(offsets) - 1 if offsets else 1 if batch is None else batch
        shape = documents, value_heads, key_width, value_width
        x |= {"initial_state": torch.randn(shape), "d_final_state": 0.1 * torch.randn(shape)}
    return moved(x, device)


def tokens_of(inputs, index):
    """The inputs, or results, with an index applied to everything that has a row for each token."""
    per_token = {*PER_TOKEN, "out", *(f"d_{name}" for name in TOKENS)}
    return {name: x[index] if name in per_token else x for name, x in inputs.items()}


def fla_arguments(x):
    """A call of ``tercet.kda`` in FLA's words."""
    arguments = {name: x[name] for name in (*TOKENS, "scale", "initial_state") if name in x}
    return arguments | {
        "output_final_state": x.get("output_final_state", False),
        "use_qk_l2norm_in_kernel": x.get("normalize", False),
        "use_gate_in_kernel": "gate" in x,
        "use_beta_sigmoid_in_kernel": "beta_limit" in x,
        "allow_neg_eigval": x.get("beta_limit") == 2,
        "lower_bound": x.get("lower_bound", -5.0) if x.get("gate") == "bounded" else None,
        "A_log": x.get("a_log"),
        "dt_bias": x.get("dt_bias"),
        "cu_seqlens": x["offsets"].long() if "offsets" in x else None,
    }


def run_kda(function, inputs):
    """The output, the final state if the inputs have its gradient, and every gradient."""
    arguments = without(inputs, "d_out", "d_final_state")
    leaves = leaves_of(arguments)
    out, state = function(**arguments | leaves, output_final_state="d_final_state" in inputs)
    results = {"out": out} if state is None else {"out": out, "final_state": state}
    upstream = [inputs[f"d_{name}"] for name in results]
    results |= gradients(list(results.values()), leaves, upstream)
    return {name: result.detach() for name, result in results.items()}


def expected_kda(inputs):
    short = inputs["k"].shape[-3] <= LONGEST_RECURRENCE
    return run_kda(reference.kda if short else chunked_kda, for_reference(inputs))


def assert_kda_accurate(actual, expected, dtype=torch.bfloat16, limits=LIMITS):
    __tracebackhide__ = True
    assert actual.keys() == expected.keys()
    faults = []
    for name, result in actual.items():
        limit = 1e-4 if dtype == torch.float32 else limits[name.startswith("d_")]
        try:
            assert_close(result, expected[name], limit, name)
        except AssertionError as fault:
            faults.append(str(fault))
    if faults:
        raise AssertionError("\n".join(faults))


def check_kda(ops, inputs, limits=LIMITS):
    actual = run_kda(ops.kda, inputs)
    types = {f"d_{name}": x.dtype for name, x in leaves_of(inputs).items()}
    types |= {"out": inputs["v"].dtype, "final_state": torch.float32}
    assert all(result.dtype == types[name] for name, result in actual.items())
    assert_kda_accurate(actual, expected_kda(inputs), inputs["q"].dtype, limits)
    return actual


def step_arguments(inputs, token=0):
    """One token of batched inputs, starting from their initial state."""
    arguments = without(inputs, "d_out", "d_final_state", "initial_state")
    return tokens_of(arguments, (slice(None), token)) | {"state": inputs["initial_state"]}
