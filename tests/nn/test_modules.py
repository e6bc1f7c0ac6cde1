"""What PyTorch's users expect of any module, and the mistakes that they make with every layer."""

import copy

import pytest
import torch

from tercet import KeyRanges
from tercet.nn import (
    HyperConnection,
    HyperHead,
    KimiDeltaAttention,
    LightningIndexer,
    SparseMLA,
    Streams,
    document_positions,
)

DIM, LENGTH = 16, 9
RANGES = KeyRanges.causal(LENGTH)
HEADS = {"num_heads": 2, "head_dim": 8}
PICKS = {"topk": 4, "rope_dim": 4}

# Each layer's arguments, and how to get a tensor from it.
LAYERS = {
    SparseMLA: (HEADS | PICKS | {"kv_rank": 8}, lambda layer, x: layer(x, RANGES).output),
    LightningIndexer: (HEADS | PICKS, lambda layer, x: layer(x, RANGES).k),
    KimiDeltaAttention: (HEADS, lambda layer, x: layer(x).output),
    HyperConnection: ({}, lambda layer, x: layer(Streams.expand(x), torch.tanh)[0].merged()),
    HyperHead: ({}, lambda layer, x: layer(Streams.expand(x))),
}
every_layer = pytest.mark.parametrize("kind", LAYERS, ids=lambda kind: kind.__name__)


def make(kind, **options):
    return kind(**{"dim": DIM} | LAYERS[kind][0] | options)


def call(layer, x):
    return LAYERS[type(layer)][1](layer, x)


@every_layer
def test_a_layer_built_without_storage_can_be_reset_or_loaded(kind):
    source, x = make(kind), torch.randn(LENGTH, DIM)
    layer = make(kind, device="meta")
    layer.load_state_dict({name: value.to("meta") for name, value in source.state_dict().items()})

    fresh = copy.deepcopy(layer).to_empty(device="cpu")
    for parameter in fresh.parameters():
        parameter.data.fill_(torch.nan)
    for module in fresh.modules():
        if list(module.parameters(recurse=False)):
            module.reset_parameters()
    assert call(fresh, x).isfinite().all()

    layer.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(call(layer, x), call(source, x))


@every_layer
def test_dtype_narrows_all_but_the_parameters_that_need_fp32(kind):
    assert {p.dtype for p in make(kind, dtype=torch.float64).parameters()} == {torch.float64}
    layer = make(kind, dtype=torch.bfloat16)
    for name, parameter in layer.named_parameters():
        wide = name in ("a_log", "dt_bias", "phi", "alpha", "bias")
        assert parameter.dtype == (torch.float32 if wide else torch.bfloat16), name
    assert call(layer, torch.randn(LENGTH, DIM).bfloat16()).dtype == torch.bfloat16


@every_layer
def test_common_mistakes_are_named(kind):
    for dim in (DIM / 1, None):
        with pytest.raises(TypeError, match=f"{kind.__name__}: dim must be an int, got"):
            make(kind, dim=dim)
    with pytest.raises(ValueError, match="norm_eps must be at least 0, got -1"):
        make(kind, norm_eps=-1)
    layer = make(kind)
    with pytest.raises(TypeError, match="must be a tensor, got tuple"):  # another layer's result
        call(layer, (torch.randn(LENGTH, DIM), None))
    with pytest.raises(TypeError, match="format must be a tensor, got NoneType"):
        layer.load_state_dict(layer.state_dict() | {"_extra_state": None})


def test_arguments_of_the_wrong_kind_are_named():
    x = torch.randn(LENGTH, DIM)
    block, indexer, delta, connection, _ = map(make, LAYERS)
    indices = indexer(x, RANGES).indices
    for message, action in {
        "topk must be an int, got NoneType": lambda: make(LightningIndexer, topk=None),
        "positions must be a tensor, got list": lambda: block(x, RANGES, positions=[0] * LENGTH),
        "ranges.start must be a tensor, got list": lambda: block(x, KeyRanges([0], [1])),
        "query must be a tensor, got tuple": lambda: indexer(x, RANGES, query=(x,)),
        "picks must be this layer's whole result": lambda: indexer.loss(indices, x, RANGES),
        "offsets must be cumulative lengths.*got KeyRanges": lambda: delta(x, RANGES),
        "branch must be callable, got Tensor": lambda: connection(Streams.expand(x), x),
        "ranges must be a KeyRanges, got list": lambda: document_positions([0, LENGTH]),
    }.items():
        with pytest.raises(TypeError, match=message):
            action()


def test_a_cache_must_have_a_state_for_each_sequence():
    layer, x = make(KimiDeltaAttention), torch.randn(LENGTH, DIM)
    _, cache = layer(x, [0, 4, LENGTH], output_cache=True)
    for count, action in (
        (1, lambda: layer(x, cache=cache)),
        (3, lambda: layer.step(x[:3], cache)),
    ):
        with pytest.raises(
            ValueError, match=rf"cache.state must be \[{count}, 2, 8, 8\].*got \[2,"
        ):
            action()
