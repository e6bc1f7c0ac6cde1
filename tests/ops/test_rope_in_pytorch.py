"""The norm, RoPE and the compressor among PyTorch's layouts, modes and compilers."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tercet
from ops.test_registration import Calls
from support.compare import assert_identical
from support.inputs import is_float
from support.rope import check, compress, compressor_inputs, rope_inputs, turn


def norm_case(device, tokens=21):
    return rope_inputs(device, (2, tokens, 3, 48), rotary=16, weight=True)


def rope_case(device, tokens=21):
    return rope_inputs(device, (2, tokens, 3, 64), eps=None, table_rows=(), interleaved=False)


def compressor_case(device, tokens=21):
    offsets = [0, *torch.randint(tokens, (3,)).sort().values.tolist(), tokens - 1]
    return compressor_inputs(device, (tokens, 48), overlap=True, offsets=offsets)


DIFFERENTIABLE = {"norm_rope": (0, 3), "compress_kv": (0, 1, 2)}

each = pytest.mark.parametrize(
    ("name", "run", "make"),
    [
        ("norm_rope", turn, norm_case),
        ("norm_rope", turn, rope_case),
        ("compress_kv", compress, compressor_case),
    ],
    ids=["norm", "rope", "compressor"],
)


@each
def test_the_gradient_of_a_sum(backend, name, run, make):
    inputs = make(backend.device)
    check(run, backend, inputs | {"d_out": inputs["x"].new_ones(()).expand_as(inputs["d_out"])})


@each
def test_16_bit_parameters(backend, name, run, make):
    inputs = make(backend.device)
    inputs = {key: x.bfloat16() if is_float(x) else x for key, x in inputs.items()}
    assert {x.dtype for x in check(run, backend, inputs).values() if is_float(x)} == {
        torch.bfloat16
    }


@each
def test_results_repeat_on_any_number_of_threads(backend, name, run, make):
    inputs, threads = make(backend.device, tokens=1200), torch.get_num_threads()
    expected = run(backend, inputs)
    torch.set_num_threads(threads + 2)
    try:
        assert_identical(run(backend, inputs), expected)
    finally:
        torch.set_num_threads(threads)


@each
def test_autocast_rounds_the_tokens_but_not_the_parameters(device, name, run, make):
    inputs = make(device)
    wide = {key: x.float() for key, x in inputs.items() if is_float(x) and key != "d_out"}
    with torch.autocast(device.type, torch.bfloat16):
        actual = run(tercet, inputs | wide)
    assert actual["out"].dtype == torch.bfloat16
    assert_identical(actual, run(tercet, inputs))


@each
def test_opcheck(device, name, run, make):
    with Calls() as calls:
        run(tercet, make(device, tokens=9))
    for op, trains in ((name, True), (f"{name}_backward", False)):
        args = [
            x.detach().requires_grad_(trains and i in DIFFERENTIABLE[name]) if is_float(x) else x
            for i, x in enumerate(calls.by_name[op])
        ]
        results = torch.library.opcheck(getattr(torch.ops.tercet, op), tuple(args))
        assert set(results.values()) == {"SUCCESS"}


@each
def test_one_compiled_graph_serves_every_length(device, name, run, make):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    operator = torch.compile(getattr(tercet, name), backend=counter, fullgraph=True, dynamic=True)
    compiled = type("Compiled", (), {name: staticmethod(operator)})
    compilations = set()
    for tokens in (19, 28, 77):
        inputs = make(device, tokens=tokens)
        assert_identical(run(compiled, inputs), run(tercet, inputs))
        compilations.add(counter.frame_count)
    assert len(compilations) == 1


@pytest.mark.gpu
@each
def test_a_cuda_graph_follows_new_inputs(name, run, make):
    inputs, later = make("cuda"), make("cuda")
    expected = run(tercet, later)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = run(tercet, inputs)
    for key, x in inputs.items():
        if isinstance(x, torch.Tensor):
            x.copy_(later[key])
    graph.replay()
    assert_identical(actual, expected)


@each
def test_second_derivatives_are_refused(name, run, make):
    inputs = make("cpu")
    x, d_out = inputs["x"].requires_grad_(), inputs.pop("d_out").requires_grad_()
    out = getattr(tercet, name)(**inputs)
    out = out[0] if isinstance(out, tuple) else out
    (d_x,) = torch.autograd.grad(out, x, d_out, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        d_x.sum().backward()
