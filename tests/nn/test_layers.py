"""The indexer and the sparse MLA block."""

import io
from itertools import pairwise

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tercet
from nn import dense
from support.compare import assert_accurate, assert_close, assert_identical
from tercet import KeyRanges
from tercet.nn import LightningIndexer, SparseMLA, document_positions

DIM, TOPK, LENGTH = 24, 6, 29
SMALL = {"q_rank": 20, "kv_rank": 16, "head_dim": 10, "rope_dim": 8, "value_dim": 12}
SMALL |= {"index_heads": 5, "index_head_dim": 14}


def make(topk=TOPK, dim=DIM, heads=3, **options):
    torch.manual_seed(0)
    layer = SparseMLA(dim, heads, topk, **SMALL | options)
    with torch.no_grad():  # norms start at one and zero, which would hide their misuse
        for parameter in layer.parameters():
            if parameter.dim() == 1:
                parameter += 0.3 * torch.randn_like(parameter)
    return layer


def results(output, kl, x, parameters):
    """The output, the KL and every gradient of a loss made of both."""
    probe = torch.arange(output.numel(), dtype=torch.float64).cos().view(output.shape)
    ((output * probe.to(output.device)).sum() + 3 * kl).backward()
    gradients = {f"d_{name}": p.grad for name, p in {"x": x, **parameters}.items()}
    return {"output": output, "kl": kl, **gradients}


def run(layer, x, ranges, call=None, **options):
    layer.zero_grad()
    x = x.detach().requires_grad_()
    output, kl, indices = (layer if call is None else call)(x, ranges, **options)
    return results(output, kl, x, dict(layer.named_parameters())), indices


def causal(length=LENGTH):
    return torch.ones(length, length, dtype=torch.bool).tril()


def mask_of(indices):
    return (indices.cpu()[..., None] == torch.arange(indices.shape[-2])).any(-2)


def formula(layer, x, indices, positions=None):
    """What :func:`run` should give for batched causal input, with the scores and caught mass."""
    weights = {n: p.detach().cpu().double().requires_grad_() for n, p in layer.named_parameters()}
    x = x.detach().cpu().double().requires_grad_()
    length = x.shape[1]
    positions = torch.arange(length).expand(len(x), -1) if positions is None else positions
    rows = zip(x, positions, mask_of(indices), strict=True)
    blocks = [dense.block(weights, row, at, causal(length), picked) for row, at, picked in rows]
    output, kl, scores, mass = map(torch.stack, zip(*blocks, strict=True))
    return results(output, kl.mean(), x, weights), scores, mass


@pytest.mark.parametrize("name", [None, "reference"])
@pytest.mark.parametrize(
    "options",
    [{}, {"q_rank": None}, {"rope_dim": 0}, {"bias": True}, {"topk": 40}],
    ids=["plain", "full_rank_query", "no_rope", "bias", "more_picks_than_keys"],
)
def test_block_matches_the_unabsorbed_formula(device, name, options):
    layer = make(backend=name, **options).to(device)
    x, ranges = torch.randn(2, LENGTH, DIM).to(device), KeyRanges.causal(LENGTH, device=device)
    with tercet.record_backends() as plans:
        actual, indices = run(layer, x, ranges)
    # norm_rope has one set of GPU kernels, which a Hopper card runs as sm90 in fp32 too.
    ran = {plan.backend for plan in plans if not plan.operator.startswith("norm_rope")}
    assert ran == (set() if name else {device.type})
    assert bool(plans) != bool(name)
    expected, scores, mass = formula(layer, x, indices)
    assert_accurate(actual, expected, torch.float32)
    assert_close(layer.caught_mass(x, ranges, indices), mass, 1e-4)

    picked = mask_of(indices)
    assert (picked.sum(-1) == causal().sum(-1).clamp(max=layer.indexer.topk)).all()
    worst_picked = scores.where(picked, torch.inf).amin(-1)
    best_dropped = scores.where(causal() & ~picked, -torch.inf).amax(-1)
    assert (worst_picked >= best_dropped - 1e-5).all()


