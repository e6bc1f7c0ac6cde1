"""Patched models against transformers' own, in fp32."""

import copy
import runpy

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tercet
from integrations.models import TYPES, build, gradients, patched, step, stock, tokens
from support.compare import assert_accurate, assert_identical
from tercet.integrations.transformers import _release, patch

pytestmark = pytest.mark.filterwarnings("ignore::tercet.BackendWarning")
every_model = pytest.mark.parametrize("model_type", TYPES)
every_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)

SPARSE = {"index_topk", "sparse_attention", "sparse_attention_backward"}
ROPE = {"norm_rope", "norm_rope_backward"}
POOLS = {"compress_kv", "compress_kv_backward"}
DELTA = {"kda", "kda_backward", "causal_conv", "gated_rms_norm"}
STREAMS = {"mhc_pre", "mhc_post", "mhc_pre_backward", "mhc_post_backward"}
OPERATORS = dict.fromkeys(TYPES, SPARSE | ROPE) | {
    "kimi_linear": DELTA,
    "deepseek_v4": SPARSE | ROPE | POOLS | STREAMS,
    "glm5_next": SPARSE | {"compress_kv"} | STREAMS | DELTA,
}


class NoSquares(TorchDispatchMode):
    """Fails on a tensor that has an entry for each pair of tokens."""

    def __init__(self, length):
        super().__init__()
        self.length = length

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert getattr(result, "shape", ()).count(self.length) < 2, function
        return result


@every_model
@every_device
def test_logits_and_gradients_are_the_stock_ones(model_type, device):
    theirs, ours, ids = stock(model_type), patched(model_type).to(device), tokens(2, 23)
    assert_identical(ours.state_dict(), theirs.state_dict())
    with tercet.record_backends() as plans, NoSquares(23):
        found = step(ours, ids.to(device))
    assert_accurate(found, step(theirs, ids), torch.float32)
    assert OPERATORS[model_type] <= {plan.operator for plan in plans}
    assert {plan.backend == "cpu" for plan in plans} == {device == "cpu"}
    assert all(p.grad is not None for p in ours.parameters() if p.requires_grad)


@every_model
@pytest.mark.parametrize(
    "rows",  # the lengths of documents, and negative ones of padding
    [[[13, 2, 15], [1, 29]], [[-5, 14], [14, -5]], [[-2, 13, -3, 2], [6, 13, -1]]],
    ids=["packed", "padded", "both"],
)
@every_device
def test_each_document_is_as_if_alone(model_type, rows, device):
    theirs, ours = stock(model_type), patched(model_type).to(device)
    mask = torch.tensor([[n > 0 for n in row for _ in range(abs(n))] for row in rows])
    positions = torch.tensor([[i * (n > 0) for n in row for i in range(abs(n))] for row in rows])
    ids, lengths = tokens(*mask.shape), [n for row in rows for n in row if n > 0]
    inputs = {} if mask.all() else {"attention_mask": mask.long()}
    if len(lengths) > len(rows):
        inputs["position_ids"] = positions

    def results(model, logits):
        return {"logits": logits} | gradients(model, logits.sin().sum())

    alone = torch.cat([theirs(part[None]).logits[0] for part in ids[mask].split(lengths)])
    together = ours(ids.to(device), **{k: x.to(device) for k, x in inputs.items()}).logits[mask]
    assert_accurate(results(ours, together), results(theirs, alone), torch.float32)


