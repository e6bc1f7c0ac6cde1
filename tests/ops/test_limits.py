"""The largest sizes, and how memory grows on the way there. Calls are planned, but never run."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import tercet
from support.backends import deterministic
from support.inputs import named
from support.operators import OPERATORS, every_operator
from support.views import each_tensor
from tercet import KeyRanges, _backends

MIB = 2**20


@pytest.fixture(autouse=True)
def _garbage_in_new_memory(monkeypatch):
    """Replaces the fixture that fills outputs, so that the host's huge ones take no pages."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    yield
    torch.cuda.empty_cache()  # many GiB, which other processes on the card may need


@pytest.fixture(autouse=True)
def _plans_alone(monkeypatch):
    def entry_point(name, real=_backends._entry_point):
        return lambda workspace, *fields: isinstance(workspace, bool) and real(name)(False, *fields)

    monkeypatch.setattr(_backends, "_entry_point", entry_point)


def hollow_inputs(operator, device, tokens, **sizes):
    """Inputs whose rows all share one uninitialised vector."""
    with FakeTensorMode():
        inputs = operator.make("cpu", tokens, **sizes)
    return each_tensor(
        lambda x: torch.empty(x.shape[-1:], dtype=x.dtype, device=device).expand(x.shape), inputs
    )


def requested_bytes(device):
    """A running total, which unlike a peak does not depend on when earlier garbage is freed."""
    return (
        torch.cuda.memory_stats()["requested_bytes.all.allocated"] if device.type == "cuda" else 0
    )


def memory_of(backend, operator, inputs):
    """Bytes, by what takes them."""
    saved = []
    keep = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    before = requested_bytes(backend.device)
    with keep, tercet.record_backends() as plans:
        results = operator.run(backend, inputs)
    sizes = {f"scratch of {plan.operator}": plan.workspace_bytes for plan in plans}
    sizes["results"] = sum(x.nbytes for x in results.values())
    sizes["saved"] = sum(x.nbytes for x in saved)
    saved.clear()
    return sizes | {"all GPU allocations": requested_bytes(backend.device) - before}


@pytest.mark.sanitize
@every_operator
def test_ten_times_the_tokens_take_at_most_ten_times_the_memory(backend, operator):
    tokens = 64 if operator.function == "kda_step" else 8192  # each of which has a state
    inputs = [hollow_inputs(operator, backend.device, size) for size in (tokens, 10 * tokens)]
    for repeatable in (False, True):
        with deterministic(repeatable):
            usual, tenfold = (memory_of(backend, operator, each) for each in inputs)
        assert usual.keys() == tenfold.keys()
        for name, size in tenfold.items():
            assert size <= 10.5 * usual[name] + MIB, (name, repeatable)


ATTENTION = {"heads": 1, "latent": 1, "rope": 0, "separate_rope": False, "extra": None}
ATTENTION |= {"tokens": 1, "keys": 1, "slots": 1, "mask": None}
INDEXER = {"tokens": 1, "keys": 1, "heads": 1, "width": 1, "mask": None}
DENSE = INDEXER | {"teacher": (1, 1), "widths": (1, 0)}
KDA = {"tokens": 1, "group": 1, "widths": (1, 1), "offsets": None, "states": False}
SMALLEST = {
    "sparse_attention": ATTENTION,
    "attention_target": {name: size for name, size in ATTENTION.items() if name != "extra"},
    "sink_attention": ATTENTION,
    "index_topk": INDEXER | {"topk": 1},
    "paged_fp8_topk": INDEXER | {"topk": 1},
    "indexer_loss": INDEXER | {"slots": 1},
    "attention_statistics": DENSE,
    "index_statistics": DENSE,
    "dense_loss": DENSE,
    "quantize_fp8": {"tokens": 1, "heads": 1, "width": 1},
    "norm_rope": {"tokens": 1, "heads": 1, "width": 2, "rotary": 2},
    "compress_kv": {"tokens": 1, "channels": 1, "ratio": 1, "overlap": False, "offsets": None},
    "kda": KDA,
    "kda_summary": KDA,
    "kda_step": {"tokens": 1},
    "causal_conv": {"tokens": 1, "channels": 1, "offsets": None, "initial": False, "final": False},
    "gated_rms_norm": {"tokens": 1, "heads": 1, "width": 1},
    "mhc_pre": {"tokens": 1, "streams": 1, "width": 1},
    "mhc_post": {"tokens": 1, "streams": 1, "width": 1},
}

