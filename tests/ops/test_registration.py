"""The operators as PyTorch sees them: schemas, fakes, autograd and FLOP counts."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import tercet
from support.backends import deterministic
from support.checks import attend
from support.inputs import attention_inputs, indexer_inputs, is_float
from support.step import step, step_inputs
from tercet import KeyRanges

DIFFERENTIABLE = {"sparse_attention": range(13), "indexer_loss": range(3)}


class Calls(TorchDispatchMode):
    """Collects the arguments that reach each registered operator."""

    def __init__(self):
        super().__init__()
        self.by_name = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tercet":
            self.by_name[op.name().removeprefix("tercet::")] = args
        return op(*args, **kwargs or {})


def opcheck(name, calls):
    args = [x.detach() if isinstance(x, torch.Tensor) else x for x in calls.by_name[name]]
    for position in DIFFERENTIABLE.get(name, ()):
        if is_float(args[position]):
            args[position].requires_grad_()
    with deterministic():
        return set(torch.library.opcheck(getattr(torch.ops.tercet, name), tuple(args)).values())


@pytest.mark.parametrize(
    "name",
    [
        "key_ranges",
        "index_topk",
        "sparse_attention",
        "sparse_attention_backward",
        "attention_target",
        "indexer_loss",
        "indexer_loss_backward",
    ],
)
def test_opcheck(device, name):
    with Calls() as calls:
        ranges = KeyRanges.from_offsets([0, 2, 7], 7, device=device)
        step(tercet, step_inputs(device, 7) | {"ranges": ranges}, 4)
    assert opcheck(name, calls) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["sparse_attention", "sparse_attention_backward"])
def test_opcheck_with_every_option(device, name):
    options = {"separate_rope": True, "extra": (9, 4, "random"), "sinks": True}
    with Calls() as calls:
        attend(tercet, attention_inputs(device, batch=2, **options), keep_residual=True)
    assert opcheck(name, calls) == {"SUCCESS"}


def test_meta_tensors_give_the_shapes_and_types_of_real_ones():
    real, meta = (step(tercet, step_inputs(device, 7, batch=2)) for device in ("cpu", "meta"))
    for name, result in real.items():
        assert (meta[name].shape, meta[name].dtype) == (result.shape, result.dtype)


def flops(function, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return {op.__name__: count for op, count in counter.get_flop_counts()["Global"].items()}


def test_flops_of_a_step(device):
    queries, keys, topk, heads, index_heads = 2 * 7, 30, 5, 16, 8
    assert flops(step, tercet, step_inputs(device, 7, keys, batch=2), topk) == {
        "index_topk": 2 * queries * keys * index_heads * 128,
        "sparse_attention": 2 * queries * topk * heads * (576 + 512),
        "sparse_attention_backward": 2 * queries * topk * heads * (3 * 576 + 2 * 512),
        "attention_target": 2 * queries * topk * heads * 576,
        "indexer_loss": 2 * queries * topk * index_heads * 128,
        "indexer_loss_backward": 6 * queries * topk * index_heads * 128,
    }


def test_flops_count_both_key_sets_and_separate_rope():
    inputs = attention_inputs("cpu", queries=3, slots=5, extra=(9, None, None), separate_rope=True)
    assert flops(attend, tercet, inputs)["sparse_attention"] == 2 * 3 * (5 + 9) * 16 * (576 + 512)


def test_second_derivatives_are_refused_rather_than_wrong():
    q, kv = torch.randn(3, 2, 8, requires_grad=True), torch.randn(5, 8)
    out, _ = tercet.sparse_attention(q, kv)
    (d_q,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (d_q.sum() + q.sum()).backward()

    x = indexer_inputs("cpu", keys=4, mask=None)
    indices = tercet.index_topk(**x, topk=3)
    weights = x["weights"].requires_grad_()
    loss = tercet.indexer_loss(**x, target=torch.rand(indices.shape), indices=indices)
    (d_weights,) = torch.autograd.grad(loss, weights, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (d_weights.sum() + weights.sum()).backward()
