"""hyper-parallel's dense warm-up, against a float64 definition that takes a document at a time."""

import itertools
import re

import pytest
import torch

import tercet
from support.compare import assert_accurate, assert_identical
from support.inputs import int32, named
from tercet.compat import hyper_parallel as hp

SCALE = 0.11

# Documents with fewer, as many, no and more queries than keys. TND then has two rows of padding.
LENGTHS = {"BSND": ([37, 37], [45, 45]), "TND": ([5, 40, 0, 9], [30, 40, 3, 4])}


def make_inputs(layout, dtype, *, key_heads=4, rope=64, weights_dtype=torch.float32):
    q_lengths, k_lengths = LENGTHS[layout]
    packed = layout == "TND"
    queries = (sum(q_lengths) + 2,) if packed else (2, q_lengths[0])
    keys = (sum(k_lengths) + 2,) if packed else (2, k_lengths[0])

    def normal(*shape):
        return ((torch.randn(shape) * 64).round() / 64).to(dtype)

    return {
        "query": normal(*queries, 4, 128),
        "key": normal(*keys, key_heads, 128),
        "query_index": normal(*queries, 8, 128),
        "key_index": normal(*keys, 1, 128),
        "weights": (torch.randn(*queries, 8) / 20).to(weights_dtype),
        "query_rope": normal(*queries, 4, rope) if rope else None,
        "key_rope": normal(*keys, key_heads, rope) if rope else None,
    }


def lengths_of(layout):
    q_ends, k_ends = (list(itertools.accumulate(lengths)) for lengths in LENGTHS[layout])
    return {"actual_seq_qlen": q_ends, "actual_seq_klen": k_ends, "layout": layout}