LENGTH = r"have a size from \d to 2\^30"
WIDTH = "(be at most 65536 wide|be from . to 65536)"


def limit(operators, largest, sizes, message):
    """``sizes`` names the argument of ``make`` that has the limit, or makes them from a number."""
    vary = sizes if callable(sizes) else lambda size: {sizes: size}
    label = "-".join(vary(1))
    return {f"{name}-{label}-{largest}": (name, largest, vary, message) for name in operators}


OF_KEYS = "sparse_attention", "attention_target", "index_topk", "indexer_loss"
OF_KEYS += "attention_statistics", "index_statistics", "dense_loss"
OF_KDA = "kda", "kda_summary", "kda_step"
NORMS = "gated_rms_norm", "norm_rope"
MHC = "mhc_pre", "mhc_post"


def in_two_rows(name):
    return lambda size: {"batch": 2, name: size}


# The table of limits in docs/operators.md.
LIMITS = {
    **limit(["sparse_attention", "index_topk", "quantize_fp8", "kda"], 2**30, "tokens", LENGTH),
    **limit(OF_KEYS, 2**30, "keys", LENGTH),
    **limit(["sparse_attention", "attention_target", "indexer_loss"], 2**30, "slots", LENGTH),
    **limit(["index_topk"], 2**30, "topk", f"topk must be from 0 to {2**30}"),
    **limit(OF_KEYS, 2**30 - 1, in_two_rows("keys"), r"keys must number fewer than 2\^31"),
    **limit(
        ["index_topk", "index_statistics"],
        2**15 - 1,
        lambda size: {"tokens": 2**16, "heads": size},
        r"q must have fewer than 2\^31 heads",
    ),
    **limit(["sparse_attention", "attention_target"], 2**16, "latent", WIDTH),
    **limit(["sparse_attention"], 2**16, lambda size: {"rope": size, "separate_rope": True}, WIDTH),
    **limit(["index_topk", "indexer_loss", "dense_loss"], 2**16, "width", f"q must {WIDTH}"),
    **limit(["quantize_fp8"], 2**16, "width", f"x must {WIDTH}"),
    **limit(["attention_statistics"], 2**16, lambda size: {"widths": (size, 0)}, WIDTH),
    **limit(["sink_attention"], 2**16, "sinks", "the number of sinks must be from 0 to 65536"),
    **limit(["sink_attention"], 2**17, "out_width", "sink_values must be from 1 to 131072"),
    **limit(OF_KDA, 256, lambda size: {"widths": (size, 1)}, "key width must be from 1 to 256"),
    **limit(OF_KDA, 2**16, lambda size: {"widths": (1, size)}, f"value width must {WIDTH}"),
    **limit(
        ["kda", "kda_summary"],
        2**15 - 1,
        lambda size: {"tokens": 2**16, "heads": 1, "group": size},
        r"must have fewer than 2\^31 heads",
    ),
    **limit(["causal_conv"], 16, "width", "the width of weight must be from 1 to 16"),
    **limit(["causal_conv"], 2**24, "channels", f"the channels of x must be from 0 to {2**24}"),
    **limit(["compress_kv"], 1024, "ratio", "ratio must be from 1 to 1024"),
    **limit(["compress_kv"], 2**17, "channels", f"the channels of x must be from 1 to {2**17}"),
    **limit(["compress_kv"], 2**29, in_two_rows("num_keys"), f"be from 0 to {2**30}"),
    **limit(NORMS, 2**16, "width", WIDTH),
    **limit(
        ["causal_conv", "compress_kv", *NORMS, "mhc_pre"],
        2**29,
        in_two_rows("tokens"),
        f"be from 0 to {2**30}",
    ),
    **limit(NORMS, 2**15, lambda size: {"tokens": 2**15, "heads": size}, f"be from 0 to {2**30}"),
    **limit(MHC, 256, "streams", "the number of streams must be from 1 to 256"),
    **limit(
        ["mhc_post"], 2**29, lambda size: {"streams": 2, "width": size}, f"be from 1 to {2**29}"
    ),
    **limit(["mhc_pre"], 2**16, "iterations", "iterations must be from 1 to 65536"),
}


