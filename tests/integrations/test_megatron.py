"""Megatron-Core with Tercet against Megatron-Core alone, on one rank."""

import copy
import importlib
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import tercet
from integrations.megatron_models import (
    DENSE,
    DSA,
    FP32_WEIGHTS,
    LENGTH,
    SHARED,
    SUMMED,
    batch,
    before_and_after,
    example,
    megatron,
    needs_megatron,
    no_fallback,
    patched_step,
    step,
    stock,
)
from support.backends import deterministic, why_unavailable
from support.compare import assert_accurate, assert_close, assert_identical
from tercet.integrations.megatron import patch

pytestmark = [needs_megatron, pytest.mark.filterwarnings("ignore::tercet.BackendWarning")]

DOCUMENTS = [19, 1, 0, 24, 4]
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def selective(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


@pytest.fixture
def on(device):
    with megatron(device):
        yield device.type


@pytest.fixture
def _cpu():
    with megatron("cpu"):
        yield


@pytest.mark.parametrize("documents", [None, DOCUMENTS], ids=["batch", "packed"])
@pytest.mark.parametrize("loss", [{}, DENSE], ids=["sparse", "dense"])
@pytest.mark.parametrize("reduction", [{}, SUMMED], ids=["mean", "sum"])
@pytest.mark.parametrize("sharing", [{}, SHARED], ids=["own", "shared"])
def test_matches_megatron(on, documents, loss, reduction, sharing):
    model = stock(**loss, **reduction, **sharing)
    actual, ran, expected = before_and_after(model, documents=documents)
    assert_accurate(actual, expected, torch.float32)
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.numel() > 1)

    layers = model.config.num_layers
    sparse = "attention_target", "indexer_loss", "indexer_loss_backward"
    for_each_indexer = "index_topk", *(("attention_statistics", "dense_loss") if loss else sparse)
    counts = dict.fromkeys(for_each_indexer, 2)
    for name, count in (
        ("sparse_attention", layers),
        ("mhc_pre", 2 * layers),
        ("mhc_post", 2 * layers),
    ):
        counts |= {name: count, f"{name}_backward": count}
    assert ran == {(name, on): count for name, count in counts.items()}


