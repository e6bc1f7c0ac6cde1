"""hyper-parallel's and MindSpeed's indexer entry points, against their definitions in float64."""

import inspect
from contextlib import contextmanager

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tercet
from support.ascend_indexer import SCALE, Documents, draw, true_loss, true_teacher, true_topk
from support.backends import deterministic
from support.compare import assert_accurate, assert_identical
from support.inputs import int32, named
from tercet.compat import hyper_parallel as hp
from tercet.compat import mindspeed

INDEXER = "qi", "ki", "w"
UPSTREAM = 0.25
layouts = pytest.mark.parametrize("layout", ["BSND", "TND"])
MASKS = {
    "full": {"mode": 0},
    "causal": {},
    "compressed": {"ratio": 4},
    "residuals": {"ratio": 4, "with_residuals": True},
}

# The entry points are left to choose, and the fixture holds them to the backend named here.
every_type = pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        *(("cpu", dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)),
        pytest.param("sm90", torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param("sm90", torch.float16, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float32, marks=pytest.mark.gpu),
    ],
    indirect=["backend"],
    ids=str,
)
pytestmark = pytest.mark.filterwarnings("ignore:.*got float32:tercet.BackendWarning")


@pytest.fixture
def where(backend):
    return backend.device


def placed(documents, x, device):
    tensors = {name: t if t is None else documents.shaped(t, device) for name, t in x.items()}
    return tensors | {name: tensors[name].detach().requires_grad_() for name in INDEXER}


def bounds(documents, device):
    return documents.offsets(0, device), documents.offsets(1, device)


def per_document(values, device):
    return None if values is None else int32(values, device)


def statistics(documents, top, total, device):
    return [documents.shaped(tensor, device).unsqueeze(-3) for tensor in (top, total)]


def by_name(documents, gradients):
    return {f"d_{n}": documents.flat(g) for n, g in zip(INDEXER, gradients, strict=True)}


def gradients_of(documents, result, x):
    leaves = [x[name] for name in INDEXER]
    return by_name(
        documents, torch.autograd.grad(result, leaves, torch.full_like(result, UPSTREAM))
    )


def times(gradients, factor):
    return {name: factor * gradient for name, gradient in gradients.items()}


def lightning_indexer(documents, x, device, **changes):
    q_offsets, k_offsets = bounds(documents, device)
    options = {
        "key": x["ki"],
        "cu_seq_lens_q": q_offsets,
        "cu_seq_lens_k": k_offsets,
        "cmp_residual_k": per_document(documents.residuals, device),
        "layout": documents.layout,
        "sparse_mode": documents.mode,
        "cmp_ratio": documents.ratio,
        "return_value": True,
    }
    return hp.npu_lightning_indexer(x["qi"], weights=x["w"], sparse_count=6, **options | changes)


def grad_kl_loss(
    documents, x, stats, device, function=hp.npu_sparse_lightning_indexer_grad_kl_loss
):
    tensors = (x[name] for name in ("q", "k", *INDEXER, "indices"))
    q_lengths, k_lengths = (offsets[1:] for offsets in bounds(documents, device))
    options = x["q_rope"], x["k_rope"], q_lengths, k_lengths.tolist(), documents.layout
    return function(*tensors, *stats, SCALE, *options, documents.mode, 7, 7)


def kl_loss_grad(documents, x, device):
    function = hp.npu_sparse_lightning_indexer_kl_loss_grad
    tensors = (x[name] for name in (*INDEXER, "indices", "p"))
    used = documents.used if documents.trimmed else (None, None)
    counts = (per_document(values, device) for values in (*used, documents.residuals))
    options = documents.layout, documents.mode, documents.ratio
    return function(*tensors, *bounds(documents, device), *counts, *options)


@layouts
@named(MASKS)
@every_type
def test_lightning_indexer(where, dtype, layout, case):
    documents = Documents(layout, **case)
    x = draw(documents, dtype)
    indices, values = lightning_indexer(documents, placed(documents, x, where), where)
    assert (indices.dtype, values.dtype, values.requires_grad) == (
        torch.int32,
        torch.float32,
        False,
    )
    found = {"indices": documents.flat(indices), "values": documents.flat(values)}
    assert_identical(found, true_topk(documents, x, 6))