@named(LIMITS)
def test_a_limit_is_accepted_and_the_next_size_refused(case, monkeypatch):
    name, largest, vary, message = case
    monkeypatch.setattr(_backends, "_workspace", lambda *_: torch.empty(0))

    def plan(size):
        inputs = hollow_inputs(OPERATORS[name], "cpu", **SMALLEST[name] | vary(size))
        OPERATORS[name].forward(tercet, inputs)

    try:
        plan(largest)
    except RuntimeError as error:
        if "can't allocate memory" in str(error):
            pytest.skip("needs 12 GiB of address space that the system may overcommit")
        raise
    with pytest.raises(ValueError, match=message):
        plan(largest + 1)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("gpu_backend", ["sm90"], indirect=True)
def test_the_limit_of_kda_on_sm90(gpu_backend, monkeypatch):
    monkeypatch.setattr(_backends, "_workspace", lambda *_: torch.empty(0))
    sizes = {"heads": 2**10, "group": 1, "offsets": [0], "states": False}
    inputs = hollow_inputs(OPERATORS["kda"], gpu_backend.device, 1, **sizes)

    def plan(documents):
        offsets = torch.zeros(documents + 1, dtype=torch.int32, device=gpu_backend.device)
        OPERATORS["kda"].forward(gpu_backend, inputs | {"offsets": offsets})

    plan(2**19 - 1)
    with pytest.raises(ValueError, match=r"sm90 must have under 2\^29 heads"):
        plan(2**19)


@named(
    {
        "width": (2**16, lambda size: (1, 1, size), f"teacher.q must {WIDTH}"),
        "heads": (
            2**15 - 1,
            lambda size: (2**16, size, 1),
            r"teacher.q must have fewer than 2\^31",
        ),
    }
)
def test_the_limits_of_a_dense_teacher(case):
    largest, shape, message = case

    def plan(size):
        tokens, heads, width = shape(size)
        keys, lse = torch.empty(1, width), torch.empty(heads).expand(tokens, heads)
        teacher = tercet.Teacher(keys.expand(tokens, heads, width), keys, lse)
        q = torch.empty(tokens, 1, 1)
        tercet.explain(tercet.indexer_loss, q, q[0], q[..., 0], teacher)

    plan(largest)
    with pytest.raises(ValueError, match=message):
        plan(largest + 1)


def test_the_widest_sink_values_have_a_backward_pass():
    operator = OPERATORS["sink_attention"]
    sizes = SMALLEST["sink_attention"] | {"sinks": 1, "out_width": 2**17}
    assert "d_sink_values" in operator.run(tercet, hollow_inputs(operator, "cpu", **sizes))


def test_the_limit_of_elements():
    def plan(blocks):
        q, table = torch.empty(1, 1, 2**16), torch.empty(1, dtype=torch.int32)
        tercet.index_topk(q, q.expand(blocks, 2**16, -1), q[..., 0], 1, block_table=table)

    plan(2**16)
    with pytest.raises(ValueError, match=r"k must have at most 2\^48 elements"):
        plan(2**16 + 1)


def test_the_limit_of_paged_keys():
    def plan(pages):
        q, pool = torch.empty(1, 1, 1), torch.empty(1, 2**15, 1)
        table = torch.empty(pages, dtype=torch.int32)
        tercet.index_topk(q, pool, q[0], 1, block_table=table)

    plan(2**15)
    with pytest.raises(ValueError, match=f"the number of paged keys must be from 0 to {2**30}"):
        plan(2**15 + 1)


def test_the_limit_of_a_masks_batch():
    KeyRanges.from_lengths([0, 0], 2**29)
    with pytest.raises(ValueError, match=f"the number of queries must be from 0 to {2**30}"):
        KeyRanges.from_lengths([0, 0], 2**29 + 1)


@pytest.mark.parametrize("name", ["num_queries", "num_keys", "window", "lookahead", "ratio"])
@pytest.mark.parametrize("beyond", [2**30 + 1, 2**70])
def test_the_limits_of_a_mask(name, beyond):
    KeyRanges.from_lengths(None, **{"num_queries": 1, name: 2**30})
    with pytest.raises(ValueError, match=f"key_ranges: {name} must be .* {2**30}, got {beyond}"):
        KeyRanges.from_lengths(None, **{"num_queries": 1, name: beyond})