def test_given_positions_stay_accurate_far_into_a_document():
    layer, x = make(), torch.randn(2, LENGTH, DIM)
    positions = 1_000_000 + torch.randint(1, 9, (2, LENGTH)).cumsum(-1)
    actual, indices = run(layer, x, KeyRanges.causal(LENGTH), positions=positions)
    assert_accurate(actual, formula(layer, x, indices, positions)[0], torch.float32)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "bf16_parameters"])
def test_bf16_at_the_real_widths(device, autocast):
    widths = {"kv_rank": 512, "head_dim": 128, "rope_dim": 64, "value_dim": 128, "q_rank": 32}
    layer, x = make(24, 64, 4, index_heads=8, index_head_dim=128, **widths), torch.randn(2, 70, 64)
    dtype = torch.float32 if autocast else torch.bfloat16
    layer, x = layer.to(device, dtype), x.to(device, dtype)

    def call(*args):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return layer(*args)

    ranges = KeyRanges.causal(70, device=device)
    with tercet.record_backends() as plans:
        actual, indices = run(layer, x, ranges, call)
    if device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert {plan.backend for plan in plans} == {"sm90"}
    assert (actual["output"].dtype, actual["kl"].dtype) == (torch.bfloat16, torch.float32)
    # Some ten roundings of 2^-9 lie on each path. In the indexer they also flip a few ReLUs, and
    # the gradient's error is the root of the share flipped.
    for name, truth in formula(layer, x, indices)[0].items():
        assert_close(actual[name], truth, 0.125 if "indexer" in name else 2e-2, name)


def test_packed_documents_equal_separate_ones_and_padding_is_ignored(device):
    offsets = [0, 11, 11, 12, 26]
    layer, x = make().to(device), torch.randn(LENGTH, DIM).to(device)
    x[26:] = torch.nan

    def separately(x, _):
        spans = [(a, b) for a, b in pairwise(offsets) if a < b]
        parts = [
            layer(x[a:b], KeyRanges.causal(b - a, device=device), kl_divisor=26) for a, b in spans
        ]
        output = torch.cat([*(part.output for part in parts), x.new_zeros(3, DIM)])
        return output, sum(part.kl for part in parts), None

    packed, _ = run(layer, x, KeyRanges.from_offsets(offsets, LENGTH, device=device))
    assert_accurate(packed, run(layer, x, None, separately)[0], torch.float32)


@pytest.mark.parametrize("options", [{}, {"window": 2}, {"causal": False}], ids=str)
def test_positions_restart_with_each_document(options):
    rows = [KeyRanges.from_offsets(o, 8, **options) for o in ([0, 3, 3, 4, 8], [0, 6])]
    assert document_positions(rows[0]).tolist() == [0, 1, 2, 0, 0, 1, 2, 3]
    batch = KeyRanges(torch.stack([r.start for r in rows]), torch.stack([r.end for r in rows]))
    assert document_positions(batch)[1].tolist() == [0, 1, 2, 3, 4, 5, 0, 0]


def test_empty_input():
    layer = make()
    actual, indices = run(layer, torch.empty(0, DIM), KeyRanges.causal(0))
    assert (actual["output"].shape, indices.shape, actual["kl"]) == ((0, DIM), (0, TOPK), 0)


@pytest.mark.parametrize("loss", ["output", "kl"])
def test_only_the_kl_trains_the_indexer_and_it_trains_nothing_else(loss):
    layer, x = make(), torch.randn(LENGTH, DIM, requires_grad=True)
    getattr(layer(x, KeyRanges.causal(LENGTH)), loss).sum().backward()
    for name, tensor in {"x": x, **dict(layer.named_parameters())}.items():
        assert (tensor.grad is not None) == (name.startswith("indexer") == (loss == "kl")), name


