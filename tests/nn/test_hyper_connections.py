"""The mHC layers against the operators' definitions, taken one at a time."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tercet
from support.compare import assert_accurate, assert_close
from tercet import reference
from tercet.nn import HyperConnection, HyperHead, Streams

DIM = 16


class Model(nn.Module):
    def __init__(self, backend=None, **options):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ModuleList(nn.Linear(DIM, DIM) for _ in range(3))
        self.connections = nn.ModuleList(
            HyperConnection(DIM, backend=backend, **options) for _ in self.branches
        )
        self.head = None if options.get("single_pass") else HyperHead(DIM, backend=backend)
        self.backend = backend

    def forward(self, embedding):
        streams = Streams.expand(embedding)
        for connection, branch in zip(self.connections, self.branches, strict=True):
            streams, _ = connection(streams, branch)
        return self.head(streams) if self.head else streams.collapsed(self.backend)

    def definition(self, embedding):
        x = torch.stack([embedding] * 4, dim=-2)
        pre_mix = None if self.head else x.new_tensor([1, 0, 0, 0])
        for layer, branch in zip(self.connections, self.branches, strict=True):
            pre = reference.mhc_pre(x, *layer.parameters(), pre_mix=pre_mix, **layer.options)
            x = reference.mhc_post(x, branch(pre.h_in), pre.h_post, pre.h_res)
            pre_mix = None if self.head else pre.h_pre
        if self.head:
            return reference.mhc_head(x, *self.head.parameters())
        return (pre_mix[..., None] * x).sum(dim=-2)


def trained(model, function, embedding):
    """The parameters' gradients are joined: some, such as the first h_res's, are all but zero."""
    embedding = embedding.detach().requires_grad_()
    out = function(embedding)
    d_embedding, *rest = torch.autograd.grad(out.square().sum(), [embedding, *model.parameters()])
    return {"out": out, "d_embedding": d_embedding, "d_rest": nn.utils.parameters_to_vector(rest)}


@pytest.mark.parametrize(
    "options",
    [{}, {"single_pass": True}, {"variant": "megatron", "clamp": (-1, 2), "iterations": 3}],
    ids=["plain", "single_pass", "megatron"],
)
@pytest.mark.parametrize("backend_name", [None, "reference"])
@pytest.mark.filterwarnings("ignore::tercet.BackendWarning")
def test_matches_the_definition(device, options, backend_name):
    model = Model(backend_name, **options).to(device)
    for layer in model.connections:
        nn.init.ones_(layer.alpha)
    embedding = torch.randn(2, 5, DIM, device=device)
    actual = trained(model, model, embedding)
    expected = trained(model.double(), model.definition, embedding.double())
    assert_accurate(actual, expected, torch.float32)


def test_fuses_between_branches():
    with tercet.record_backends() as plans:
        Model()(torch.randn(5, DIM))
    operators = ["mhc_pre", "mhc_post_pre", "mhc_post_pre", "mhc_post", "mhc_head"]
    assert [plan.operator for plan in plans] == operators


def test_starts_near_a_plain_residual():
    model, embedding = Model(), torch.randn(5, DIM)
    expected = embedding
    for branch in model.branches:
        expected = expected + branch(expected)
    assert_close(model(embedding), expected, 0.02)


def test_a_branch_may_take_and_return_more():
    def branch(h_in, factor, *, streams):
        return factor * h_in, streams

    x = torch.randn(5, 4, DIM)
    layer = HyperConnection(DIM)
    streams, (h_out, passed) = layer(x, branch, 3, streams="on")
    pre = reference.mhc_pre(x, *layer.parameters())
    assert passed == "on"
    assert_close(h_out, 3 * pre.h_in, 1e-5)
    expected = reference.mhc_post(x, h_out, pre.h_post, pre.h_res)
    assert_close(streams.merged(), expected, 1e-5)
    assert_close(streams.collapsed(), expected.mean(dim=-2), 1e-5)


def test_compiles_whole_and_runs_under_autocast(device):
    model, embedding = Model().to(device), torch.randn(5, DIM, device=device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    autocast = torch.autocast(device.type, torch.bfloat16)
    actual, expected = (trained(model, autocast(m), embedding) for m in (compiled, model))
    assert actual["out"].dtype == torch.bfloat16
    assert_accurate(actual, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_streams_cross_a_checkpoint_as_their_fields(reentrant):
    model, embedding = Model(), torch.randn(5, DIM)

    def block(connection, branch, *fields):
        return tuple(connection(Streams(*fields), branch)[0])

    def checkpointed(embedding):
        streams = Streams.expand(embedding)
        for pair in zip(model.connections, model.branches, strict=True):
            streams = Streams(*checkpoint(block, *pair, *streams, use_reentrant=reentrant))
        return model.head(streams)

    def gradients(function):
        model.zero_grad()
        x = embedding.clone().requires_grad_()
        function(x).square().sum().backward()
        return {"d_x": x.grad, "d_rest": torch.cat([p.grad.flatten() for p in model.parameters()])}

    assert_accurate(gradients(checkpointed), gradients(model), torch.float32)


@pytest.mark.parametrize("layer", [HyperConnection, HyperHead])
def test_state_dict_is_versioned(layer):
    source, target = layer(DIM), layer(DIM)
    state = source.state_dict()
    assert list(state) == ["phi", "alpha", "bias", "_extra_state"]
    target.load_state_dict(state)
    assert torch.equal(target.phi, source.phi)
    with pytest.raises(ValueError, match="format must be at most 1"):
        target.load_state_dict(state | {"_extra_state": torch.tensor(2)})


@pytest.mark.parametrize(
    "options", [{"dim": 0}, {"num_streams": 0}, {"iterations": 0}, {"variant": "v4"}], ids=str
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"HyperConnection: {next(iter(options))} must be"):
        HyperConnection(**{"dim": DIM} | options)


def test_bad_streams_and_branches():
    layer, x = HyperConnection(DIM), torch.randn(5, 4, DIM)
    with pytest.raises(ValueError, match=r"streams must be \[T, 4, 16\] or .*, got \[5, 16\]"):
        layer(x[:, 0], torch.neg)
    with pytest.raises(ValueError, match=r"branch's output must be \[5, 16\], got \[16, 5\]"):
        layer(x, torch.t)
    with pytest.raises(TypeError, match=r"branch must return a tensor.*got dict"):
        layer(x, lambda h_in: {"out": h_in})
