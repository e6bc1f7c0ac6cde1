"""hyper-parallel's attention entry points against definitions in their own conventions.

They cannot be given a backend, so each backend's inputs are ones that choose it: the ``backend``
fixture then checks that the models' widths take ``sm90``.
"""

import inspect
from itertools import accumulate

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support import ascend_attention as defined
from support.checks import for_reference, gradients, leaves_of
from support.compare import assert_accurate, assert_identical, assert_zero
from support.inputs import int32, moved, named
from tercet import reference
from tercet.compat import hyper_parallel as hp
from tercet.ops.sink_attention import draw_seed

pytestmark = pytest.mark.filterwarnings("ignore::tercet.BackendWarning")

HEADS = 4
DSA_RESULTS = ("out", "softmax_max", "softmax_sum")


def model_of(backend):
    """The type, the latent width and the RoPE width."""
    return (torch.bfloat16, 512, 64) if backend.name == "sm90" else (torch.float32, 24, 8)


def picks(*shape, keys):
    """In no order, with repeats, -1 anywhere, and keys that the mask hides."""
    return torch.randint(-1, keys, shape, dtype=torch.int32)


def differentiated(function, inputs, names, d_out, **options):
    leaves = leaves_of(inputs)
    results = function(**inputs | leaves, **options)
    found = gradients(results[0], leaves, d_out.to(results[0]))
    return dict(zip(names, results, strict=False)) | found


def dsa_inputs(model, ends=(12,), key_ends=None, keys=6, rope=None, sinks=None):
    """Two batch rows of six queries. Rows past the last document hold NaN."""
    dtype, latent, usual_rope = model
    rope, key_ends = usual_rope if rope is None else rope, key_ends or ends

    def rows(length, heads, width, used):
        x = torch.randn(2 * length, heads, width).to(dtype)
        x[used:] = torch.nan
        return x.unflatten(0, (2, length))

    inputs = {
        "query_nope": rows(6, HEADS, latent, ends[-1]),
        "compressed_kv": rows(keys, 1, latent, key_ends[-1]),
        "query_rope": rows(6, HEADS, rope, ends[-1]),
        "key_rope": rows(keys, 1, rope, key_ends[-1]),
        "topk_indices": picks(12, 1, 9, keys=keys),
        "scale": latent**-0.5,
        "actual_seq_qlen": int32(ends),
        "actual_seq_kvlen": int32(key_ends),
    }
    inputs["topk_indices"][3] = -1
    for name in ("sink_key", "sink_value") if sinks else ():
        inputs[name] = torch.randn(2, *sinks, latent + rope).to(dtype)
    return inputs, rows(6, HEADS, latent + rope, ends[-1])


def rescale(keep_prob=1.0, **inputs):
    sizes = {"batch_size": 2, "sequence_length": 6, "num_heads": HEADS}
    return hp.dsa_sparse_attention_rescale(**sizes | inputs, keep_prob=keep_prob)


DOCUMENTS = {
    "a document in each batch row": {"ends": (6, 12)},
    "documents across batch rows, empty ones and padding": {"ends": (0, 4, 4, 10)},
    "more keys than queries": {"ends": (5, 12), "key_ends": (9, 19), "keys": 10},
    "fewer keys, and none": {"ends": (2, 7, 11), "key_ends": (0, 3, 6), "keys": 4},
    "no rope": {"ends": (6, 12), "rope": 0},
}


@named(DOCUMENTS)
def test_dsa_sparse_attention(backend, case):
    inputs, d_out = dsa_inputs(model_of(backend), **case)
    expected = differentiated(defined.dsa_attention, for_reference(inputs), DSA_RESULTS, d_out)
    latent = inputs["query_nope"].shape[-1]
    d_out[..., latent:] = torch.nan  # ignored
    on_device = moved(inputs, backend.device)
    actual = differentiated(hp.dsa_sparse_attention, on_device, DSA_RESULTS, d_out, backend="omni")
    assert_accurate(actual, expected, d_out.dtype)
    assert_zero(tail=actual["out"][..., latent:], empty=actual["softmax_sum"][0, 3])
    assert [actual[name].dtype for name in DSA_RESULTS] == [d_out.dtype, *[torch.float32] * 2]
    assert not any(actual[name].requires_grad for name in DSA_RESULTS[1:])