@layouts
@named(MASKS)
@every_type
def test_lightning_indexer_over_pages(where, dtype, layout, case):
    documents = Documents(layout, **case)
    x, counts = draw(documents, dtype), documents.counts[1]
    pool, free = torch.full((12, 5, 1, 128), torch.nan, dtype=dtype), torch.randperm(12).tolist()
    table = torch.full((len(counts), 4), -1, dtype=torch.int32)
    for b, keys in enumerate(x["ki"][: sum(counts)].split(counts)):
        for page, first in enumerate(range(0, len(keys), 5)):
            table[b, page], rows = free.pop(), keys[first : first + 5]
            pool[table[b, page], : len(rows)] = rows
    pages = {"key": pool.to(where), "block_table": table.to(where), "return_value": False}
    indices, values = lightning_indexer(documents, placed(documents, x, where), where, **pages)
    assert (values.shape, values.dtype) == ((0,), torch.float32)
    assert documents.flat(indices).tolist() == true_topk(documents, x, 6)["indices"].tolist()


@every_type
def test_dsa_indexer_and_its_loss(where, dtype):
    documents = Documents("TND")
    flat = draw(documents, dtype)
    x, batched = placed(documents, flat, where), placed(Documents("BSND"), flat, where)
    lengths = [offsets[1:] for offsets in bounds(documents, where)]
    inputs = [batched[name] for name in INDEXER]
    indices, *flattened = hp.dsa_indexer(*inputs, *lengths, 8, backend="omni")
    assert indices.tolist() == true_topk(documents, flat, 8)["indices"].tolist()
    assert [t.data_ptr() for t in flattened] == [t.data_ptr() for t in inputs]

    flat["indices"] = indices.cpu()
    top, total, p = true_teacher(documents, flat)
    teacher = x["q"], x["k"], indices, *statistics(documents, top, total, where)
    loss = hp.dsa_kl_loss(*flattened, *teacher, x["q_rope"], x["k_rope"], *lengths, SCALE, 3.0)
    expected, _, gradients = true_loss(documents, flat, p)
    assert_accurate(
        {"loss": loss} | gradients_of(Documents("BSND"), loss, batched),
        {"loss": expected * 3 / 18} | times(gradients, UPSTREAM * 3 / 18),
        dtype,
    )


@layouts
@pytest.mark.parametrize(("mode", "rope"), [(3, True), (3, False), (0, True)])
@every_type
def test_grad_kl_loss(where, dtype, layout, mode, rope):
    documents = Documents(layout, mode)
    flat = draw(documents, dtype, rope)
    top, total, p = true_teacher(documents, flat, extra_mass=0.5)
    x = placed(documents, flat, where)
    *given, loss = grad_kl_loss(documents, x, statistics(documents, top, total, where), where)
    assert [(g.dtype, g.requires_grad) for g in given] == [(dtype, False)] * 3
    assert loss.dtype == torch.float32

    expected, _, gradients = true_loss(documents, flat, p)
    found = by_name(documents, given) | {"loss": loss}
    assert_accurate(found, gradients | {"loss": expected[None]}, dtype)
    loss *= 3
    assert_accurate(gradients_of(documents, loss, x), times(gradients, 3 * UPSTREAM), dtype)


@layouts
@named(MASKS | {"used": {"trimmed": True}, "all": MASKS["residuals"] | {"trimmed": True}})
@every_type
def test_kl_loss_grad(where, dtype, layout, case):
    documents = Documents(layout, **case)
    flat = draw(documents, dtype)
    flat["p"][4] *= 0  # the softmax does not follow from the gradient here
    x = placed(documents, flat | {"w": flat["w"].float()}, where)
    *given, y = kl_loss_grad(documents, x, where)
    assert [tensor.dtype for tensor in (*given, y)] == [dtype, dtype, torch.float32, torch.float32]
    _, true_y, gradients = true_loss(documents, flat, flat["p"])
    found = by_name(documents, given)
    assert_accurate(found | {"y": documents.flat(y)}, gradients | {"y": true_y}, dtype)
    assert_identical(gradients_of(documents, y, x), found)


@pytest.mark.parametrize("result", range(4))
def test_kl_loss_grad_gives_its_gradients_through_any_result_and_keeps_them(result):
    documents = Documents("BSND")
    x = placed(documents, draw(documents, torch.float32), "cpu")
    results = kl_loss_grad(documents, x, "cpu")
    expected = times(by_name(documents, results[:3]), 2)
    for _ in range(2):
        results[result].backward(torch.zeros_like(results[result]), retain_graph=True)
    assert_identical(by_name(documents, [x[name].grad for name in INDEXER]), expected)
    assert_identical(times(by_name(documents, results[:3]), 2), expected)


def test_a_loss_scale_beyond_fp16_is_applied_in_fp32(device):
    documents = Documents("BSND")
    flat = draw(documents, torch.float16)
    top, total, p = true_teacher(documents, flat, extra_mass=300)
    x = placed(documents, flat, device)
    *_, loss = grad_kl_loss(documents, x, statistics(documents, top, total, device), device)
    expected = times(true_loss(documents, flat, p)[2], 2**17)
    assert_accurate(gradients_of(documents, loss * 2**17 / UPSTREAM, x), expected, torch.float16)