OPTIONS = {
    "no_relu": {"dsa_indexer_scoring_relu": False},
    "no_relu_dense": {"dsa_indexer_scoring_relu": False, **DENSE},
    "frozen_indexer": {"dsa_indexer_loss_coeff": 0.0, **SHARED},
    "more_picks_than_keys": {"dsa_indexer_topk": 100},
    "no_rope": {"qk_pos_emb_head_dim": 0},
    "yarn": {"rope_type": "yarn", "mscale_all_dim": 1.0},
    "unfused_asked_for": {"attention_backend": "unfused"},
    "three_streams": {"mhc_num_residual_streams": 3, "mhc_sinkhorn_iterations": 2},
    "eps_inside_the_root": {"mhc_norm_eps_inside_sqrt": True, "layernorm_epsilon": 0.1},
    "hybrid": {"hybrid": True, "num_layers": 4},
    "recompute_hybrid_mhc": {"hybrid": True, "num_layers": 4} | selective("mhc"),
    "recompute_layers": FULL,
    "recompute_shared_dense": FULL | SHARED | DENSE,
    "recompute_attention": selective("core_attn"),
    "recompute_up_projection": selective("mla_up_proj"),
    "recompute_mhc": selective("mhc"),
    "recompute_mhc_by_layer": selective("mhc", "layernorm") | {"mhc_recompute_layer_num": 1},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(on, name):
    actual, ran, expected = before_and_after(stock(**OPTIONS[name]))
    assert_accurate(actual, expected, torch.float32)
    if name.startswith("recompute") and name != "recompute_up_projection":
        twice = "mhc_pre" if "mhc" in name else "sparse_attention"
        assert ran[twice, on] == 2 * ran[f"{twice}_backward", on] > 0


@pytest.mark.parametrize("loss", [{}, DENSE], ids=["sparse", "dense"])
@pytest.mark.parametrize("counted", [3, 0])
def test_the_loss_skips_rows_that_are_not_real(on, loss, counted):
    real = [i % 4 < counted for i in range(LENGTH)]
    actual, _, expected = before_and_after(stock(**loss), documents=DOCUMENTS, real=real)
    assert_accurate(actual, expected, torch.float32)
    assert actual["kl"].any() == bool(counted)


@pytest.mark.parametrize("loss", [{}, DENSE], ids=["sparse", "dense"])
def test_packed_documents_get_what_they_get_alone(on, loss):
    model, packed = stock(**loss, **SUMMED, **SHARED), batch(DOCUMENTS)
    patch(model)
    documents = packed["input_ids"].split([n for n in DOCUMENTS if n], dim=1)
    alone = [step(model, batch() | {"input_ids": tokens}) for tokens in documents]
    logits = torch.cat([results.pop("logits") for results in alone], dim=1)
    expected = {name: sum(results[name] for results in alone) for name in alone[0]}
    assert_accurate(patched_step(model, packed)[0], expected | {"logits": logits}, torch.float32)


def test_the_indexer_trains_alone(on):
    model = stock(**DENSE)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("indexer" in name)
    actual, _, expected = before_and_after(model)
    assert_accurate(actual, expected, torch.float32)
    assert len(actual) == 2 + 10


def test_evaluation_takes_no_loss(on):
    with torch.no_grad():
        actual, ran, expected = before_and_after(stock(**SHARED, hidden_dropout=0.5).eval())
    assert_accurate(actual, expected, torch.float32)
    assert {name for name, _ in ran} == {"index_topk", "sparse_attention", "mhc_pre", "mhc_post"}


def connection_step(connection, x, h_out, bias, dropout, autocast):
    leaves = [t.detach().requires_grad_() for t in (x, h_out, bias)]
    torch.manual_seed(2)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        h_in, h_res, h_post, streams = connection(leaves[0], return_residual=True)
        write = connection.fused_h_res_h_post_bda
        y = write(h_res, streams, h_post, leaves[1:], dropout, training=True, fused=False)
    gradients = torch.autograd.grad(
        y.sin().sum() + h_in.cos().sum(), [*leaves, *connection.parameters()]
    )
    results = {"h_in": h_in, "h_res": h_res, "h_post": h_post, "y": y}
    return results | {f"d_{i}": gradient for i, gradient in enumerate(gradients)}


@pytest.mark.parametrize(
    ("size", "spread", "dropout", "autocast"),
    [(1e-4, 1, 0, False), (1, 8, 0, False), (1, 1, 0.3, False), (1, 1, 0, True)],
    ids=["small_streams", "wide_logits", "dropout", "autocast"],
)
def test_a_connection_has_megatrons_maths(on, size, spread, dropout, autocast):
    """Small streams show where ``norm_eps`` is added, and wide logits where Sinkhorn's is."""
    connection = stock().decoder.layers[0].mlp_hyper_connection
    connection.bias.data.normal_(std=spread)
    inputs = (size * torch.randn(5, 2, 128), torch.randn(5, 2, 32), torch.randn(32))
    inputs = [x.to(on) for x in inputs]
    expected = connection_step(connection, *inputs, dropout, autocast)
    patch(connection)
    with no_fallback():
        actual = connection_step(connection, *inputs, dropout, autocast)
    assert_accurate(actual, expected, torch.float32)


@pytest.mark.parametrize("recompute", [{}, selective("mhc")], ids=["kept", "recomputed"])
def test_under_megatrons_ddp(on, recompute):
    """Its buckets count on one gradient for each parameter, and a checkpoint nests a backward."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    gradients = []
    for run in (step, patched_step):
        model = stock(**recompute)
        options = DistributedDataParallelConfig(overlap_grad_reduce=True)
        groups = example().ProcessGroupCollection.use_mpu_process_groups()
        wrapped = DistributedDataParallel(model.config, options, model, pg_collection=groups)
        if run is patched_step:
            patch(wrapped)
        for _ in range(2):
            wrapped.zero_grad_buffer()
            run(wrapped, batch())
            wrapped.finish_grad_sync()
        gradients.append(torch.cat([p.main_grad.flatten() for p in model.parameters()]))
    assert gradients[0].any()
    assert_close(gradients[1], gradients[0], 1e-4)


V32 = {
    "num_layers": 1,
    "hidden_size": 7168,
    "ffn_hidden_size": 256,
    "q_lora_rank": 1536,
    "num_attention_heads": 128,
    "dsa_indexer_n_heads": 64,
    "dsa_indexer_topk": 256,
    "perform_initialization": False,
    "use_cpu_initialization": False,
}


@contextmanager
def picking(picks):
    """Makes Megatron take these picks, which must be nearly its own."""
    dsa = importlib.import_module(DSA)
    naive = dsa.fused_qk_topk_naive

    def replay(*args, **kwargs):
        scores, own = naive(*args, **kwargs)
        assert (own[..., None] == picks[..., None, :]).any(dim=-1).float().mean() > 0.98
        return scores, picks.long()

    with mock.patch.object(dsa, "fused_qk_topk_naive", replay):
        yield


@pytest.mark.gpu
@pytest.mark.parametrize("loss", [{}, DENSE], ids=["sparse", "dense"])
def test_real_widths_take_sm90(loss):
    """In bf16, as near to Megatron's fp32 as its own bf16 is. Rounding would swap some picks."""
    if reason := why_unavailable("sm90"):
        pytest.skip(reason)
    with megatron("cuda"):
        model, inputs = stock(V32, **loss, params_dtype=torch.bfloat16), batch([700, 324])
        for parameter in model.parameters():
            if parameter.dim() == 2:
                parameter.data.normal_(std=parameter.shape[1] ** -0.5)
        rounded = stock(V32, **loss, params_dtype=torch.bfloat16)
        exact = stock(V32, **loss, **FP32_WEIGHTS)
        for twin in (rounded, exact):
            twin.load_state_dict(model.state_dict())

        patch(model)
        with mock.patch("tercet.sparse_attention", wraps=tercet.sparse_attention) as attend:
            actual, ran = patched_step(model, inputs)
        with picking(attend.call_args.args[2]):
            expected, theirs = step(exact, inputs), step(rounded, inputs)

    assert {backend for _, backend in ran} == {"sm90"}
    assert actual.keys() == expected.keys()
    for name, truth in expected.items():
        their_error = float((theirs[name] - truth).norm() / truth.norm())
        assert_close(actual[name], truth, max(1.5e-2, 1.25 * their_error), name)


def test_the_example_learns(on, capsys, monkeypatch):
    if on == "cpu":  # the schedule asks for zeros on "cuda"
        zeros = torch.zeros
        monkeypatch.setattr(torch, "zeros", lambda *a, **k: zeros(*a, **k | {"device": on}))
    torch.manual_seed(0)
    dtype = torch.bfloat16 if on == "cuda" else torch.float32
    with no_fallback(), tercet.record_backends() as plans:
        losses = example().train(steps=20, length=64, dtype=dtype)
    assert losses[-1] < 0.7 * losses[0]
    assert "indexer_loss_backward" in {plan.operator for plan in plans}
    assert "2 x sparse attention" in capsys.readouterr().out


@pytest.mark.usefixtures("_cpu")
class TestPatch:
    def test_only_classes_change(self):
        model = stock(**SHARED)
        state, settings = copy.deepcopy(model.state_dict()), dict(vars(model.config))
        report = patch([model])
        assert str(report) == "Tercet patched Megatron-Core:\n  3 x sparse attention\n  6 x mHC"
        assert report.swapped["0.decoder.layers.1.mlp_hyper_connection"] == "mHC"
        patched_step(model, batch(DOCUMENTS))
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert vars(model.config) == settings

    def test_a_model_that_shares_the_config_stays_stock(self):
        model = stock()
        other = example().build(model.config, LENGTH)
        patch(model)
        with tercet.record_backends() as plans:
            step(other, batch())
        assert not plans

    def test_later_changes_to_the_config_apply(self):
        model = stock(**DENSE)
        patch(model)
        model.config.dsa_indexer_use_sparse_loss = True
        assert_accurate(patched_step(model, batch())[0], step(stock(), batch()), torch.float32)

    @pytest.mark.parametrize(("off", "absent"), [("attention", "index_topk"), ("mhc", "mhc_pre")])
    def test_either_half_can_be_left(self, off, absent):
        model = stock()
        expected = step(model, batch())
        patch(model, **{off: False})
        with tercet.record_backends() as plans:
            assert_accurate(step(model, batch()), expected, torch.float32)
        assert {"index_topk", "mhc_pre"} - {plan.operator for plan in plans} == {absent}

    def test_deterministic_mode_needs_pytorchs_flag(self):
        model = stock()
        patch(model)
        model.config.deterministic_mode = True
        with pytest.raises(ValueError, match=r"needs torch\.use_deterministic_algorithms"):
            step(model, batch())
        with deterministic():
            assert_identical(step(model, batch()), step(model, batch()))

    def test_a_pipeline_stage_may_have_nothing_to_swap(self):
        embedding = stock().embedding
        with pytest.raises(ValueError, match="must hold a DSAttention or HyperConnectionModule"):
            patch(embedding)
        embedding.config.pipeline_model_parallel_size = 2
        assert patch(embedding).swapped == {}

    @pytest.mark.parametrize(
        "case", ["twice", "pools", "subclass", "forward", "eps", "release", "v4", "gqa"]
    )
    def test_a_refused_model_is_unchanged(self, case, monkeypatch):
        from megatron.core import package_info
        from megatron.core.transformer.experimental_attention_variant import csa, dsa_gqa

        pools = {"dsa_indexer_kpool": 2, "dsa_indexer_loss_coeff": 0.0}
        model = stock(**pools if case == "pools" else {})
        layer = model.decoder.layers[1]
        connection = layer.mlp_hyper_connection
        if case == "twice":
            patch(connection)
            reason = "layers.1.mlp_hyper_connection: it is already patched"
        elif case == "pools":
            reason = "dsa_indexer_kpool must be 1, got 2"
        elif case == "subclass":
            connection.__class__ = type("Mine", (type(connection),), {})
            reason = "it must be Megatron's own class, got"
        elif case == "forward":
            connection.forward = connection.forward
            reason = "its forward is already replaced"
        elif case == "eps":
            connection.sinkhorn_eps = 0.5
            reason = "sinkhorn_eps must be compute_h_eps, 1e-06, got 0.5"
        elif case == "release":
            monkeypatch.setattr(package_info, "VERSION", (0, 22, 0, ""))
            reason = "megatron-core must be 0.21, got"
        else:
            other = csa.CompressedSparseAttention if case == "v4" else dsa_gqa.DSGQACoreAttention
            layer.self_attention.core_attention.__class__ = other
            reason = "attention is not supported; attention=False leaves it"
        classes = [type(module) for module in model.modules()]
        with pytest.raises(ValueError, match=re.escape(reason)):
            patch(model)
        assert [type(module) for module in model.modules()] == classes

    @pytest.mark.parametrize(
        ("change", "reason"),
        [
            ({"attn_mask_type": None}, "attn_mask_type must be causal, got None"),
            ({"attention_bias": torch.zeros(2)}, "attention_bias must be None, got a tensor"),
            ({"value": torch.zeros(2)}, "it needs absorbed MLA"),
        ],
        ids=["mask", "bias", "value"],
    )
    def test_a_call_is_refused_rather_than_handed_back(self, change, reason):
        model = stock()
        patch(model)
        model.decoder.layers[0].self_attention.core_attention.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | change), with_kwargs=True
        )
        with pytest.raises(ValueError, match=f"patched DSAttention: {reason}"):
            step(model, batch())

    def test_the_tests_notice_a_hook_that_declines(self):
        model = stock()
        patch(model)
        hook = "tercet.integrations.megatron._kernels.run_fused_dsa_attention"
        with (
            mock.patch(hook, return_value=None),
            pytest.raises(AssertionError, match=r"scores ran"),
        ):
            patched_step(model, batch())

    def test_other_things_are_not_models(self):
        with pytest.raises(TypeError, match="or a list of them, got str"):
            patch("model")