@every_model
def test_generation_from_left_padded_prompts(model_type):
    theirs, ours, ids = stock(model_type).eval(), patched(model_type).eval(), tokens(2, 11)
    mask = torch.arange(11) >= torch.tensor([[0], [9]])
    options = {"max_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}
    output = ours.generate(ids, attention_mask=mask.long(), do_sample=False, **options)
    for row, padding in enumerate((0, 9)):
        with torch.no_grad():
            expected = theirs(output.sequences[row : row + 1, padding:-1]).logits[0, -9:]
        found = torch.stack(output.logits)[:, row]
        assert_accurate({"logits": found}, {"logits": expected}, torch.float32)


@every_model
@torch.no_grad()
def test_a_cache_takes_chunks_and_follows_its_beams(model_type):
    model, ids = patched(model_type).eval(), tokens(2, 27)
    cache = model(ids.flip(0)[:, :14]).past_key_values
    cache.reorder_cache(torch.tensor([1, 0]))
    found = [model(part, past_key_values=cache).logits for part in ids[:, 14:].split(7, 1)]
    expected = model(ids, use_cache=False).logits[:, 14:]
    assert_accurate({"logits": torch.cat(found, 1)}, {"logits": expected}, torch.float32)


@every_model
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(model_type, reentrant):
    model, ids = patched(model_type, train_indexer=model_type != "kimi_linear"), tokens(1, 23)
    positions = torch.arange(23)[None] % 17
    expected = step(model, ids, position_ids=positions)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_accurate(step(model, ids, position_ids=positions), expected, torch.float32)


@every_model
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bit_models_train(model_type, autocast, tmp_path):
    model = stock(model_type)
    if not autocast:  # loading keeps some parameters in fp32
        model.save_pretrained(tmp_path)
        model = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16).train()
    patch(model, train_indexer=model_type != "kimi_linear")
    ids = tokens(1, 5)  # too short for rounding to change the picks
    with torch.autocast("cpu", enabled=autocast):
        output = model(ids, labels=ids)
    assert all(g.isfinite().all() for g in gradients(model, output.loss).values())
    expected = stock(model_type)(ids).logits
    assert (output.logits - expected).norm() < 0.05 * expected.norm()


def routed(experts, choices, device="cpu", dtype=torch.float32):
    """The output and gradients of a mixture's experts, for tokens that make these choices."""
    generator, experts = torch.Generator().manual_seed(0), experts.to(device, dtype)
    x, weights = (
        torch.randn(len(choices), width, generator=generator).to(device, dtype).requires_grad_()
        for width in (experts.hidden_dim, len(choices[0]))
    )
    out = experts(x, torch.tensor(choices, device=device), weights)
    found = gradients(experts, out.sin().sum())
    return {"out": out, "d_x": x.grad, "d_weights": weights.grad} | found


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4"])
@every_device
def test_experts_with_uneven_and_empty_loads(model_type, device):
    theirs, ours = (build(model_type, num_local_experts=6) for _ in range(2))
    theirs.set_experts_implementation("eager")
    patch(ours)
    theirs, ours = (model.model.layers[1].mlp.experts for model in (theirs, ours))
    choices = [[4, 1, 2], [1, 2, 4], [2, 4, 1], [1, 5, 4], [4, 2, 1]]
    expected = routed(theirs, choices, dtype=torch.float64)
    assert_accurate(routed(ours, choices, device), expected, torch.float32)


def test_experts_that_are_chosen_or_spread_over_ranks_run_the_stock_code():
    theirs, ours = stock("deepseek_v32"), patched("deepseek_v32")
    both = [model.model.layers[1].mlp.experts for model in (theirs, ours)]
    for model in (theirs, ours):
        model.config.num_local_experts = 4  # this rank has two, and 2 stands for another rank's
    assert_identical(*(routed(experts, [[0, 2], [2, 1], [1, 0]]) for experts in both))
    for model in (theirs, ours):
        model.config.num_local_experts = 2
        model.set_experts_implementation("eager")
    assert_identical(*(routed(experts, [[0, 1], [1, 0]]) for experts in both))