def test_given_picks():
    owner, borrower = make(), make(topk=None)
    borrower.load_state_dict(owner.state_dict(), strict=False)
    x, ranges = torch.randn(1, LENGTH, DIM), KeyRanges.causal(LENGTH)
    picks = LightningIndexer(DIM, 2, 9, head_dim=8, rope_dim=4)(x, ranges).indices
    actual, returned = run(owner, x, ranges, indices=picks)
    assert returned is picks
    assert_accurate(actual, formula(owner, x, picks)[0], torch.float32)
    for layer, options in ((borrower, {}), (owner, {"return_kl": False})):
        with tercet.record_backends() as plans:
            output, kl, _ = layer(x, ranges, indices=picks, **options)
        assert kl is None
        assert [p.operator for p in plans if p.operator != "norm_rope"] == ["sparse_attention"]
        assert_identical({"output": output}, {"output": actual["output"]})


@pytest.mark.parametrize("mode", ["reentrant", "non_reentrant", "compiled"])
def test_checkpointing_and_compilation_change_nothing(mode):
    layer, x = make(), torch.randn(2, LENGTH, DIM)
    ranges = KeyRanges.from_offsets([0, 12, LENGTH], LENGTH)

    def checkpointed(*args):
        return checkpoint(layer, *args, use_reentrant=mode == "reentrant")

    call = checkpointed
    if mode == "compiled":
        call = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_accurate(run(layer, x, ranges, call)[0], run(layer, x, ranges)[0], torch.float32)


def test_state_dicts_carry_a_version():
    source, file = make(), io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    assert state["_extra_state"] == state["indexer._extra_state"] == 1

    layer = SparseMLA(DIM, 3, TOPK, **SMALL)
    with pytest.raises(ValueError, match=r"SparseMLA: the state dict's format .* at most 1.*got 2"):
        layer.load_state_dict(state | {"_extra_state": torch.tensor(2)})
    assert not layer.k_up.equal(source.k_up)
    layer.load_state_dict(dict(source.named_parameters()))  # converted weights have no version
    layer.load_state_dict(state)
    assert_identical(layer.state_dict(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topk": 0}, "topk must be at least 1, got 0"),
        ({"rope_dim": 7}, "rope_dim must be even and at least 0, got 7"),
        ({"rope_dim": 16}, "index_head_dim must be at least rope_dim, 16, got 14"),
        ({"backend": "triton"}, "backend must be one of .*, got 'triton'"),
    ],
)
def test_bad_sizes_are_named(options, message):
    with pytest.raises(ValueError, match=f"SparseMLA: {message}"):
        make(**options)


def test_one_row_of_positions_serves_a_batch():
    layer, x, positions = make(), torch.randn(2, LENGTH, DIM), 3 * torch.arange(LENGTH)
    actual, indices = run(layer, x, KeyRanges.causal(LENGTH), positions=positions[None])
    assert_accurate(actual, formula(layer, x, indices, positions.expand(2, -1))[0], torch.float32)


def test_bad_inputs_are_named():
    layer, x, ranges = make(), torch.randn(5, DIM), KeyRanges.causal(5)
    with pytest.raises(ValueError, match=r"x must be \[T, 24\] or \[B, T, 24\], got \[5, 23\]"):
        layer(x[:, 1:], ranges)
    with pytest.raises(TypeError, match="KeyRanges or a ShardedSequence, got NoneType"):
        layer(x, None)
    with pytest.raises(ValueError, match=r"ranges must be \[4\] on cpu, as x is, got \[5\]"):
        layer(x[1:], ranges)
    with pytest.raises(ValueError, match=r"positions must be \[5\] on cpu, as x is, got \[1\]"):
        layer(x, ranges, positions=torch.zeros(1))
    with pytest.raises(ValueError, match=r"LightningIndexer: query must be \[5, 20\], got \[5, 24"):
        layer.indexer(x, ranges)
    with pytest.raises(ValueError, match="topk=None needs indices"):
        make(topk=None)(x, ranges)
