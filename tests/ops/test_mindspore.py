"""hyper-parallel's operators on MindSpore, against their definitions in float64."""

import gc
import importlib
import inspect
import pickle
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tercet
from ops import test_attention_compat as attention
from ops import test_dense_compat as dense
from ops import test_mhc_hyper_parallel as mhc
from support import ascend_attention
from support.ascend_indexer import SCALE, Documents, draw, true_loss, true_teacher, true_topk
from support.checks import for_reference, gradients, leaves_of
from support.compare import assert_accurate, assert_identical, assert_zero
from support.inputs import named
from support.mhc import mhc_inputs, upstream
from tercet import reference
from tercet.compat import hyper_parallel as hp

ms = pytest.importorskip("mindspore", reason="needs MindSpore: run make test-mindspore")
ours = importlib.import_module("tercet.compat.mindspore")
ms.set_device("CPU")

ROOT = Path(__file__).parents[2]
TYPES = {
    getattr(torch, name): getattr(ms, name)
    for name in ("bfloat16", "float16", "float32", "int32", "int64")
}
UPSTREAM = 0.25

each_type = pytest.mark.parametrize("dtype", list(TYPES)[:3], ids=str)
each_layout = pytest.mark.parametrize("layout", ["BSND", "TND"])


def to_ms(x):
    if not isinstance(x, torch.Tensor):
        return x
    wide = x.detach().float() if x.dtype == torch.bfloat16 else x.detach()
    return ms.Tensor(wide.numpy().copy(), TYPES[x.dtype])


def to_torch(x):
    if x is None:
        return None
    assert isinstance(x, ms.Tensor)
    (dtype,) = (key for key, value in TYPES.items() if value == x.dtype)
    array = x.asnumpy()
    return torch.tensor(array.astype("float32") if x.dtype == ms.bfloat16 else array).to(dtype)


def in_ms(inputs):
    return {name: to_ms(x) for name, x in inputs.items()}


def by_name(names, results):
    results = results if isinstance(results, tuple) else (results,)
    return {name: to_torch(x) for name, x in zip(names.split(), results, strict=True)}


def run(function, inputs, names, given):
    """The results, and MindSpore's gradient of every float input, for these upstream gradients."""
    arguments, leaves, results = in_ms(inputs), list(leaves_of(inputs)), {}

    def loss(*tensors):
        found = function(**arguments | dict(zip(leaves, tensors, strict=True)))
        results.update(by_name(names, found))
        found = dict(zip(results, found if isinstance(found, tuple) else (found,), strict=True))
        return sum((found[name].float() * to_ms(d.float())).sum() for name, d in given.items())

    with tercet.record_backends() as plans:
        _, found = ms.value_and_grad(loss, tuple(range(len(leaves))))(*map(arguments.get, leaves))
    assert {plan.backend for plan in plans} == {"cpu"}
    found = by_name(" ".join(f"d_{name}" for name in leaves), found)
    assert [x.dtype for x in found.values()] == [inputs[name].dtype for name in leaves]
    return results, found


def popped(results, *names):
    return {name: results.pop(name) for name in names}


def test_offers_every_npu_operator_and_class():
    assert ours.__all__ == [name for name in hp.__all__ if name.lower().startswith("npu")]
    for name in ours.__all__:
        pair = getattr(ours, name), getattr(hp, name)
        assert pickle.loads(pickle.dumps(pair[0])) is pair[0]
        signatures = (inspect.signature(getattr(x, "apply", x)) for x in pair)
        actual, expected = (
            [(p.name, p.kind, p.default) for p in each.parameters.values()] for each in signatures
        )
        assert actual == expected