def test_checkpointing_repeats_only_the_experts_first_product():
    class Products(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._grouped_mm.default
            return function(*args, **kwargs or {})

    model = patched("deepseek_v32")
    with Products() as plain:
        step(model, tokens(1, 9))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with Products() as checkpointed:
        step(model, tokens(1, 9))
    assert (plain.count, checkpointed.count) == (6, 7)


def test_norms_and_experts_that_are_already_replaced_are_left():
    model = stock("deepseek_v32")
    names = {"model.norm", "model.layers.1.mlp.experts"}
    for module in map(model.get_submodule, names):
        module.forward = module.forward
    assert not names & patch(model).swapped.keys()


def test_the_report_and_copies(tmp_path):
    model, ids = stock("deepseek_v32"), tokens(1, 9)
    report = patch(model)
    assert {"model.layers.0.self_attn", "model.layers.1.mlp.experts"} < report.swapped.keys()
    assert report.swapped.keys() == {
        name for name, module in model.named_modules() if "Tercet" in module.extra_repr()
    }
    assert set(report.frozen) == {n for n, p in model.named_parameters() if not p.requires_grad}
    assert "2 x sparse latent attention" in str(report)
    torch.save(model, tmp_path / "whole.pt")  # not plain pickle, which importing Megatron restricts
    for twin in (copy.deepcopy(model), torch.load(tmp_path / "whole.pt", weights_only=False)):
        with tercet.record_backends() as plans:
            assert torch.equal(twin(ids).logits, model(ids).logits)
        assert sum(plan.operator == "sparse_attention" for plan in plans) == 4


class Adapted(nn.Linear):
    """Like LoRA's and quantisers' layers, it has a weight that is not all that it applies."""


def test_wrappers_around_absorbed_weights_are_refused():
    before, after = stock("deepseek_v32"), patched("deepseek_v32")
    for model in (before, after):
        model.model.layers[1].self_attn.kv_b_proj.__class__ = Adapted
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn: kv_b_proj must be a plain Linear"):
        patch(before)
    assert "Tercet" not in repr(before)
    with pytest.raises(ValueError, match="kv_b_proj must be a plain Linear"):
        after(tokens(1, 4))


def test_other_models_are_refused():
    hooked = stock("deepseek_v32")
    attention = hooked.model.layers[0].self_attn
    attention.forward = attention.forward
    for model, options, reason in (
        (nn.Linear(2, 2), {}, "exactly one of transformers' own deepseek_v32"),
        (patched("axk2"), {}, "already patched"),
        (stock("axk2").double(), {}, "bfloat16, float16 or float32, got float64"),
        (hooked, {}, "forward is already replaced"),
        (build("deepseek_v32", attention_dropout=0.1), {}, "attention_dropout must be 0, got 0.1"),
        (stock("kimi_linear"), {"train_indexer": True}, "needs an indexer"),
        (stock("axk2"), {"kl_weight": -1}, "kl_weight must be finite and at least 0, got -1"),
    ):
        with pytest.raises(ValueError, match=reason):
            patch(model, **options)


def test_inputs_that_ranges_cannot_express_are_refused():
    model, packed = patched("deepseek_v32"), torch.tensor([[0, 1, 0, 1]])
    dynamic = transformers.DynamicCache(config=model.config)
    for inputs, reason in (
        ({"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "padding inside a document"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, r"must be \[1, 4\], got \[1, 1, 4, 4\]"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "cu_seq_lens_q must come with position_ids"),
        ({"seq_idx": torch.tensor([[0, 0, 1, 1]])}, "seq_idx must come with position_ids"),
        ({"past_key_values": ()}, "got a tuple"),
        ({"output_attentions": True}, "output_attentions must be False"),
        ({"past_key_values": transformers.StaticCache(model.config, 8)}, "got a StaticCache"),
        ({"past_key_values": dynamic, "position_ids": packed}, "got a packed batch"),
    ):
        with pytest.raises(ValueError, match=reason):
            model(tokens(1, 4), **inputs)
    with pytest.raises(ValueError, match=r"must have a batch, got \[4\]"):
        model(tokens(4))


def test_training_frozen_indexers_gives_a_warning():
    with pytest.warns(UserWarning, match="indexers will not learn"):
        patch(stock("deepseek_v32").requires_grad_(False), train_indexer=True)


def test_another_release_of_transformers_is_refused(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.18.0")
    with pytest.raises(ImportError, match=r"transformers must be 5\.17, .* got 5\.18\.0"):
        runpy.run_path(_release.__file__)
