"""DTensors in a training step, the hard inputs of several ranks, and the hook itself."""

import math
import subprocess
import sys

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import tercet
from support.compare import assert_close
from support.dtensor import Case, Spread, assert_as_one_rank, mesh_of, normal, spread
from support.inputs import int32
from tercet import KeyRanges, Teacher
from tercet.compat import hyper_parallel as hp
from tercet.ops.sink_attention import shard_seed
from tercet.parallel._dtensor.call import RULES


def v4_teacher(group):
    """Head A has exp(logit) = (3, 1) and a further mass of 4; head B has (1, 3) and 76."""
    mesh = mesh_of(group)
    q = spread(math.log(3) * torch.eye(2)[None], mesh, [Shard(1)])
    lse = spread(torch.tensor([[8.0, 80.0]]).log(), mesh, [Shard(1)])
    kv, indices, index_q, weights = (
        spread(x, mesh, [Replicate()])
        for x in (torch.eye(2), int32([[0, 1]]), torch.ones(1, 1, 2), torch.ones(1, 1))
    )
    teacher = Teacher(q, kv, lse, scale=1.0)
    loss = tercet.indexer_loss(index_q, kv, weights, teacher, indices, normalize=True)
    return tercet.attention_target(teacher, indices).full_tensor(), loss.full_tensor()


def test_heads_on_different_ranks_are_summed_before_normalising(ranks):
    p = torch.tensor([[31 / 44, 13 / 44]])  # 0.7045 and 0.2955; the student is uniform
    for target, loss in ranks.run(v4_teacher, on=2):
        assert_close(target / target.sum(), p, 1e-6)
        assert_close(loss, (p * (2 * p).log()).sum(), 1e-5)


def scaled_loss(group, inputs, cuts):
    """Micro-batches between the cuts, each with its queries spread over the group if any."""
    q, k, weights, target, indices = inputs
    whole = KeyRanges.causal(256)

    def place(x, placement):
        return x.clone() if group is None else spread(x, mesh_of(group), [placement])

    def full(x):
        return x.detach() if group is None else x.detach().full_tensor()

    k, total, d_q = place(k, Replicate()).requires_grad_(), 0, []
    for rows in map(slice, cuts, cuts[1:]):
        own_q, *others = (place(x[rows], Shard(0)) for x in (q, weights, target, indices))
        ranges = KeyRanges(whole.start[rows], whole.end[rows])
        divisor = 256 if len(cuts) > 2 else None
        loss = tercet.indexer_loss(own_q.requires_grad_(), k, *others, ranges, divisor=divisor)
        (0.25 * loss).backward()
        total, d_q = total + full(loss), [*d_q, full(own_q.grad)]
    assert group is None or k.grad.placements == (Partial(),)
    return total, torch.cat(d_q), full(k.grad)


@pytest.mark.parametrize("on", [2, 4])
@pytest.mark.parametrize("cuts", [(0, 256), (0, 64, 256)])
def test_the_mean_does_not_depend_on_ranks_or_micro_batches(ranks, on, cuts):
    torch.manual_seed(0)
    q, k, weights = torch.randn(256, 2, 8), torch.randn(256, 8), torch.randn(256, 2)
    indices = tercet.index_topk(q, k, weights, 16, KeyRanges.causal(256))
    inputs = q, k, weights, torch.rand(256, 16), indices
    expected = scaled_loss(None, inputs, (0, 256))
    for results in ranks.run(scaled_loss, inputs, cuts, on=on):
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual, wanted, 1e-5)


def test_kda_with_slow_decay_and_documents_that_cross_ranks(ranks):
    torch.manual_seed(0)
    g = -0.002 * torch.arange(1.0, 5.0).square()[:, None].expand(512, 4, 16)
    arguments = {name: normal("th", 512, 4, 16) for name in "qkv"} | {
        "g": Spread(g.contiguous(), "th"),
        "beta": Spread(torch.rand(512, 4), "th"),
        "offsets": [0, 100, 400, 512],
        "normalize": True,
    }
    for mesh in ("t", "th"):
        assert_as_one_rank(ranks, Case(tercet.kda, arguments, ("th", None)), mesh)