@each_type
@named(
    {
        "packed": ("npu_mhc_pre_sinkhorn", ours.NpuMhcPreSinkhornDFunction, (7,), None),
        "clamped": (
            "npu_mhc_pre_clamp_sinkhorn",
            ours.NpuMhcPreClampSinkhornDFunction,
            (2, 5),
            (-1.0, 0.5),
        ),
    }
)
def test_mhc_pre(case, dtype):
    operator, function_class, tokens, clamp = case
    inputs = mhc_inputs("cpu", "mhc_pre", width=24, tokens=tokens, dtype=dtype)
    exact = leaves_of(for_reference(inputs))
    truth = mhc.definition(*exact.values(), 3, clamp)
    expected = dict(zip(mhc.NAMES[: 9 if clamp else 8], truth, strict=False))
    given = dict(zip(mhc.NAMES, mhc.given_for(truth), strict=False))
    d_expected = mhc.differentiated(truth, exact)
    bounds = dict(zip(("clamp_min", "clamp_max"), clamp or (), strict=False))
    options = {"hc_eps": mhc.EPS} | bounds
    for function in (getattr(ours, operator), function_class.apply):
        results, found = run(
            function, inputs | options | {"num_iters": 3}, " ".join(expected), given
        )
        assert [x.dtype for x in results.values()] == [dtype] + [torch.float32] * (len(results) - 1)
        assert_accurate(results | found, expected | d_expected, dtype)

    given = (d.to(results[name].dtype) for name, d in given.items())
    arguments = map(to_ms, (*given, *inputs.values(), *list(results.values())[3:]))
    plain = getattr(ours, f"{operator}_backward")(*arguments, **options)
    assert_accurate(by_name(" ".join(d_expected), plain), d_expected, dtype)


@pytest.mark.parametrize("used", mhc.NAMES[:3])
def test_mhc_pre_through_one_result(used):
    inputs = mhc_inputs("cpu", "mhc_pre", width=24, dtype=torch.float32)
    exact = leaves_of(for_reference(inputs))
    truth = getattr(reference.mhc_pre(**exact), used).flatten(1)
    given, names = upstream(used, truth), " ".join(mhc.NAMES[:8])
    results, found = run(
        ours.npu_mhc_pre_sinkhorn, inputs | {"out_flag": False}, names, {used: given}
    )
    assert [x.shape for x in results.values()][3:] == [(0,)] * 5
    assert_accurate(found, gradients(truth, exact, given), torch.float32)


@each_type
@pytest.mark.parametrize("mixes", [True, False])
def test_mhc_post(dtype, mixes):
    inputs = mhc_inputs("cpu", "mhc_post", tokens=(2, 5), dtype=dtype)
    inputs = {name: inputs[name] for name in ("x", "h_res", "h_out", "h_post")}
    inputs |= {} if mixes else {"h_res": None}
    exact = leaves_of(for_reference(inputs))
    truth = reference.mhc_post(**{"h_res": None} | exact)
    d_y = upstream("y", truth)
    expected = gradients(truth, exact, d_y)
    for function in (ours.npu_mhc_post, ours.NpuMhcPostDFunction.apply):
        results, found = run(function, inputs, "y", {"y": d_y})
        assert results["y"].dtype == dtype
        assert_accurate(results | found, expected | {"y": truth}, dtype)

    plain = ours.npu_mhc_post_backward(to_ms(d_y.to(dtype)), **in_ms(inputs))
    plain = by_name("d_x d_h_res d_h_out d_h_post", plain)
    assert mixes or plain.pop("d_h_res") is None
    assert_accurate(plain, expected, dtype)


def attention_case(dtype, layout, layer):
    """The inputs, the upstream gradient, and the true results. MindSpore's loss needs no NaN."""
    inputs, d_out = attention.mla_inputs((dtype, 24, 8), layout, **layer)
    d_out, exact = d_out.nan_to_num(), for_reference(inputs)
    names = "out", "lse", "norms"
    expected = attention.differentiated(ascend_attention.sparse_flash_mla, exact, names, d_out)
    norms = {f"{part}_norm": norm for part, norm in expected.pop("norms").items()}
    return inputs, d_out, expected, norms


