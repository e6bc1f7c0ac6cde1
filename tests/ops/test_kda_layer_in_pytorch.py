"""The convolution and the gated norm among PyTorch's layouts, modes and compilers."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import tercet
from ops.test_registration import Calls
from support.compare import assert_identical
from support.inputs import int32, is_float
from support.kda_layer import check, conv_inputs, convolve, norm_inputs, normalize


def conv_case(device, tokens=150, **options):
    return conv_inputs(device, batch=2, tokens=tokens, **options)


def norm_case(device, tokens=150, **options):
    return norm_inputs(device, (2, tokens, 3, 32), **options)


both = pytest.mark.parametrize(
    ("name", "run", "make"),
    [("causal_conv", convolve, conv_case), ("gated_rms_norm", normalize, norm_case)],
    ids=["conv", "norm"],
)

LAYOUTS = {
    "a slice of a fused projection": lambda x: torch.cat([x, x], -1)[..., x.shape[-1] :],
    "one element into its buffer": lambda x: functional.pad(x.flatten(), (1, 0))[1:].view_as(x),
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
}


@both
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(backend, name, run, make, layout):
    inputs = make(backend.device)
    views = {key: layout(x) for key, x in inputs.items() if is_float(x)}
    assert_identical(run(backend, inputs | views), run(backend, inputs))


@both
def test_the_gradient_of_a_sum(backend, name, run, make):
    inputs = make(backend.device)
    check(run, backend, inputs | {"d_out": inputs["x"].new_ones(()).expand_as(inputs["x"])})


@both
def test_16_bit_parameters(backend, name, run, make):
    inputs = make(backend.device)
    inputs = {key: x.bfloat16() if is_float(x) else x for key, x in inputs.items()}
    assert check(run, backend, inputs)["d_weight"].dtype == torch.bfloat16


@both
def test_results_repeat_on_any_number_of_threads(backend, name, run, make):
    inputs, threads = make(backend.device, tokens=700), torch.get_num_threads()
    expected = run(backend, inputs)
    torch.set_num_threads(threads + 2)
    try:
        assert_identical(run(backend, inputs), expected)
    finally:
        torch.set_num_threads(threads)


@both
def test_autocast_rounds_the_tokens_but_not_the_parameters(device, name, run, make):
    inputs = make(device)
    wide = {key: x.float() for key, x in inputs.items() if is_float(x) and key[:2] != "d_"}
    with torch.autocast(device.type, torch.bfloat16):
        actual = run(tercet, inputs | wide)
    assert actual["out"].dtype == torch.bfloat16
    assert_identical(actual, run(tercet, inputs))


@both
def test_opcheck(device, name, run, make):
    with Calls() as calls:
        run(tercet, make(device, tokens=7))
    for op, trains in ((name, True), (f"{name}_backward", False)):
        args = [x.detach().requires_grad_(trains) if is_float(x) else x for x in calls.by_name[op]]
        results = torch.library.opcheck(getattr(torch.ops.tercet, op), tuple(args))
        assert set(results.values()) == {"SUCCESS"}


@both
def test_one_compiled_graph_serves_every_length(device, name, run, make):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    operator = torch.compile(getattr(tercet, name), backend=counter, fullgraph=True, dynamic=True)
    compiled = type("Compiled", (), {name: staticmethod(operator)})
    compilations = set()
    for tokens in (9, 20, 77):
        inputs = make(device, tokens=tokens)
        assert_identical(run(compiled, inputs), run(tercet, inputs))
        compilations.add(counter.frame_count)
    assert len(compilations) == 1


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_offsets():
    inputs, norm = conv_inputs("cuda", tokens=256, offsets=[0, 100, 256, 256]), norm_case("cuda")
    expected = convolve(tercet, inputs | {"offsets": int32([0, 7, 130, 256], "cuda")})
    expected_norm = normalize(tercet, norm)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual, actual_norm = convolve(tercet, inputs), normalize(tercet, norm)
    inputs["offsets"].copy_(int32([0, 7, 130, 256]))
    graph.replay()
    assert_identical(actual, expected)
    assert_identical(actual_norm, expected_norm)


def test_flops_of_the_convolution():
    with FlopCounterMode(display=False) as counter:
        convolve(tercet, conv_inputs("cpu", tokens=7, channels=8))
    assert counter.get_total_flops() == 3 * 2 * 7 * 8 * 4


@both
def test_second_derivatives_are_refused(name, run, make):
    inputs = {key: x for key, x in make("cpu").items() if key[:2] != "d_"}
    x = inputs["x"].requires_grad_()
    out = getattr(tercet, name)(**inputs)[0]
    (d_x,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (d_x.sum() + x.sum()).backward()
