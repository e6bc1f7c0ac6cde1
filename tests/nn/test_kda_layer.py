"""The Kimi Delta Attention layer."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tercet
from support.compare import assert_accurate, assert_close, assert_identical, assert_zero
from support.inputs import int32, named
from tercet import reference
from tercet.nn import KdaCache, KimiDeltaAttention

DIM = 24
SMALL = {"head_dim": 16, "value_dim": 8, "gate_rank": 6}

OPTIONS = {
    "bounded": {},
    "softplus": {"gate": "softplus"},
    "grouped value heads": {"value_heads": 4},
    "every other option": {
        "lower_bound": -2.0,
        "beta_limit": 2.0,
        "conv_width": 3,
        "conv_bias": True,
        "norm_eps": 1e-2,
    },
}


def make(**options):
    torch.manual_seed(0)
    layer = KimiDeltaAttention(DIM, 2, **SMALL | options)
    with torch.no_grad():  # these start at constants, which would hide their misuse
        for parameter in (layer.norm_weight, layer.a_log):
            parameter += 0.3 * torch.randn_like(parameter)
    return layer


def results(output, x, parameters):
    """The output, and every gradient of a loss made of it."""
    probe = torch.arange(output.numel(), dtype=torch.float64).cos().view(output.shape)
    leaves = {"x": x, **parameters}
    gradients = torch.autograd.grad((output * probe.to(x.device)).sum(), list(leaves.values()))
    return {"output": output, **{f"d_{n}": g for n, g in zip(leaves, gradients, strict=True)}}


def run(layer, x, *args, call=None):
    x = x.detach().requires_grad_()
    return results(
        (layer if call is None else call)(x, *args)[0], x, dict(layer.named_parameters())
    )


def formula(layer, x, offsets=None):
    """What :func:`run` should give, in float64 and with every activation written out."""
    w = {n: p.detach().cpu().double().requires_grad_() for n, p in layer.named_parameters()}
    x = x.detach().cpu().double().requires_grad_()

    def project(*names):
        result = x
        for name in names:
            result = result @ w[f"{name}.weight"].T
        return result

    def heads(name, count):
        conv = project(f"{name}_proj"), w[f"{name}_conv.weight"][:, 0], w.get(f"{name}_conv.bias")
        mixed, _ = reference.causal_conv(*conv, offsets=offsets)
        return functional.silu(mixed).unflatten(-1, (count, -1))

    q, k, v = heads("q", 2), heads("k", 2), heads("v", layer.value_heads)
    q, k = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (q, k))
    z = (project("decay_down", "decay_up") + w["dt_bias"]).unflatten(-1, (layer.value_heads, -1))
    a = w["a_log"].exp()[:, None]
    bounded = layer.lower_bound * (a * z).sigmoid()
    g = bounded if layer.gate == "bounded" else -a * functional.softplus(z)
    beta = layer.beta_limit * project("beta_proj").sigmoid()
    out, _ = reference.kda(q, k, v, g, beta, offsets=offsets)
    gate = project("gate_down", "gate_up").view(out.shape)
    out = reference.gated_rms_norm(out, gate, w["norm_weight"], eps=layer.norm_eps)
    return results(out.flatten(-2) @ w["out_proj.weight"].T, x, w)


@named(OPTIONS)
def test_matches_the_formula(general_backend, case):
    layer = make(backend=general_backend.name, **case).to(general_backend.device)
    x = torch.randn(2, 70, DIM).to(general_backend.device)
    assert_accurate(run(layer, x), formula(layer, x), torch.float32)


@named(OPTIONS)
@pytest.mark.parametrize("offsets", [None, [0, 0, 2, 140, 145]])
def test_the_reference_backend_matches_the_formula(case, offsets):
    layer, x = make(backend="reference", dtype=torch.float64, **case), torch.randn(150, DIM)
    with tercet.record_backends() as plans:
        actual = run(layer, x.double(), offsets)
    assert plans == []
    for name, expected in formula(layer, x, offsets).items():
        assert_close(actual[name], expected, 1e-10, name)


@pytest.mark.parametrize("gate", ["bounded", "softplus"])
def test_autocast_at_the_models_width(backend, gate):
    layer = make(backend=backend.name, gate=gate, head_dim=128, value_dim=128).to(backend.device)
    x = torch.randn(1, 80, DIM).to(backend.device)
    actual = run(layer, x, call=torch.autocast(backend.device.type, torch.bfloat16)(layer))
    assert actual["output"].dtype == torch.bfloat16
    # Every projection rounds its operands and result, on top of what the operators are allowed.
    for name, expected in formula(layer, x).items():
        assert_close(actual[name], expected, 2e-2 if name == "output" else 4e-2, name)


def test_documents_stay_apart_and_padding_is_ignored(device):
    layer, x = make(conv_bias=True).to(device), torch.randn(100, DIM).to(device)
    offsets = [0, 0, 2, 70, 90]
    expected = formula(layer, x, offsets)
    x[90:] = torch.nan
    actual = run(layer, x, int32(offsets, device))
    assert_accurate(actual, expected, torch.float32)
    assert_zero(output=actual["output"][90:], d_x=actual["d_x"][90:])
    assert_close(actual["output"][2:70], layer(x[2:70]).output, 1e-5)


@named(OPTIONS)
@pytest.mark.parametrize("name", [None, "reference"])
def test_a_cache_continues_calls_and_steps_with_their_gradients(device, case, name):
    layer, x = make(backend=name, **case).to(device), torch.randn(3, 20, DIM).to(device)

    def in_parts(x):
        outputs, cache = [], None
        for part in x.split([0, 2, 1, 1, 9, 1, 6], dim=1):
            if part.shape[1] == 1:
                output, cache = layer.step(part[:, 0], cache)
            else:
                output, cache = layer(part, cache=cache, output_cache=True)
            outputs.append(output.view(part.shape))
        return torch.cat(outputs, dim=1), cache

    assert_accurate(run(layer, x, call=in_parts), formula(layer, x), torch.float32)


@torch.no_grad()
def test_decoding_after_packed_prompts(device):
    layer, texts = make().to(device), torch.randn(2, 12, DIM).to(device)
    _, cache = layer(torch.cat([texts[0, :9], texts[1, :1]]), [0, 9, 10], output_cache=True)
    before = {name: tensor.clone() for name, tensor in cache._asdict().items()}
    with tercet.record_backends() as plans:
        output, _ = layer.step(texts[[0, 1], [9, 1]], cache)
    assert "kda_step" in {plan.operator for plan in plans}
    assert_close(output, layer(texts).output[[0, 1], [9, 1]], 1e-5)
    assert_identical(cache._asdict(), before)


@pytest.mark.parametrize("gate", ["bounded", "softplus"])
def test_both_gates_start_with_short_and_long_memories(gate):
    layer = KimiDeltaAttention(DIM, 16, gate=gate)
    a, z = layer.a_log.exp()[:, None], layer.dt_bias.view(16, 128)
    decay = 5 * (a * z).sigmoid() if gate == "bounded" else a * functional.softplus(z)
    assert 0.99e-3 < decay.min() < 2e-2 < 0.5 < decay.max() < 1.61


def test_checkpointing_and_compiling_change_nothing(device):
    layer, x = make().to(device), torch.randn(40, DIM).to(device)
    offsets = int32([0, 5, 38], device)
    expected = run(layer, x, offsets)
    saved = run(layer, x, offsets, call=lambda *a: checkpoint(layer, *a, use_reentrant=False))
    assert_identical(saved, expected)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_accurate(run(layer, x, offsets, call=compiled), expected, torch.float32)


def test_the_state_dict_keeps_its_form_and_version():
    layer = make(value_heads=4, dtype=torch.bfloat16)
    state = layer.state_dict()
    assert {name: list(tensor.shape) for name, tensor in state.items()} == {
        "_extra_state": [],
        **{f"{name}_proj.weight": [32, DIM] for name in "qkv"},
        **{f"{name}_conv.weight": [32, 1, 4] for name in "qkv"},
        "decay_down.weight": [6, DIM],
        "decay_up.weight": [64, 6],
        "a_log": [4],
        "dt_bias": [64],
        "beta_proj.weight": [4, DIM],
        "gate_down.weight": [6, DIM],
        "gate_up.weight": [32, 6],
        "norm_weight": [8],
        "out_proj.weight": [DIM, 32],
    }
    assert state["a_log"].dtype == state["dt_bias"].dtype == torch.float32
    other = KimiDeltaAttention(DIM, 2, **SMALL, value_heads=4, dtype=torch.bfloat16)
    other.load_state_dict(state)
    x = torch.randn(9, DIM).bfloat16()
    assert torch.equal(other(x).output, layer(x).output)
    with pytest.raises(ValueError, match="format must be at most 1"):
        other.load_state_dict(state | {"_extra_state": torch.tensor(2)})


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: make(value_heads=3), ValueError, "value_heads must be a multiple of num_heads, 2"),
        (lambda: make(head_dim=0), ValueError, "head_dim must be at least 1, got 0"),
        (lambda: make(gate=None), ValueError, "gate must be 'bounded' or 'softplus', got None"),
        (lambda: make(lower_bound=0), ValueError, "lower_bound must be negative, got 0"),
        (lambda: make(beta_limit=0), ValueError, "beta_limit must be positive, got 0"),
        (lambda: make()(torch.ones(3, 5)), ValueError, r"x must be \[T, 24\] or .* got \[3, 5\]"),
        (lambda: make()(torch.ones(3, DIM), [[0, 3]]), ValueError, "offsets must be int32"),
        (lambda: make().step(torch.ones(3, DIM), None), TypeError, "cache must be a KdaCache"),
        (
            lambda: make().step(torch.ones(3, 1, DIM), KdaCache(*[torch.ones(1)] * 4)),
            ValueError,
            r"x must be \[N, 24\] in a step, got \[3, 1, 24\]",
        ),
    ],
)
def test_errors(action, error, message):
    with pytest.raises(error, match=f"KimiDeltaAttention: {message}"):
        action()