@each_type
@each_layout
@named({name: attention.LAYERS[name] for name in ("window", "compressed keys alone", "everything")})
def test_attention_and_its_grad(case, layout, dtype):
    inputs, d_out, expected, norms = attention_case(dtype, layout, case)
    both = inputs | {"return_softmax_lse": True}
    results, found = run(ours.npu_sparse_flash_mla, both, "out lse", {"out": d_out})
    assert [x.dtype for x in results.values()] == [dtype, torch.float32]
    assert_accurate(results | found, expected, dtype)
    alone = ours.npu_sparse_flash_mla(**in_ms(inputs))
    assert torch.equal(to_torch(alone), results["out"])

    saved = {"dout": d_out, "attn_out": results["out"], "softmax_lse": results["lse"]}
    plain = ours.npu_sparse_flash_mla_grad(**in_ms(inputs | saved))
    plain = by_name("d_query d_ori_kv d_cmp_kv d_sinks ori_norm cmp_norm", plain)
    assert_accurate(plain, {n: (expected | norms).get(n, torch.empty(0)) for n in plain}, dtype)


@each_layout
def test_attention_class(layout):
    layer = attention.LAYERS["everything"] | {"lengths": False}
    inputs, d_out, expected, _ = attention_case(torch.bfloat16, layout, layer)

    def by_position(**given):
        given |= {"ori_mask_mode": 4, "cmp_mask_mode": 3, "ori_win_right": 0}
        given |= {"layout_q": layout, "layout_kv": layout}
        apply = ours.NpuSparseFlashMlaDFunction.apply
        return apply(*map(given.get, inspect.signature(apply).parameters))

    results, found = run(by_position, inputs, "out lse", {"out": d_out})
    assert_accurate(results | found, expected)


def test_attention_grad_inside_a_backward_of_ones_own():
    """As hyper-parallel means it to be used."""
    inputs, d_out, expected, _ = attention_case(torch.float32, "TND", attention.LAYERS["window"])

    class Own(ms._Function):
        @staticmethod
        def forward(ctx, query, ori_kv, options):
            ctx.arguments = {"query": query, "ori_kv": ori_kv, **options}
            out, lse = ours.npu_sparse_flash_mla(**ctx.arguments, return_softmax_lse=True)
            ctx.save_for_backward(out, lse)
            return out

        @staticmethod
        def backward(ctx, d_out):
            saved = dict(zip(("attn_out", "softmax_lse"), ctx.saved_tensors, strict=True))
            return *ours.npu_sparse_flash_mla_grad(**ctx.arguments | saved, dout=d_out)[:2], None

    def call(query, ori_kv, **options):
        return Own.apply(query, ori_kv, options)

    results, found = run(call, inputs, "out", {"out": d_out})
    assert_accurate(results | found | popped(expected.copy(), "lse"), expected, torch.float32)


def shaped(documents, flat, **names):
    return {theirs: documents.shaped(flat[name]) for theirs, name in names.items()}


def offsets(documents):
    bounds = {"cu_seq_lens_q": documents.offsets(0), "cu_seq_lens_k": documents.offsets(1)}
    return bounds | {"layout": documents.layout, "cmp_ratio": documents.ratio}


@each_type
@each_layout
def test_indexer(layout, dtype):
    documents = Documents(layout, ratio=4)
    flat = draw(documents, dtype)
    inputs = shaped(documents, flat, query="qi", key="ki", weights="w") | offsets(documents)
    inputs |= {"sparse_count": 2, "sparse_mode": 3, "return_value": True}
    expected = {name: documents.shaped(x) for name, x in true_topk(documents, flat, 2).items()}
    for function in (ours.npu_lightning_indexer, ours.NpuLightningIndexerDFunction.apply):
        results, found = run(function, inputs, "indices values", {"values": torch.ones(())})
        assert [x.dtype for x in results.values()] == [torch.int32, torch.float32]
        assert_identical(results, expected)
        assert_zero(**found)


def check_loss(function, inputs, expected, dtype):
    """The results are the indexer's gradients. Autograd scales them, and gives the teacher none."""
    names = "d_query_index d_key_index d_weights"
    results, found = run(function, inputs, f"{names} loss", {"loss": torch.tensor([UPSTREAM])})
    assert [x.dtype for x in results.values()][::3] == [dtype, torch.float32]
    assert_accurate(results, expected, dtype)
    scaled = {name: UPSTREAM * expected[name] for name in names.split()}
    assert_accurate(popped(found, *scaled), scaled, dtype)
    assert_zero(**found)