@named(DOCUMENTS)
@pytest.mark.parametrize(("sink_heads", "keep_prob"), [(1, 1.0), (2, 0.6)])
def test_dsa_sparse_attention_rescale(backend, case, sink_heads, keep_prob):
    inputs, d_out = dsa_inputs(model_of(backend), **case, sinks=(7, sink_heads))
    torch.manual_seed(3)
    keep = reference.sink_dropout_mask(
        draw_seed(backend.device).cpu(), torch.arange(12), HEADS, 7, keep_prob
    )
    exact, dropout = for_reference(inputs), keep.double() / keep_prob
    expected = differentiated(defined.dsa_attention, exact, DSA_RESULTS, d_out, dropout=dropout)
    torch.manual_seed(3)
    on_device = moved(inputs, backend.device)
    actual = differentiated(rescale, on_device, DSA_RESULTS, d_out, keep_prob=keep_prob)
    assert_accurate(actual, expected, d_out.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sinks_leave_the_statistics_alone(device, dtype):
    inputs, d_out = dsa_inputs((dtype, 512, 64), sinks=(128, 1))
    expected = differentiated(defined.dsa_attention, for_reference(inputs), DSA_RESULTS, d_out)
    inputs = moved(inputs, device)
    actual = differentiated(rescale, inputs, DSA_RESULTS, d_out)
    assert_accurate(actual, expected, dtype)
    del inputs["sink_key"], inputs["sink_value"]
    _, top, total = hp.dsa_sparse_attention(**inputs)
    assert torch.equal(top, actual["softmax_max"])
    assert torch.equal(total, actual["softmax_sum"])


def mla_inputs(model, layout, *, ori=(9, 0, 14), cmp=None, lists=(), lengths=False, **given):
    """Three documents; ``ori`` and ``cmp`` are their key counts. Unused rows hold NaN.

    BSND needs ``seqused_*`` for unequal documents, so without them it takes the last count for all.
    """
    dtype, width, _ = model
    seqused = given.pop("seqused", False)
    inputs = {"layout": layout, "softmax_scale": width**-0.5}

    def rows(name, counts, heads):
        if layout == "BSND":
            counts = counts if seqused else counts[-1:] * 3
            sizes = [max(counts) + seqused] * 3
        else:
            sizes = [count + seqused for count in counts]
            inputs[f"cu_seq_lens_{name}"] = int32([0, *accumulate(sizes)])
        if seqused:
            inputs[f"seqused_{name}"] = int32(counts)
        used = torch.cat([torch.arange(n) < count for n, count in zip(sizes, counts, strict=True)])
        x = torch.randn(len(used), heads, width).where(used[:, None, None], torch.nan).to(dtype)
        if layout == "BSND":
            return x.unflatten(0, (3, -1))
        return torch.cat([x, x.new_full((2, heads, width), torch.nan)])

    inputs["query"], d_out = (rows("q", (9, 0, 11), HEADS) for _ in range(2))
    shape = d_out.shape[:-2]
    for part, counts in {"ori": ori, "cmp": cmp}.items():
        if counts:
            inputs[f"{part}_kv"] = rows(f"{part}_kv", counts, 1)
        if part in lists:
            inputs[f"{part}_sparse_indices"] = picks(*shape, 1, 6, keys=max(counts))
        if part in lists and lengths:
            inputs[f"{part}_topk_length"] = torch.randint(8, (*shape, 1), dtype=torch.int32)
    if given.pop("sinks", True):
        inputs["sinks"] = torch.randn(HEADS)
    if "cmp_residual_kv" in given:
        given["cmp_residual_kv"] = int32(given["cmp_residual_kv"])
    return inputs | given, d_out


WINDOW = {"ori_win_left": 3}
RATIO_4 = WINDOW | {"cmp": (2, 0, 2), "cmp_ratio": 4}
BOTH_LISTS = {"lists": ("ori", "cmp"), "lengths": True}

LAYERS = {
    "the default band": {"ori": (9, 0, 140)},
    "window": WINDOW | {"sinks": False},
    "band on both sides": {"ori_win_left": 2, "ori_win_right": 1},
    "band without a left limit": {"ori_win_left": -1, "ori_win_right": 2},
    "band without a right limit": {"ori_win_left": 1, "ori_win_right": -1},
    "causal, with too few keys": {"ori_mask_mode": 3, "ori": (4, 2, 7)},
    "all keys": {"ori_mask_mode": 0},
    "all visible compressed keys": RATIO_4,
    "indexed compressed keys": RATIO_4 | {"lists": ("cmp",)},
    "indices at another ratio": RATIO_4 | {"cmp": (4, 0, 5), "cmp_ratio": 2, "lists": ("cmp",)},
    "ratio 1": WINDOW | {"cmp": (9, 3, 12)},
    "ratio 128": RATIO_4 | {"cmp": (1, 0, 3), "cmp_ratio": 128, "cmp_residual_kv": (2, 0, 5)},
    "a shard with a trimmed window": RATIO_4 | {"cmp": (7, 1, 9), "cmp_residual_kv": (3, 0, 1)},
    "compressed keys in mode 0": RATIO_4 | {"cmp_mask_mode": 0, "cmp_residual_kv": (3, 0, 1)},
    "compressed keys alone": RATIO_4 | {"ori": None, "lists": ("cmp",), "sinks": False},
    "two lists with lengths": RATIO_4 | BOTH_LISTS | {"ori_win_left": 6},
    "used lengths": RATIO_4 | {"seqused": True},
    "everything": RATIO_4 | BOTH_LISTS | {"seqused": True, "cmp_residual_kv": (0, 2, 1)},
}

MLA_GRADIENTS = ("d_query", "d_ori_kv", "d_cmp_kv", "d_sinks")


@named(LAYERS)
@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_npu_sparse_flash_mla_and_its_grad(backend, case, layout):
    inputs, d_out = mla_inputs(model_of(backend), layout, **case)
    names = "out", "lse", "norms"
    expected = differentiated(defined.sparse_flash_mla, for_reference(inputs), names, d_out)
    norms = {f"{part}_norm": norm for part, norm in expected.pop("norms").items()}

    inputs, d_out = moved(inputs, backend.device), d_out.to(backend.device)
    actual = differentiated(hp.npu_sparse_flash_mla, inputs, names, d_out, return_softmax_lse=True)
    assert_accurate(actual, expected, d_out.dtype)
    assert (actual["out"].dtype, actual["lse"].dtype) == (d_out.dtype, torch.float32)

    out, lse = actual.pop("out"), actual.pop("lse")
    results = hp.npu_sparse_flash_mla_grad(dout=d_out, attn_out=out, softmax_lse=lse, **inputs)
    plain = dict(zip((*MLA_GRADIENTS, "ori_norm", "cmp_norm"), results, strict=True))
    expected = {name: (expected | norms).get(name, torch.empty(0)) for name in plain}
    assert_accurate(plain, expected, d_out.dtype)
    assert all(plain[name].dtype == gradient.dtype for name, gradient in actual.items())
    assert all(plain[name].dtype == torch.float32 for name in norms)
    assert not any(result.requires_grad for result in results)


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_the_function_class(backend, layout):
    layer = LAYERS["everything"] | {"lengths": False}
    inputs, d_out = mla_inputs(model_of(backend), layout, **layer)

    def by_position(**given):
        tensors = [given.get(name) for name in ("query", "ori_kv", "cmp_kv")]
        tensors += [given.get(f"cu_seq_lens_{name}") for name in ("q", "ori_kv", "cmp_kv")]
        tensors += [given[name] for name in ("ori_sparse_indices", "cmp_sparse_indices", "sinks")]
        options = given["softmax_scale"], 4, 4, 3, 3, 0, layout, layout, given["cmp_residual_kv"]
        used = [given[f"seqused_{name}"] for name in ("ori_kv", "cmp_kv", "q")]
        return hp.NpuSparseFlashMlaDFunction.apply(*tensors, *options, *used)

    names = "out", "lse"
    actual = differentiated(by_position, moved(inputs, backend.device), names, d_out)
    expected = differentiated(defined.sparse_flash_mla, for_reference(inputs), names, d_out)
    assert_accurate(actual, expected, d_out.dtype)


SMALL = torch.float32, 24, 8


def test_the_output_comes_alone_by_default():
    inputs, _ = mla_inputs(SMALL, "BSND")
    out, _ = hp.npu_sparse_flash_mla(**inputs, return_softmax_lse=True)
    assert torch.equal(hp.npu_sparse_flash_mla(**inputs), out)


class LargeResults(TorchDispatchMode):
    """Lists the operators that make a new tensor of at least ``elements``."""

    def __init__(self, elements):
        super().__init__()
        self.elements, self.operators = elements, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
        if not func.is_view and any(x.numel() >= self.elements for x in tensors):
            self.operators.append(func.name().removeprefix("tercet::"))
        return results


@pytest.mark.parametrize("entry", ["dsa", "rescale", "BSND", "TND"])
def test_no_activation_is_copied(entry):
    model, native = (torch.float32, 512, 64), "sink_attention"
    if entry == "dsa":
        function, (inputs, d_out) = hp.dsa_sparse_attention, dsa_inputs(model)
    elif entry == "rescale":
        function, (inputs, d_out) = rescale, dsa_inputs(model, sinks=(3, 1))
    else:
        function, native = hp.npu_sparse_flash_mla, "sparse_attention"
        inputs, d_out = mla_inputs(model, entry, **LAYERS["everything"], return_softmax_lse=True)
    with LargeResults(512) as large:
        differentiated(function, inputs, ["out"], d_out)
    assert large.operators == [native, f"{native}_backward"]


def test_signatures():
    def of(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(p.name + f"={p.default}" * (p.default is not p.empty) for p in parameters)

    tensors, lengths = (
        "query_nope compressed_kv query_rope key_rope",
        "actual_seq_qlen actual_seq_kvlen",
    )
    assert of(hp.dsa_sparse_attention) == f"{tensors} topk_indices scale {lengths} backend=cann"
    assert of(hp.dsa_sparse_attention_rescale) == (
        f"{tensors} sink_key sink_value topk_indices batch_size sequence_length num_heads scale "
        f"keep_prob {lengths}"
    )
    options = (
        "sinks=None softmax_scale=1.0 cmp_ratio=1 ori_mask_mode=4 cmp_mask_mode=3 "
        "ori_win_left=127 ori_win_right=0 layout=BSND"
    )
    assert f"{options} return_softmax_lse=False" in of(hp.npu_sparse_flash_mla)
    assert of(hp.npu_sparse_flash_mla_grad).startswith("query dout attn_out softmax_lse ori_kv=")
    assert of(hp.npu_sparse_flash_mla_grad).endswith(options)


@pytest.mark.parametrize("entry", ["rescale", "mla"])
def test_compiles_as_one_graph(device, entry):
    if entry == "rescale":
        function, (inputs, d_out) = rescale, dsa_inputs(SMALL, ends=(4, 10), sinks=(3, 1))
    else:
        function = hp.npu_sparse_flash_mla
        inputs, d_out = mla_inputs(SMALL, "TND", **LAYERS["everything"], return_softmax_lse=True)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = moved(inputs, device)
    actual, expected = (differentiated(f, inputs, ["out"], d_out) for f in (compiled, function))
    assert_accurate(actual, expected, torch.float32)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_documents():
    inputs, d_out = dsa_inputs((torch.bfloat16, 512, 64), ends=(5, 12, 12), sinks=(3, 1))
    inputs, d_out = moved(inputs, "cuda"), d_out.cuda()
    differentiated(rescale, inputs, DSA_RESULTS, d_out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = differentiated(rescale, inputs, DSA_RESULTS, d_out)
    for name in ("actual_seq_qlen", "actual_seq_kvlen"):
        inputs[name].copy_(int32([1, 7, 11]))
    graph.replay()
    expected = differentiated(rescale, inputs, DSA_RESULTS, d_out)
    assert_identical(*({name: x[name] for name in DSA_RESULTS} for x in (actual, expected)))
    assert_accurate(actual, expected)


MLA_ERRORS = {
    "paged": ({"layout": "PA_ND"}, "layout must be 'BSND' or 'TND', got 'PA_ND'"),
    "no keys": ({"ori_kv": None, "cmp_kv": None}, "ori_kv or cmp_kv must be given"),
    "no offsets": ({"cu_seq_lens_cmp_kv": None}, "cu_seq_lens_cmp_kv must be given"),
    "ori mode": ({"ori_mask_mode": 2}, "ori_mask_mode must be 0 or 3 or 4, got 2"),
    "cmp mode": ({"cmp_mask_mode": 4}, "cmp_mask_mode must be 0 or 3, got 4"),
    "ratio": ({"cmp_ratio": 129}, "cmp_ratio must be from 1 to 128, got 129"),
    "two kv heads": ({"ori_kv": torch.zeros(25, 2, 24)}, r"ori_kv must be \[T, 1, D\]"),
    "a list alone": (
        {"cmp_kv": None, "cmp_sparse_indices": picks(22, 1, 3, keys=2)},
        "cmp_sparse_indices must come with cmp_kv",
    ),
    "a length alone": (
        {"cmp_topk_length": picks(22, 1, keys=2)},
        "cmp_topk_length must come with cmp_sparse_indices",
    ),
}


@named(MLA_ERRORS)
def test_mla_errors(case):
    change, message = case
    with pytest.raises(ValueError, match=f"npu_sparse_flash_mla: {message}"):
        hp.npu_sparse_flash_mla(**mla_inputs(SMALL, "TND", **RATIO_4)[0] | change)


def test_other_errors():
    inputs, _ = dsa_inputs(SMALL)
    with pytest.raises(ValueError, match="backend must be 'cann' or 'omni', got 'cuda'"):
        hp.dsa_sparse_attention(**inputs, backend="cuda")
    inputs, _ = dsa_inputs(SMALL, sinks=(3, 1))
    with pytest.raises(ValueError, match=r"= \[2, 5, 4, Dv\], got \[2, 6, 4, 24\]"):
        rescale(**inputs, sequence_length=5)
    with pytest.raises(ValueError, match=r"sink_value must be \[2, M, Ns, 32\]"):
        rescale(**inputs | {"sink_value": torch.zeros(2, 3, 1, 24)})
    with pytest.raises(ValueError, match="keep_prob must be above 0"):
        rescale(**inputs, keep_prob=0.0)
    tensors = inputs["query_nope"], inputs["compressed_kv"], *(None,) * 7
    with pytest.raises(ValueError, match="layout_kv must be layout_q, 'BSND', got 'PA_ND'"):
        hp.NpuSparseFlashMlaDFunction.apply(*tensors, 1.0, 1, 4, 3, 127, 0, "BSND", "PA_ND")
