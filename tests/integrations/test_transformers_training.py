"""Training patched models: the indexers' KL, DDP, ``Trainer`` and Hopper's kernels."""

import copy
import inspect
import runpy
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

import tercet
from integrations.models import WITH_INDEXER, build, gradients, patched, step, stock, tokens
from support.backends import why_unavailable
from support.compare import assert_accurate, assert_close, assert_zero
from support.ranks import Ranks
from tercet.integrations.transformers import indexer_kl, patch

pytestmark = pytest.mark.filterwarnings("ignore::tercet.BackendWarning")


class RankedScores(TorchFunctionMode):
    """Catches the scores that a stock indexer ranks, and the best of them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.topk:
            self.scores, self.best = args[0], result.indices
        return result


def stock_kl(model, ids):
    """The KL in float64, from a stock model's attention probabilities and indexer scores."""
    model.set_attn_implementation("eager")
    calls, probabilities = [], []
    for name, indexer in model.named_modules():
        if name.endswith(".indexer"):
            attention = model.get_submodule(
                name.removesuffix(".indexer").removesuffix(".compressor")
            )
            indexer.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True)
            attention.register_forward_hook(lambda _, __, out: probabilities.append(out[1]))
    with torch.no_grad():
        model(ids, use_cache=False)
    total = 0
    for (indexer, args, kwargs), heads in zip(calls, probabilities, strict=True):
        with RankedScores() as ranked:
            inspect.unwrap(type(indexer).forward)(indexer, *args, **kwargs)
        scores, target = ranked.scores.double(), heads.double().mean(1)
        keys = scores.shape[-1]
        if pool := getattr(indexer, "index_kpool", None):
            target = target[..., : keys * pool].unflatten(-1, (keys, pool)).sum(-1)
        picked = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, ranked.best, True)
        picked &= scores > -1e30
        target = target[..., -keys:] * picked
        target = target / target.sum(-1, keepdim=True).clamp(min=1e-300)
        log_y = scores.where(picked, -1e30).log_softmax(-1)
        total = total + (target.xlogy(target) - target * log_y).sum(-1).mean()
    return total


@pytest.mark.parametrize("model_type", WITH_INDEXER)
def test_the_loss_gains_the_kl_and_scales_with_it(model_type):
    theirs, ids = stock(model_type), tokens(2, 19)
    ours = patched(model_type, train_indexer=True, kl_weight=0.5)
    loss, kl = theirs(ids, labels=ids).loss, stock_kl(theirs, ids)
    expected = {"kl": kl, "loss": loss + 0.5 * kl} | gradients(theirs, 8 * (loss + 0.5 * kl))
    found = ours(ids, labels=ids).loss
    found = {"kl": indexer_kl(ours), "loss": found} | gradients(ours, 8 * found)
    assert_accurate(found, expected, torch.float32)
    assert all(p.grad is not None for p in ours.parameters() if p.requires_grad)


def test_micro_batches_add_up_and_padding_does_not_count():
    model, ids = patched("deepseek_v32", train_indexer=True), tokens(2, 12)
    whole = model(ids, labels=ids).loss
    kl = indexer_kl(model)
    parts = sum(model(row, labels=row, num_items_in_batch=22).loss for row in ids.split(1))
    assert_accurate(gradients(model, parts), gradients(model, whole), torch.float32)
    model(torch.cat([ids, ids], 1), attention_mask=(torch.arange(24) < 12).expand(2, -1))
    assert_close(indexer_kl(model), kl, 1e-5)


def test_a_loss_of_ones_own_and_evaluation():
    model, ids = patched("deepseek_v32", train_indexer=True), tokens(1, 12)
    expected = {name: g for name, g in step(model, ids).items() if "indexer" in name}
    model(ids)
    found = gradients(model, indexer_kl(model))
    assert_accurate({name: found.pop(name) for name in expected}, expected, torch.float32)
    assert_zero(**found)
    with pytest.warns(UserWarning, match="the indexers are not learning"):
        model(ids).logits.sum().backward()

    twin = copy.deepcopy(model).eval()
    assert_close(twin(ids, labels=ids).loss, stock("deepseek_v32")(ids, labels=ids).loss, 1e-5)
    with pytest.raises(ValueError, match="must have been in training mode"):
        indexer_kl(twin)


DDP_CASES = [("deepseek_v32", False), ("deepseek_v4", True)]