@each_type
@each_layout
def test_sparse_loss(layout, dtype):
    documents = Documents(layout)
    flat = draw(documents, dtype)
    top, total, p = true_teacher(documents, flat, extra_mass=0.5)
    inputs = shaped(documents, flat, query="q", key="k", query_rope="q_rope", key_rope="k_rope")
    inputs |= shaped(documents, flat, query_index="qi", key_index="ki", weights="w")
    inputs |= shaped(documents, flat, sparse_indices="indices")
    for name, x in (("softmax_max", top), ("softmax_sum", total)):
        inputs[name] = documents.shaped(x).unsqueeze(-3)
    q_ends, k_ends = (documents.offsets(side)[1:] for side in (0, 1))
    inputs |= {"actual_seq_qlen": q_ends.long(), "actual_seq_klen": k_ends.tolist()}
    inputs |= {"scale_value": SCALE, "layout": layout}
    loss, _, d = true_loss(documents, flat, p)
    expected = shaped(documents, d, d_query_index="d_qi", d_key_index="d_ki", d_weights="d_w")
    function_class = ours.NpuSparseLightningIndexerGradKlLossDFunction
    for function in (ours.npu_sparse_lightning_indexer_grad_kl_loss, function_class.apply):
        check_loss(function, inputs, expected | {"loss": loss[None]}, dtype)


@each_type
@each_layout
def test_loss_against_a_given_target(layout, dtype):
    documents = Documents(layout, ratio=4)
    flat = draw(documents, dtype)
    inputs = shaped(documents, flat, query="qi", key="ki", weights="w") | offsets(documents)
    inputs |= shaped(documents, flat, sparse_indices="indices", attn_softmax_l1_norm="p")
    _, y, d = true_loss(documents, flat, flat["p"])
    expected = shaped(documents, d, d_query="d_qi", d_key="d_ki", d_weights="d_w")
    for function, through in (
        (ours.npu_sparse_lightning_indexer_kl_loss_grad, "y"),
        (ours.NpuSparseLightningIndexerKlLossGradDFunction.apply, "d_key"),
    ):
        given = {through: torch.tensor(UPSTREAM)}  # which this operator ignores
        results, found = run(function, inputs, "d_query d_key d_weights y", given)
        assert_accurate(results, expected | {"y": documents.shaped(y)}, dtype)
        assert_accurate(popped(found, *expected), expected, dtype)
        assert_zero(**found)


@each_type
@each_layout
def test_dense_warm_up(layout, dtype):
    inputs = dense.make_inputs(layout, dtype)
    statistics, expected = dense.definition(inputs, layout)
    function_class = ours.NpuDenseLightningIndexerGradKlLossDFunction
    for function in (ours.npu_dense_lightning_indexer_grad_kl_loss, function_class.apply):
        check_loss(function, dense.arguments(inputs, statistics, layout), expected, dtype)

    indexer = popped(inputs, "query_index", "key_index", "weights") | dense.lengths_of(layout)
    truth = popped(statistics, "softmax_max_index", "softmax_sum_index")
    function_class = ours.NpuDenseLightningIndexerSoftmaxLseDFunction
    for function in (ours.npu_dense_lightning_indexer_softmax_lse, function_class.apply):
        given = dict.fromkeys(truth, torch.ones(()))
        results, found = run(function, indexer, " ".join(truth), given)
        assert_accurate(results, truth, torch.float32)
        assert_zero(**found)


def check_post(function):
    """``function`` must have the results and gradients of ``npu_mhc_post``."""
    inputs = mhc_inputs("cpu", "mhc_post", tokens=(6,), width=8, dtype=torch.float32)
    exact = leaves_of(for_reference(inputs))
    truth = reference.mhc_post(**exact)
    d_y = upstream("y", truth)
    results, found = run(function, inputs, "y", {"y": d_y})
    assert_accurate(results | found, gradients(truth, exact, d_y) | {"y": truth}, torch.float32)


