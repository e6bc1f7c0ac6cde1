"""Bad arguments raise an error that names the operator, the argument, the need and the value."""

import inspect
import re
from types import SimpleNamespace

import pytest
import torch

import tercet
from support.compare import assert_zero
from support.inputs import attention_inputs, indexer_inputs, int32, loss_inputs
from support.operators import every_operator
from tercet import KeyRanges, KeySet, Teacher, _backends


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def floats(*shape):
    return torch.zeros(shape)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


# Valid arguments: 3 queries of 2 heads, 5 keys of width 8, and lists of 4.
Q, K, INDICES = zeros(3, 2, 8), zeros(5, 8), ints(3, 4)
INDEXER = {"q": Q, "k": K, "weights": floats(3, 2)}
CALLS = {
    "key_ranges": (KeyRanges.from_offsets, {"offsets": [0, 3], "num_queries": 3}),
    "index_topk": (tercet.index_topk, INDEXER | {"topk": 4}),
    "sparse_attention": (tercet.sparse_attention, {"q": Q, "kv": K, "indices": INDICES}),
    "attention_target": (
        tercet.attention_target,
        {"teacher": Teacher(Q, K, floats(3, 2)), "indices": INDICES},
    ),
    "indexer_loss": (tercet.indexer_loss, INDEXER | {"target": floats(3, 4), "indices": INDICES}),
}

# For each operator: its message, and the arguments that earn it.
MISTAKES = {
    "key_ranges": {
        "num_queries must be from 0 to 1073741824, got -1": {"num_queries": -1},
        "window must be from 1 to 1073741824, got 0": {"window": 0},
        "ratio must be from 1 to 1073741824, got 0": {"ratio": 0},
        "window must come with a causal mask, got a full one": {"window": 2, "causal": False},
        "offsets must be int32 or int64 [documents + 1], got float32 [2]": {"offsets": [0.0, 3.0]},
        "offsets must be int32 or int64 [documents + 1], got int32 [0]": {"offsets": ints(0)},
        "offsets must be a tensor or a list of integers, got [0, None]": {"offsets": [0, None]},
        "num_queries must be an integer, got float": {"num_queries": 3.0},
        "key_offsets must be int32 [2], got int32 [3]": {"key_offsets": [0, 1, 3]},
    },
    "index_topk": {
        "q must be a tensor, got list": {"q": []},
        "q must have 3 dimensions (packed) or 4 (batched), got [3, 8]": {"q": zeros(3, 8)},
        "k must be bfloat16 [5, 8], got float32 [5, 8]": {"k": floats(5, 8)},
        "k must be bfloat16 [5, 8], got bfloat16 [5, 7]": {"k": zeros(5, 7)},
        "k must be bfloat16 [5, 8], got bfloat16 [1, 5, 8]": {"k": zeros(1, 5, 8)},
        "weights must be float32 [3, 2], got float32 [2, 3]": {"weights": floats(2, 3)},
        "topk must be from 0 to 1073741824, got -1": {"topk": -1},
        "topk must be from 0 to 1073741824, got 1073741825": {"topk": 2**30 + 1},
        "topk must be an integer, got NoneType": {"topk": None},
        "order must be 'index' or 'score', got 'best'": {"order": "best"},
        "ranges must be a KeyRanges, got tuple": {"ranges": (0, 5)},
        "ranges.start must be a tensor, got int": {"ranges": KeyRanges(0, ints(3))},
        "ranges.end must be int32 [3], got int32 [4]": {"ranges": KeyRanges(ints(3), ints(4))},
        "backend must be None, 'sm90', 'cuda' or 'cpu', got 'tpu'": {"backend": "tpu"},
        "backend must be cpu for tensors on the CPU, got sm90": {"backend": "sm90"},
    },
    "sparse_attention": {
        "q must be bfloat16, float16 or float32, [T, H, D] or [B, T, H, D], "
        "got float64 [3, 2, 8]": {"q": Q.double()},
        "q must have a size from 1 to 2^30 in dimension 1, got bfloat16 [3, 0, 8]": {"q": Q[:, :0]},
        "q must be at most 65536 wide, got bfloat16 [1, 1, 65537]": {"q": zeros(1, 1, 65537)},
        "kv must be bfloat16 [5, 8], got float16 [5, 8]": {"kv": K.half()},
        "indices must be int32 [3, 4], got int64 [3, 4]": {"indices": INDICES.long()},
        "indices must be int32 [3, 4], got int32 [2, 4]": {"indices": ints(2, 4)},
        "value_dim must be from 1 to 8, got 9": {"value_dim": 9},
        "value_dim must be the width of q, 8, when q_rope is given, got 4": {
            "value_dim": 4,
            "q_rope": zeros(3, 2, 2),
            "k_rope": zeros(5, 2),
        },
        "k_rope must be bfloat16 [5, 2], got nothing": {"q_rope": zeros(3, 2, 2)},
        "k_rope must be absent when q_rope is, got bfloat16 [5, 2]": {"k_rope": zeros(5, 2)},
        "q_rope must be a tensor, got int": {"q_rope": 64},
        "sinks must be a tensor, got list": {"sinks": [0.0, 0.0]},
        "sinks must be float32 [2], got float32 [3]": {"sinks": floats(3)},
        "scale must be a number, got str": {"scale": "0.1"},
        "tensors must be on one device, got cpu and meta": {"kv": K.to("meta")},
        "scale must be finite, got inf": {"scale": torch.inf},
        "extra_keys must be a KeySet, got Tensor": {"extra_keys": K},
        "extra_keys.kv must be bfloat16 [4, 8], got bfloat16 [4, 6]": {
            "extra_keys": KeySet(zeros(4, 6))
        },
    },
    "attention_target": {
        "teacher must be a Teacher, got Tensor": {"teacher": Q},
        "lse must be float32 [3, 2], got float32 [2, 3]": {"teacher": Teacher(Q, K, floats(2, 3))},
        "teacher.lse must be a tensor, got NoneType": {"teacher": Teacher(Q, K, None)},
        "teacher.kv must be a tensor, got NoneType": {"teacher": Teacher(Q, None, floats(3, 2))},
        "indices must be a tensor, got NoneType": {"indices": None},
    },
    "indexer_loss": {
        "target must be float32 [3, 4], got float32 [3, 5]": {"target": floats(3, 5)},
        "reduction must be 'mean', 'sum' or 'none', got 'max'": {"reduction": "max"},
        "a divisor needs reduction 'mean', got 'sum'": {"reduction": "sum", "divisor": 2},
        "divisor must be positive, got 0": {"divisor": 0},
        "divisor must be a scalar, got [2]": {"divisor": floats(2)},
    },
}


