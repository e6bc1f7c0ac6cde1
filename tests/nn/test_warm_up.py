"""The sparse MLA block while its indexer warms up."""

import pytest
import torch

import tercet
from nn.test_layers import DIM, LENGTH, formula, make, run
from support.compare import assert_accurate, assert_identical
from tercet import KeyRanges


@pytest.mark.parametrize("name", [None, "reference"])
def test_dense_block_matches_the_formula_over_every_visible_key(device, name):
    layer = make(backend=name).to(device)
    x, ranges = torch.randn(2, LENGTH, DIM).to(device), KeyRanges.causal(LENGTH, device=device)
    with tercet.record_backends() as plans:
        actual, indices = run(layer, x, ranges, dense=True)
    assert indices is None
    assert "index_topk" not in {plan.operator for plan in plans}
    every = torch.arange(LENGTH).expand(2, LENGTH, LENGTH).tril()
    assert_accurate(actual, formula(layer, x, every)[0], torch.float32)


def test_a_frozen_model_runs_no_attention_backward():
    layer, x, ranges = make(), torch.randn(LENGTH, DIM), KeyRanges.causal(LENGTH)
    layer.requires_grad_(False).indexer.requires_grad_()
    with tercet.record_backends() as plans:
        layer(x, ranges, dense=True).kl.backward()
    operators = [plan.operator for plan in plans if not plan.operator.startswith("norm_rope")]
    assert operators == ["sparse_attention", "dense_loss"]
    assert all(parameter.grad.any() for parameter in layer.indexer.parameters())


def test_dense_attention_needs_no_indexer_and_takes_no_picks():
    x, ranges = torch.randn(LENGTH, DIM), KeyRanges.causal(LENGTH)
    layer, follower = make(), make(topk=None)
    follower.load_state_dict(layer.state_dict(), strict=False)
    output, kl, _ = follower(x, ranges, dense=True)
    assert kl is None
    assert_identical({"output": output}, {"output": layer(x, ranges, dense=True).output})
    picks = layer(x, ranges).indices
    for module in (layer, layer.indexer):
        with pytest.raises(ValueError, match="indices must be None if dense"):
            module(x, ranges, indices=picks, dense=True)