def layer(x, to_q, to_kv, sinks):
    """DTensor's own operators on both sides of Tercet's, with dropout."""
    q, kv = (x @ to_q).unflatten(-1, (2, 8)), x @ to_kv
    if isinstance(kv, DTensor):
        kv = kv.redistribute(placements=[Replicate()])
    dropped = {"sink_keys": sinks, "sink_values": sinks, "keep_prob": 0.5}
    return tercet.sink_attention(q, kv, None, KeyRanges.causal(12), **dropped).out.flatten(-2) + x


def checkpointed(**arguments):
    return checkpoint(layer, use_reentrant=False, **arguments)


def compiled(**arguments):
    return torch.compile(layer, backend="eager")(**arguments)


def under_autocast(**arguments):
    with torch.autocast("cpu"):
        return layer(**arguments)


@pytest.mark.parametrize("function", [layer, checkpointed, compiled, under_autocast])
def test_inside_a_layer(ranks, function):
    torch.manual_seed(0)
    weights = {"to_q": normal("", 16, 16), "to_kv": normal("", 16, 8), "sinks": normal("", 3, 1, 8)}
    arguments = {"x": normal("t", 12, 16)} | weights
    limit = 1.5e-2 if function is under_autocast else 2e-5
    assert_as_one_rank(ranks, Case(function, arguments, ("t",), limit=limit), "t", on=2)


@pytest.mark.gpu
def test_a_dsa_step_on_ranks_that_share_a_gpu(ranks):
    torch.manual_seed(0)
    shapes = {"q": (64, 576), "index_q": (64, 128), "index_weights": (64,)}
    tensors = {name: normal("bt", 2, 200, *shape) for name, shape in shapes.items()}
    tensors |= {"kv": normal("b", 2, 200, 576), "index_k": normal("b", 2, 200, 128)}
    tensors["index_weights"].tensor /= 64
    for x in tensors.values():
        x.tensor = x.tensor.bfloat16()
    options = {"topk": 64, "ranges": KeyRanges.causal(200), "value_dim": 512, "return_kl": True}
    case = Case(tercet.dsa, tensors | options, ("bth", "bth", "bt", "+bt", "+bt"), limit=1.5e-2)
    assert_as_one_rank(ranks, case, "bt", "cuda")


@pytest.mark.sanitize
def test_a_shard_takes_its_part_of_the_dropout_mask(backend):
    torch.manual_seed(0)
    shapes = (3, 5, 32, 512), (3, 4, 512), (8, 1, 512), (3, 5, 32, 512)
    q, kv, sinks, d_out = (torch.randn(x).to(backend.device, torch.bfloat16) for x in shapes)
    seed = int32([3, 4], backend.device)

    def attend(q, kv, d_out, seed):
        q = q.detach().requires_grad_()
        options = {"sink_keys": sinks, "sink_values": sinks, "keep_prob": 0.5, "seed": seed}
        out = backend.sink_attention(q, kv, **options).out
        return out, *torch.autograd.grad(out, q, d_out)

    own = slice(1, 3), slice(2, 5), slice(16, 32)
    shard = attend(q[own], kv[1:], d_out[own], shard_seed(seed, (7, 5, 16), backend.device))
    for actual, whole in zip(shard, attend(q, kv, d_out, seed), strict=True):
        assert_close(actual, whole[own], 5e-3)


def test_every_operator_and_entry_point_has_a_hook_and_a_rule():
    others = {"built_backends", "explain", "record_backends"}
    public = [getattr(module, name) for module in (tercet, hp) for name in module.__all__]
    functions = [x for x in public if type(x) is type(layer) and x.__name__ not in others]
    functions += [KeyRanges.from_lengths, KeyRanges.from_offsets]
    assert {function.__wrapped__.__name__ for function in functions} == set(RULES)
    # torch.compile gives up on a code object after eight graphs.
    assert len({id(function.__code__) for function in functions}) == len(functions)


def test_importing_tercet_does_not_import_dtensor():
    script = (
        "import sys, tercet.compat.hyper_parallel;"
        "sys.exit('torch.distributed.tensor' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
