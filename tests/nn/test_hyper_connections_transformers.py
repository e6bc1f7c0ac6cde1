"""The mHC layers against transformers' DeepSeek-V4, in fp32: there it does not round its gates."""

import pytest
import torch
from torch import nn

from support.compare import assert_accurate
from tercet.nn import HyperConnection, HyperHead

v4 = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")

DIM = 24


class Branch(nn.Linear):
    """Stands in for the attention, which returns a pair, and for the experts."""

    def __init__(self, paired):
        super().__init__(DIM, DIM)
        self.paired = paired

    def forward(self, h, **_):
        out = super().forward(h).tanh()
        return (out, None) if self.paired else out


def sharing(ours, phi, alpha, bias):
    nn.init.normal_(phi, std=(4 * DIM) ** -0.5)
    nn.init.uniform_(alpha, 0.5, 1.5)
    nn.init.normal_(bias)
    ours.phi, ours.alpha, ours.bias = phi, alpha, bias
    return ours


@pytest.mark.filterwarnings("ignore::tercet.BackendWarning")
def test_a_decoder_layer_and_the_head(monkeypatch, device):
    torch.manual_seed(0)
    monkeypatch.setattr(v4, "DeepseekV4Attention", lambda *_, **__: Branch(paired=True))
    monkeypatch.setattr(v4, "DeepseekV4SparseMoeBlock", lambda *_, **__: Branch(paired=False))
    config = v4.DeepseekV4Config(hidden_size=DIM)
    layer, head = v4.DeepseekV4DecoderLayer(config, 0), v4.DeepseekV4HyperHead(config)
    theirs = nn.ModuleDict({"layer": layer, "head": head}).to(device)
    first, second = (
        sharing(HyperConnection(DIM), hc.fn, hc.scale, hc.base)
        for hc in (layer.attn_hc, layer.ffn_hc)
    )
    last = sharing(HyperHead(DIM), head.hc_fn, head.hc_scale, head.hc_base)
    x = torch.randn(2, 9, 4, DIM, device=device, requires_grad=True)
    leaves = {"x": x, **dict(theirs.named_parameters())}

    def results(out):
        gradients = torch.autograd.grad(out.square().sum(), list(leaves.values()))
        return {"out": out} | {f"d_{name}": g for name, g in zip(leaves, gradients, strict=True)}

    streams, _ = first(x, lambda h: layer.self_attn(layer.input_layernorm(h)))
    streams, _ = second(streams, lambda h: layer.mlp(layer.post_attention_layernorm(h)))
    assert_accurate(results(last(streams)), results(head(layer(x))), torch.float32)