def definition(inputs, layout, index_sum_factor=1.0):
    """The statistics and results, with the gradients written out as formulas."""
    shape = inputs["weights"].shape[:-1]
    x = {n: t.double().flatten(0, len(shape) - 1) for n, t in inputs.items() if t is not None}
    q, k = x["query"], x["key"]
    if "query_rope" in x:
        q, k = torch.cat([q, x["query_rope"]], dim=-1), torch.cat([k, x["key_rope"]], dim=-1)
    key_heads = k.shape[1]
    k = k.repeat_interleave(4 // key_heads, dim=1)
    qi, ki, w = x["query_index"], x["key_index"][:, 0], x["weights"]
    top, total, index_top, index_total = (q.new_zeros(len(q), n) for n in (4, 4, 1, 1))
    d_qi, d_ki, d_w, loss = *map(torch.zeros_like, (qi, ki, w)), q.new_zeros(1)

    first_query = first_key = 0
    for queries, keys in zip(*LENGTHS[layout], strict=True):
        for i in range(max(queries - keys, 0), queries):
            t, seen = first_query + i, slice(first_key, first_key + i + keys - queries + 1)
            s = SCALE * torch.einsum("hd,jhd->hj", q[t], k[seen])
            top[t] = s.amax(dim=1)
            total[t] = (s - top[t, :, None]).exp().sum(dim=1)
            p = s.softmax(dim=1).mean(dim=0)
            a = qi[t] @ ki[seen].T
            scores = w[t] @ a.relu()
            index_top[t] = scores.max()
            index_total[t] = (scores - index_top[t]).exp().sum()
            y = scores.softmax(dim=0) / index_sum_factor
            loss += (p * (p.log() - y.log())).sum()
            da = (y - p) * w[t, :, None] * (a > 0)
            d_w[t], d_qi[t] = a.relu() @ (y - p), da @ ki[seen]
            d_ki[seen] += da.T @ qi[t]
        first_query, first_key = first_query + queries, first_key + keys

    def by_key_head(statistic, heads):
        return statistic.reshape(*shape, heads, -1).transpose(-3, -2).contiguous()

    statistics = {
        "softmax_max": by_key_head(top, key_heads),
        "softmax_sum": by_key_head(total, key_heads),
        "softmax_max_index": by_key_head(index_top, 1).squeeze(-1),
        "softmax_sum_index": by_key_head(index_total, 1).squeeze(-1) * index_sum_factor,
    }
    gradients = {"query_index": d_qi, "key_index": d_ki, "weights": d_w}
    results = {f"d_{name}": d.reshape(inputs[name].shape) for name, d in gradients.items()}
    return statistics, results | {"loss": loss}


def arguments(inputs, statistics, layout, device="cpu"):
    tensors = inputs | {name: x.float() for name, x in statistics.items()}
    on_device = {name: x if x is None else x.to(device) for name, x in tensors.items()}
    return on_device | {"scale_value": SCALE} | lengths_of(layout)


@pytest.mark.parametrize("layout", ["BSND", "TND"])
@named(
    {
        "the models' widths": {"dtype": torch.bfloat16},
        "fp16 weights, no RoPE": {
            "dtype": torch.float16,
            "weights_dtype": torch.float16,
            "rope": 0,
        },
        "fp32, grouped": {"dtype": torch.float32, "key_heads": 2},
        "one key head": {"dtype": torch.bfloat16, "key_heads": 1},
    }
)
@pytest.mark.filterwarnings("ignore::tercet.BackendWarning")
def test_matches_the_definition(device, layout, case):
    inputs = make_inputs(layout, **case)
    statistics, expected = definition(inputs, layout)
    args = arguments(inputs, statistics, layout, device)
    leaves = [args[name].requires_grad_() for name in ("query_index", "key_index", "weights")]
    with tercet.record_backends() as plans:
        index = hp.npu_dense_lightning_indexer_softmax_lse(*leaves, **lengths_of(layout))
        found = dict(zip(("softmax_max_index", "softmax_sum_index"), index, strict=True))
        *gradients, loss = hp.npu_dense_lightning_indexer_grad_kl_loss(**args | found)
    assert_accurate(found, {name: statistics[name] for name in found}, torch.float32)
    assert_accurate(dict(zip(expected, (*gradients, loss), strict=True)), expected, case["dtype"])
    assert [x.dtype for x in (*gradients, loss)] == [x.dtype for x in leaves] + [torch.float32]
    assert not any(x.requires_grad for x in (*index, *gradients))

    for result in (*gradients, loss):
        result *= 0.25
    loss.backward()
    through_autograd = {name: 4 * x.grad for name, x in zip(expected, leaves, strict=False)}
    assert_accurate(through_autograd | {"loss": 4 * loss}, expected, case["dtype"])
    if device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        taken = {plan.backend for plan in plans if plan.operator != "key_ranges"}
        assert taken == {"cuda" if case["dtype"] == torch.float32 else "sm90"}


def test_the_student_comes_from_the_given_statistics(device):
    inputs = make_inputs("TND", torch.bfloat16)
    statistics, expected = definition(inputs, "TND", index_sum_factor=2)
    args = arguments(inputs, statistics, "TND", device)
    results = hp.npu_dense_lightning_indexer_grad_kl_loss(**args)
    assert_accurate(dict(zip(expected, results, strict=True)), expected)


def test_the_classes_take_every_argument_by_position():
    inputs = make_inputs("TND", torch.bfloat16)
    statistics, _ = definition(inputs, "TND")
    x = arguments(inputs, statistics, "TND")
    indexer = x["query_index"], x["key_index"], x["weights"]
    rest = int32([0, *x["actual_seq_qlen"]]), int32([0, *x["actual_seq_klen"]]), "TND", 3, 5, 0
    loss_args = x["query"], x["key"], *indexer, *(x[name] for name in statistics), SCALE
    for cls, positional, keywords in (
        (
            hp.NpuDenseLightningIndexerSoftmaxLseDFunction,
            indexer,
            dict(zip(("query_index", "key_index", "weights"), indexer, strict=True)),
        ),
        (
            hp.NpuDenseLightningIndexerGradKlLossDFunction,
            (*loss_args, x["query_rope"], x["key_rope"]),
            x,
        ),
    ):
        expected = getattr(hp, cls._op_name)(**keywords | lengths_of("TND"))
        assert_identical(dict(enumerate(cls.apply(*positional, *rest))), dict(enumerate(expected)))


@named(
    {
        "mode": ({"sparse_mode": 0}, "sparse_mode must be 3, got 0"),
        "layout": ({"layout": "SBND"}, "layout must be 'BSND' or 'TND', got 'SBND'"),
        "lengths": ({"actual_seq_klen": None}, "actual_seq_klen must be given, got None"),
        "RoPE": ({"key_rope": None}, "query_rope and key_rope must come together"),
        "statistic": (
            {"softmax_max_index": torch.zeros(56)},
            "softmax_max_index must be [1, 56], got [56]",
        ),
    }
)
def test_errors(case):
    inputs = make_inputs("TND", torch.bfloat16)
    args = arguments(inputs, definition(inputs, "TND")[0], "TND")
    with pytest.raises(ValueError, match=re.escape(f"grad_kl_loss: {case[1]}")):
        hp.npu_dense_lightning_indexer_grad_kl_loss(**args | case[0])