def post_inputs():
    return in_ms(mhc_inputs("cpu", "mhc_post", tokens=(3,), width=8, dtype=torch.float32))


def test_views():
    def call(x, h_res, h_out, h_post):
        x = ms.mint.narrow(ms.mint.cat([x, x], dim=-1), -1, 8, 8)
        h_res = ms.mint.transpose(h_res.swapaxes(1, 2).copy(), 1, 2)
        h_out = ms.mint.narrow(ms.mint.cat([h_out * 2, h_out]), 0, 6, 6)
        y = ours.npu_mhc_post(x, h_res, h_out, h_post)
        return ms.mint.transpose(ms.mint.transpose(y, 0, 2) * 1, 0, 2)

    check_post(call)


def test_inputs_and_results_may_change_before_the_backward_pass():
    inputs, d_out, expected, _ = attention_case(torch.float32, "BSND", attention.LAYERS["window"])

    def call(query, ori_kv, **options):
        query, ori_kv = query * 1, ori_kv * 1
        out, lse = ours.npu_sparse_flash_mla(
            query, ori_kv=ori_kv, **options, return_softmax_lse=True
        )
        results = out * 1, lse * 1
        for x in (query, ori_kv, out, lse):
            ms.ops.assign(x, ms.ops.zeros_like(x))
            assert not x.asnumpy().any()
        return results

    results, found = run(call, inputs, "out lse", {"out": d_out})
    assert_accurate(results | found, expected, torch.float32)


def test_waits_for_what_mindspore_has_queued():
    inputs = post_inputs() | {"h_res": None, "h_post": ms.ops.zeros((3, 4))}
    x, slow = ms.Parameter(inputs["x"]), ms.ops.ones((512, 512))
    for step in range(5):
        ms.ops.assign(x, (slow @ slow)[:3, :32].reshape(3, 4, 8) + step)
        assert (ours.npu_mhc_post(**inputs | {"x": x}).asnumpy() == 512 + step).all()


def test_recomputation():
    class Post(ms.nn.Cell):
        def construct(self, *tensors):
            return ours.npu_mhc_post(*tensors)

    with tercet.record_backends() as plans:
        check_post(lambda x, h_res, h_out, h_post: ms.recompute(Post(), x, h_res, h_out, h_post))
    assert [plan.operator for plan in plans] == ["mhc_post", "mhc_post", "mhc_post_backward"]


def test_one_tensor_in_two_places_and_vjp():
    inputs = mhc_inputs("cpu", "mhc_post", width=4, dtype=torch.float32)
    x, h_out = (to_ms(inputs[name]) for name in ("x", "h_out"))
    y, pull_back = ms.vjp(lambda x, h_out: ours.npu_mhc_post(x, x, h_out, h_out), x, h_out)
    exact = leaves_of(for_reference(popped(inputs, "x", "h_out")))
    truth = reference.mhc_post(exact["x"], exact["h_out"], exact["h_out"], exact["x"])
    d_y = upstream("y", truth)
    actual = by_name("y d_x d_h_out", (y, *pull_back(to_ms(d_y.float()))))
    assert_accurate(actual, gradients(truth, exact, d_y) | {"y": truth}, torch.float32)


def test_pytorch_may_have_gradients_off():
    def call(**inputs):
        with torch.no_grad():
            return ours.npu_mhc_post(**inputs)

    check_post(call)


def test_no_tokens():
    inputs = mhc_inputs("cpu", "mhc_pre", tokens=(2, 0))
    results = ours.npu_mhc_pre_sinkhorn(**in_ms(inputs))
    assert [x.shape for x in results] == [x.shape for x in hp.npu_mhc_pre_sinkhorn(**inputs)]


def test_a_step_frees_its_graph():
    held = []

    def pack(x):
        held.append(weakref.ref(x := x.detach()))
        return x

    def loss(x):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            return ours.npu_mhc_post(**inputs | {"x": x}).sum()

    inputs = post_inputs()
    gc.disable()
    try:
        ms.grad(loss)(inputs["x"]).asnumpy()
        assert held
        assert [x() for x in held] == [None] * len(held)
    finally:
        gc.enable()