def second_steps(group, ids):
    """DDP complains of a parameter without a gradient only on the step after."""
    results = []
    for model_type, train_indexer in DDP_CASES:
        model = patched(model_type, train_indexer=train_indexer)
        shared, row = DistributedDataParallel(model, process_group=group), ids[group.rank(), None]
        for _ in range(2):
            found = gradients(model, shared(row, labels=row).loss)
        results.append(found)
    return results


def sharded_step(group, ids):
    mesh, late = DeviceMesh.from_group(group, "cpu"), stock("deepseek_v4")
    with pytest.raises(ValueError, match="got a DTensor; patch before FSDP"):
        patch(fully_shard(late, mesh=mesh))
    model = patched("deepseek_v4", train_indexer=True)
    model.gradient_checkpointing_enable()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    row = ids[group.rank(), None]
    return {n: g.full_tensor() for n, g in gradients(model, model(row, labels=row).loss).items()}


def test_ddp_with_frozen_and_trained_indexers_and_fsdp():
    ranks, ids = Ranks(), tokens(2, 13)
    try:
        results = ranks.run(second_steps, ids, on=2)[0]
        sharded = ranks.run(sharded_step, ids, on=2)[0]
    finally:
        ranks.close()
    assert_accurate(sharded, results[-1], torch.float32)
    for found, (model_type, train_indexer) in zip(results, DDP_CASES, strict=True):
        model = patched(model_type, train_indexer=train_indexer)
        assert_accurate(found, gradients(model, model(ids, labels=ids).loss), torch.float32)


def test_the_trainer_example(tmp_path):
    pytest.importorskip("accelerate")
    example = Path(__file__).parents[2] / "examples/transformers/fine_tune.py"
    main = runpy.run_path(str(example))["main"]
    before = stock("deepseek_v32")
    before.save_pretrained(tmp_path / "before")
    torch.save([torch.arange(1, n) for n in (9, 14, 20, 11)], tmp_path / "documents.pt")
    paths = (str(tmp_path / name) for name in ("before", "documents.pt", "after"))
    with tercet.record_backends() as plans:
        main([*paths, "--steps=4", "--learning-rate=0.01"])
    assert "indexer_loss_backward" in {plan.operator for plan in plans}

    after, ids = type(before).from_pretrained(tmp_path / "after"), torch.arange(1, 20)[None]
    assert after(ids, labels=ids).loss < 0.8 * before(ids, labels=ids).loss
    name = "model.layers.0.self_attn.indexer.wk.weight"
    assert not torch.equal(after.get_parameter(name), before.get_parameter(name))


# Every key is picked, so that rounding cannot change the picks.
REAL = {"hidden_size": 256, "index_head_dim": 128, "index_topk": 192}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
REAL_WIDTHS = {
    "deepseek_v32": REAL | LATENT | {"qk_rope_head_dim": 64},
    "kimi_linear": LATENT | {"hidden_size": 256, "qk_rope_head_dim": 64, "linear_head_dim": 128},
    "deepseek_v4": REAL | {"head_dim": 512, "partial_rotary_factor": 0.125},
    "glm5_next": REAL | LATENT | {"linear_head_dim": 128},
}


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", REAL_WIDTHS)
def test_real_head_widths_take_sm90(model_type):
    if reason := why_unavailable("sm90"):
        pytest.skip(reason)
    model, ids = build(model_type, **REAL_WIDTHS[model_type]), tokens(2, 96)
    expected = step(copy.deepcopy(model), ids)
    patch(model, train_indexer=model_type != "kimi_linear")
    model, ids = model.cuda(), ids.cuda()
    with tercet.record_backends() as plans:
        with torch.autocast("cuda", torch.bfloat16):
            output = model(ids, labels=ids)
        found = gradients(model, output.loss)
    heavy = ("index_topk", "sparse_attention", "sparse_attention_backward", "kda", "kda_backward")
    assert {plan.backend for plan in plans if plan.operator in heavy} == {"sm90"}
    assert all(gradient.isfinite().all() for gradient in found.values())

    def joined(results):
        return torch.cat([results[name].cpu().flatten() for name in expected if name in found])

    # The whole model runs in bf16 here, so these limits are not a single operator's.
    assert_close(output.logits.cpu(), expected["logits"], 5e-2, "logits")
    assert_close(joined(found), joined(expected), 1e-1, "gradients")