@pytest.mark.parametrize(
    ("ratio", "given", "rope"),
    [(1, True, True), (1, False, True), (4, True, False), (4, False, False)],
)
@every_type
def test_mindspeed(where, dtype, ratio, given, rope):
    documents = Documents("BSND", ratio=ratio)
    flat = draw(documents, dtype, rope)
    top, total, p = true_teacher(documents, flat, extra_mass=0.5 if given else 0)
    expected, _, gradients = true_loss(documents, flat, p)
    stats = statistics(documents, top, total, where) if given else (None, None)
    x = placed(documents, flat, where)

    s = {name: t if t is None else t.transpose(0, 1).contiguous() for name, t in x.items()}
    tensors = s["q"], s["k"] if rope else s["k"][:, :, 0], s["qi"], s["ki"], s["w"]
    options = {"query_rope": s["q_rope"], "key_rope": s["k_rope"], "cmp_ratio": ratio}
    mean = mindspeed.npu_sparse_lightning_indexer_grad_kl_loss(
        *tensors, x["indices"][:, :, 0], *stats, SCALE, **options
    )
    mean *= 3
    assert_accurate(
        {"loss": mean} | gradients_of(documents, mean, x),
        {"loss": expected * 3 / 18} | times(gradients, UPSTREAM * 3 / 18),
        dtype,
    )

    tensors = (x[name] for name in ("q", "k", *INDEXER, "indices"))
    options = x["q_rope"], x["k_rope"], None, None, "BSND", 3, 7, 7, ratio
    total = mindspeed.SparseLIGradKlLoss.apply(*tensors, *stats, SCALE, *options)
    total *= 2
    assert_accurate(
        {"loss": total} | gradients_of(documents, total, x),
        {"loss": 2 * expected} | times(gradients, 2 * UPSTREAM),
        dtype,
    )


@pytest.mark.parametrize(
    "wrapper",
    [
        hp.NpuLightningIndexerDFunction,
        hp.NpuSparseLightningIndexerGradKlLossDFunction,
        hp.NpuSparseLightningIndexerKlLossGradDFunction,
    ],
)
def test_a_class_applies_its_function_by_position(wrapper):
    assert wrapper.apply is getattr(hp, wrapper._op_name)
    kinds = {parameter.kind for parameter in inspect.signature(wrapper.apply).parameters.values()}
    assert kinds == {inspect.Parameter.POSITIONAL_OR_KEYWORD}


def packed_step(device):
    """Inputs, and a function of them that calls each of hyper-parallel's ``npu_*`` forms."""
    documents = Documents("TND")
    flat = draw(documents, torch.bfloat16)
    stats = statistics(documents, *true_teacher(documents, flat)[:2], device)
    x, (q_offsets, k_offsets) = placed(documents, flat, device), bounds(documents, device)
    attention = SCALE, x["q_rope"], x["k_rope"], q_offsets[1:], k_offsets[1:], "TND"

    def step(qi, ki, w):
        picks, _ = hp.npu_lightning_indexer(qi, ki, w, 8, q_offsets, k_offsets, layout="TND")
        *_, y = hp.npu_sparse_lightning_indexer_kl_loss_grad(
            qi, ki, w, picks, torch.ones_like(x["p"]), q_offsets, k_offsets, layout="TND"
        )
        *_, loss = hp.npu_sparse_lightning_indexer_grad_kl_loss(
            x["q"], x["k"], qi, ki, w, x["indices"], *stats, *attention
        )
        return loss + y.square().sum()

    def run(function):
        with deterministic():
            loss = function(*(x[name] for name in INDEXER))
            return {"loss": loss} | gradients_of(documents, loss, x)

    return step, run


@named(
    {
        "compiled": lambda f: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager"),
        "checkpointed": lambda f: lambda *x: checkpoint(f, *x, use_reentrant=False),
    }
)
def test_inside_a_training_loop(device, case):
    step, run = packed_step(device)
    assert_identical(run(case(step)), run(step))


@contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_nothing_synchronises():
    documents = Documents("TND")
    x = placed(documents, draw(documents, torch.bfloat16), "cuda")
    stats, lengths = torch.ones(2, 1, 18, 4, device="cuda"), ([5, 5, 12, 16], [9, 9, 12, 22])
    leaves = [x[name] for name in INDEXER]
    with no_sync(), tercet.record_backends() as plans:
        picks, *_ = hp.dsa_indexer(*(leaf[None] for leaf in leaves), *lengths, 8)
        *_, loss = hp.npu_sparse_lightning_indexer_grad_kl_loss(
            x["q"], x["k"], *leaves, picks, *stats, SCALE, None, None, *lengths, "TND"
        )
        loss.backward()
    assert "indexer_loss_backward" in {plan.operator for plan in plans}