@pytest.mark.parametrize(
    ("operator", "message"), [(op, message) for op in MISTAKES for message in MISTAKES[op]]
)
def test_messages(operator, message):
    function, valid = CALLS[operator]
    function(**valid)
    error = (
        TypeError
        if re.search(r"must be an? (tensor|integer|number|[A-Z])", message)
        else ValueError
    )
    with pytest.raises(error) as raised:
        function(**valid | MISTAKES[operator][message])
    assert str(raised.value) == f"{operator}: {message}"


@every_operator
def test_any_argument_of_the_wrong_kind_is_named(operator):
    function, calls = getattr(tercet, operator.function), []

    def spy(*args, **kwargs):
        calls.append(inspect.signature(function).bind(*args, **kwargs).arguments)
        return function(*args, **kwargs)

    ops = SimpleNamespace(**vars(tercet) | {operator.function: spy})
    operator.forward(ops, operator.make("cpu", 9))
    only_tested_for_truth = {"keep_residual", "recompute", "inplace", "return_kl"}
    for name in inspect.signature(function).parameters.keys() - only_tested_for_truth:
        with pytest.raises((TypeError, ValueError), match=rf"^\w+: .*{name}"):
            function(**calls[0] | {name: object()})


@pytest.mark.parametrize(
    ("last_list", "lse_type"), [([5], torch.float32), ([0], torch.float16)], ids=["value", "type"]
)
def test_a_refused_call_writes_nothing(device, monkeypatch, last_list, lse_type):
    monkeypatch.setenv("TERCET_CHECK", "1")
    q, kv = (torch.ones(shape, device=device) for shape in [(3, 2, 8), (5, 8)])
    out, lse = torch.zeros_like(q), torch.zeros(3, 2, dtype=lse_type, device=device)
    keys = kv, None, int32([[0], [1], last_list], device), None, None
    fields = q, None, *keys, *[None] * 6, 1.0, out, lse, None, None
    with pytest.raises(ValueError, match=r"sparse_attention: (indices|lse) must be"):
        _backends.launch("sparse_attention", device.type, q.device, *fields)
    assert_zero(out=out, lse=lse)


@pytest.mark.gpu
def test_tensors_must_share_a_device():
    inputs = attention_inputs("cuda")
    del inputs["d_out"]
    with pytest.raises(ValueError, match="sparse_attention: indices must be on cuda:0, got cpu"):
        tercet.sparse_attention(**inputs | {"indices": inputs["indices"].cpu()})
    inputs = indexer_inputs("cuda")
    with pytest.raises(ValueError, match=r"index_topk: ranges\.start must be on cuda:0, got cpu"):
        tercet.index_topk(**inputs | {"ranges": inputs["ranges"].to("cpu")}, topk=4)


@pytest.mark.gpu
def test_gpu_tensors_cannot_take_the_host_backend():
    inputs = loss_inputs("cuda")
    del inputs["d_loss"]
    with pytest.raises(ValueError, match="backend must be sm90 or cuda for GPU tensors, got cpu"):
        tercet.indexer_loss(**inputs, backend="cpu")
