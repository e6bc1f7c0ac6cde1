"""mHC inside PyTorch: registration, the compiler, autocast, checkpointing and CUDA graphs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tercet
from support.compare import assert_identical
from support.inputs import is_float
from support.mhc import OPERATORS, mhc_inputs, run_mhc


def two_branches(x, phi, alpha, bias):
    """Every operator once."""
    streams, h_in, h_post, h_res, _ = tercet.mhc_pre(x, phi, alpha, bias, clamp=(-2, 2))
    second = tercet.mhc_post_pre(streams, h_in, h_post, h_res, phi, alpha, bias)
    y = tercet.mhc_post(second.streams, second.h_in, second.h_post, second.h_res)
    return tercet.mhc_head(y, phi[:4], alpha[:1], bias[:4])


def trained(model, inputs):
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    out = model(*leaves.values())
    gradients = torch.autograd.grad(out, list(leaves.values()), out)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tercet":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("operator", OPERATORS)
def test_opcheck(device, operator):
    single_pass = operator == "mhc_post_pre"
    inputs = mhc_inputs(device, operator, tokens=(2, 3), width=8, single_pass=single_pass)
    with Calls() as seen:
        run_mhc(tercet, operator, inputs)
    (forward, args), (backward, saved) = seen.calls
    leaves = tuple(x.detach().requires_grad_() if is_float(x) else x for x in args)
    constants = tuple(x.detach() if is_float(x) else x for x in saved)
    for op, arguments in ((forward, leaves), (backward, constants)):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_compiles_once_for_every_length(device):
    torch.compiler.reset()
    compiled = torch.compile(two_branches, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in range(33, 43):
        inputs = mhc_inputs(device, "mhc_pre", tokens=(tokens,), width=8)
        with torch.compiler.set_stance("default" if tokens == 33 else "fail_on_recompile"):
            assert_identical(trained(compiled, inputs), trained(two_branches, inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    inputs = mhc_inputs(device, "mhc_pre")
    expected = trained(two_branches, inputs)
    leaves = {name: x.requires_grad_() for name, x in inputs.items()}
    out = checkpoint(two_branches, *leaves.values(), use_reentrant=reentrant)
    out.backward(out.detach())
    assert_identical({"out": out} | {name: x.grad for name, x in leaves.items()}, expected)


def test_autocast_narrows_the_streams_alone(device):
    inputs = mhc_inputs(device, "mhc_pre")
    autocast = torch.autocast(device.type, torch.bfloat16)
    actual = trained(autocast(two_branches), inputs | {"x": inputs["x"].float()})
    assert (actual["out"].dtype, actual["x"].dtype) == (torch.bfloat16, torch.float32)
    assert_identical(actual, trained(two_branches, inputs))


def test_16_bit_parameters_are_widened(device):
    narrow = {name: x.bfloat16() for name, x in mhc_inputs(device, "mhc_pre").items()}
    wide = {name: x.float() for name, x in narrow.items()} | {"x": narrow["x"]}
    expected = {name: x.bfloat16() for name, x in run_mhc(tercet, "mhc_pre", wide).items()}
    actual = run_mhc(tercet, "mhc_pre", narrow)
    assert_identical({name: x.bfloat16() for name, x in actual.items()}, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(device, mode):
    inputs = mhc_inputs(device, "mhc_pre")
    expected = trained(two_branches, inputs)["out"]
    with mode():
        assert torch.equal(two_branches(**inputs), expected)


@pytest.mark.parametrize("name", ["x", "phi"])
def test_frozen_inputs(device, name):
    inputs = mhc_inputs(device, "mhc_pre")
    expected = trained(two_branches, inputs)[name]
    leaf = inputs[name].requires_grad_()
    out = two_branches(**inputs)
    assert torch.equal(torch.autograd.grad(out, leaf, out)[0], expected)


@pytest.mark.gpu
def test_cuda_graph():
    inputs, later = (mhc_inputs("cuda", "mhc_pre") for _ in range(2))
    expected = trained(two_branches, later)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = trained(two_branches, inputs)
    for name, x in later.items():
        inputs[name].copy_(x)
    graph.replay()
    assert_identical(replayed, expected)


def test_meta_tensors_give_the_shapes_and_types_of_real_ones():
    real, meta = (trained(two_branches, mhc_inputs(on, "mhc_pre")) for on in ("cpu", "meta"))
    for name, result in real.items():
        assert (meta[name].shape, meta[name].dtype) == (result.shape, result.dtype)


@pytest.mark.parametrize(
    ("operator", "products"),
    [("mhc_pre", 25), ("mhc_post", 5), ("mhc_post_pre", 30), ("mhc_head", 5)],
)
def test_flops(operator, products):
    inputs = mhc_inputs("cpu", operator)
    with FlopCounterMode(display=False) as counter:
        run_mhc(tercet, operator, inputs)
    assert counter.get_total_flops() == 6 * products * inputs["x"].numel()


@pytest.mark.parametrize("operator", ["mhc_post", "mhc_head"])
def test_second_derivatives_are_refused(operator):
    inputs = mhc_inputs("cpu", operator)
    x = inputs["x"].requires_grad_()
    (d_x,) = torch.autograd.grad(getattr(tercet, operator)(**inputs).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (d_x.sum() + x.sum()).backward()