def test_autocast_keeps_the_gradients_in_their_inputs_type(device):
    documents = Documents("BSND")
    flat = draw(documents, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        *given, _ = kl_loss_grad(documents, placed(documents, flat, device), device)
    assert [gradient.dtype for gradient in given] == [torch.float32] * 3
    assert_accurate(by_name(documents, given), true_loss(documents, flat, flat["p"])[2])


@pytest.mark.parametrize("softmax", [False, True])
def test_opcheck(device, softmax):
    q, k, w = (torch.randn(shape, device=device) for shape in ((3, 2, 8), (5, 8), (3, 2)))
    lists = int32([0] * 3, device), int32([5] * 3, device), int32([[0, 4, -1]] * 3, device)
    arguments = q.requires_grad_(), k, w, *lists, torch.rand(3, 3, device=device), softmax
    with deterministic():
        results = torch.library.opcheck(torch.ops.tercet.indexer_gradients, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 3)], ids=str)
def test_no_queries(device, shape):
    layout, empty = "TND" if len(shape) == 1 else "BSND", int32([0], device)
    q, k, w = (torch.ones(*shape, *rest, device=device) for rest in ((2, 8), (1, 8), (2,)))
    picks, values = hp.npu_lightning_indexer(
        q, k, w, 4, empty, empty, None, None, layout, 3, 1, True
    )
    results = hp.npu_sparse_lightning_indexer_kl_loss_grad(
        q, k, w, picks, values, empty, empty, layout=layout
    )
    assert [r.shape for r in results] == [q.shape, k.shape, w.shape, (*shape, 1, 4)]


@named(
    {
        "layout": ({"layout": "PA_ND"}, "layout must be 'BSND' or 'TND', got 'PA_ND'"),
        "rank": ({"layout": "BSND"}, "query must have 4 dimensions in layout BSND"),
        "mode": ({"sparse_mode": 4}, "sparse_mode must be 0 or 3, got 4"),
        "ratio": ({"cmp_ratio": 129}, "cmp_ratio must be from 1 to 128, got 129"),
        "no_bounds": ({"cu_seq_lens_k": None}, "cu_seq_lens_k must be given"),
        "bounds": ({"cu_seq_lens_k": [0, 3]}, "cu_seq_lens_k must describe 4 documents, got 1"),
        "residual": ({"cmp_residual_k": [0]}, "cmp_residual_k must describe 4 documents"),
        "heads": ({"key": torch.ones(24, 2, 128)}, r"key must be \[T, 1, D\], got \[24, 2, 128\]"),
        "pool": ({"block_table": int32([[0]] * 4)}, r"key must be \[blocks, block_size, 1, D\]"),
        "table": (
            {"key": torch.ones(1, 24, 1, 128), "block_table": int32([[0]])},
            r"block_table must be \[4, pages\]",
        ),
    }
)
def test_bad_arguments_are_named(case):
    changes, message = case
    documents = Documents("TND")
    with pytest.raises(ValueError, match=f"npu_lightning_indexer: {message}"):
        lightning_indexer(documents, draw(documents, torch.float32), "cpu", **changes)


def test_bad_arguments_of_the_losses_are_named():
    documents = Documents("BSND")
    x, stat = placed(documents, draw(documents, torch.float32), "cpu"), torch.ones(2, 1, 9, 4)
    for changes, stats, message in [
        ({"k_rope": None}, (stat, stat), "query_rope and key_rope must come together"),
        ({"indices": x["indices"].long()}, (stat, stat), r"indices must be int32 \[2, 9, 1, K\]"),
        ({}, (stat[0], stat), r"softmax_max must be \[2, N2, 9, N / N2\], got \[1, 9, 4\]"),
        ({}, (stat, stat[..., :1]), "softmax_sum must be shaped like softmax_max"),
    ]:
        with pytest.raises(ValueError, match=message):
            grad_kl_loss(documents, x | changes, stats, "cpu")
    with pytest.raises(ValueError, match="softmax_max and softmax_sum must come together"):
        grad_kl_loss(documents, x, (stat, None), "cpu", mindspeed.SparseLIGradKlLoss.apply)
    with pytest.raises(ValueError, match="layout must be 'BSND', got 'TND'"):
        mindspeed.npu_sparse_lightning_indexer_grad_kl_loss(*[stat] * 8, layout="TND")
    with pytest.raises(ValueError, match="backend must be 'cann' or 'omni', got 'cuda'"):
        hp.dsa_indexer(x["qi"], x["ki"], x["w"], [18], [24], 4, backend="cuda")