@pytest.mark.parametrize("power", [1, 2])
def test_a_second_derivative_is_an_error(power):
    inputs = post_inputs()

    def loss(x, h_res):
        y = ours.npu_mhc_post(**inputs | {"x": x, "h_res": h_res})
        return (y if power == 1 else y * y).sum()

    with pytest.raises(RuntimeError, match="npu_mhc_post: has no second derivative"):
        ms.grad(ms.grad(loss, 0), 1)(inputs["x"], inputs["h_res"])


def post_of(x, h_res, h_out, h_post):
    return ours.npu_mhc_post(x, h_res, h_out, h_post) * 1


def test_a_compiled_graph_is_an_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where MindSpore dumps a graph that fails
    with pytest.raises(RuntimeError, match="npu_mhc_post' is not supported"):
        ms.jit(post_of)(*map(post_inputs().get, ("x", "h_res", "h_out", "h_post")))


def test_a_trace_is_an_error():
    """MindSpore never leaves a trace that raises, as one does under frames that have no source."""
    inputs = post_inputs()

    def traced(x):
        with pytest.raises(RuntimeError, match="npu_mhc_post: must run in PyNative mode"):
            ours.npu_mhc_post(**inputs | {"x": x})
        return x + x

    with ThreadPoolExecutor(1) as fresh_stack:
        fresh_stack.submit(ms.jit(traced, capture_mode="trace"), inputs["x"]).result()


def test_bytecode_capture():
    compiled = ms.jit(post_of, capture_mode="bytecode")
    for _ in range(2):
        check_post(lambda x, h_res, h_out, h_post: compiled(x, h_res, h_out, h_post))


class Elsewhere(ms.Tensor):
    device = "Ascend:0"


class Sharded(ms.Tensor):
    def to_local(self):
        return ms.Tensor(self)


@named(
    {
        "PyTorch's": (to_torch, TypeError, "h_out must be a plain mindspore.Tensor, got torch"),
        "NumPy's": (ms.Tensor.asnumpy, TypeError, "h_out must be a tensor, got ndarray"),
        "a DTensor": (Sharded, TypeError, "h_out must be a plain mindspore.Tensor, got .*Sharded"),
        "a device": (Elsewhere, ValueError, "h_out must be on the CPU, got Ascend:0"),
        "a type without DLPack": (lambda x: x > 0, ValueError, "h_out must be float32"),
        "a shape": (lambda x: x[:2], ValueError, r"h_out must be float32 \[3, 8\]"),
    }
)
def test_bad_tensors(case):
    change, error, message = case
    inputs = post_inputs()
    with pytest.raises(error, match=f"mhc_post: {message}"):
        ours.npu_mhc_post(**inputs | {"h_out": change(inputs["h_out"])})


def test_bad_arguments():
    inputs = post_inputs()
    for args, kwargs in [((), {}), ((0,) * 5, {}), ((0,), inputs), ((), inputs | {"y": 0})]:
        with pytest.raises(TypeError, match=r"^npu_mhc_post: .*argument"):
            ours.NpuMhcPostDFunction.apply(*args, **kwargs)


def test_the_manual(monkeypatch):
    monkeypatch.setattr(ms, "set_device", lambda _: None)  # too late in this process
    (sample,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/mindspore.md").read_text(), re.DOTALL)
    with tercet.record_backends() as plans:
        exec(sample, names := {"__name__": "sample"})
    assert "sparse_attention_backward" in {plan.operator for plan in plans}
    assert all(to_torch(x).abs().sum() > 0 for x in names["gradients"])


def test_the_example(tmp_path):
    """In a process of its own, which imports MindSpore before PyTorch."""
    command = [sys.executable, ROOT / "examples/mindspore/streams.py"]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    first, *_, last = map(float, re.findall(r"loss (\S+)", output.stdout))
    assert last < 0.1 * first
