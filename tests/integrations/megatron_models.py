"""Small models of the real Megatron-Core, and what it needs to run them without a GPU.

Nothing imports Megatron before a test asks for it, since that takes seconds.
"""

import functools
import importlib.util
import os
import re
import runpy
import sys
import typing
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import typing_extensions

import tercet
from tercet.integrations.megatron import patch

EXAMPLE = Path(__file__).parents[2] / "examples/megatron/pretrain.py"
DSA = "megatron.core.transformer.experimental_attention_variant.dsa"
MHC = "megatron.core.transformer.hyper_connection.HyperConnectionModule"
RANDOM = "megatron.core.tensor_parallel.random"
RECOMPUTE = "megatron.core.activation_policy.recompute.checkpointing"

LENGTH = 48
# By default Megatron rounds the indexer's weights to bf16, even in an fp32 model.
FP32_WEIGHTS = {
    "dsa_indexer_weights_proj_output_dtype": "fp32",
    "dsa_indexer_weights_proj_use_quantization": False,
}
SMALL = {
    "hidden_size": 32,
    "q_lora_rank": 16,
    "kv_lora_rank": 24,
    "qk_head_dim": 16,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 12,
    "dsa_indexer_n_heads": 16,  # with few, scores of exactly 0 would tie
    "dsa_indexer_head_dim": 16,
    "dsa_indexer_topk": 6,
    **FP32_WEIGHTS,
    "init_method_std": 0.2,
    "cp_comm_type": "allgather",
}
DENSE = {"dsa_indexer_use_sparse_loss": False}
SUMMED = {"calculate_per_token_loss": True}
SHARED = {"num_layers": 3, "dsa_indexer_topk_freq": 2}  # the second layer has no indexer

needs_megatron = pytest.mark.skipif(
    not importlib.util.find_spec("megatron") and not os.environ.get("TERCET_REQUIRE_MEGATRON"),
    reason="needs megatron-core, which `make test` installs on Python 3.11 to 3.13",
)


@functools.cache
def example():
    """The example's names. Its ``build`` makes every model here."""
    # This name is all that these tests' part of Megatron needs from Python 3.12.
    override = mock.patch.object(typing, "override", typing_extensions.override, create=True)
    with override if sys.version_info < (3, 12) else nullcontext(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about Transformer Engine and Apex
        return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@contextmanager
def megatron(device, tp=1, cp=1):
    """Sets up Megatron's groups over all ranks, or over this process alone."""
    example()
    from megatron.core import parallel_state, tensor_parallel

    on_gpu = torch.device(device).type == "cuda"
    with ExitStack() as stack:
        # Compiling would take minutes: Megatron's mHC, and its C++ that refills a freed tensor.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(mock.patch(f"{RECOMPUTE}._get_share_storage", return_value=_refill))
        if not dist.is_initialized():
            loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            stack.enter_context(mock.patch.dict(os.environ, loopback))
            backend = "nccl" if on_gpu else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        if not on_gpu:
            for name, value in _WITHOUT_A_GPU.items():
                stack.enter_context(mock.patch(name, value))
        parallel_state.initialize_model_parallel(tp, context_parallel_size=cp)
        stack.callback(parallel_state.destroy_model_parallel)
        if on_gpu:
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield


def _refill(freed, rebuilt):
    freed.untyped_storage().resize_(rebuilt.untyped_storage().nbytes())
    freed.untyped_storage().copy_(rebuilt.untyped_storage())


def _rotary_on_cpu(self, length, offset, packed, _group):
    angles, scale = self._get_emb_and_scale(length, offset)
    return angles if packed else zigzag(angles, [length]), scale


_WITHOUT_A_GPU = {
    "torch.cuda.current_device": lambda: "cpu",
    "torch.cuda.current_stream": mock.Mock(),
    "megatron.core.models.common.embeddings.RotaryEmbedding._get_cached_emb": _rotary_on_cpu,
    f"{RANDOM}._get_cuda_rng_state": lambda **_: None,
    f"{RANDOM}._set_cuda_rng_state": lambda *_, **__: None,
    f"{RANDOM}.CudaRNGStatesTracker.fork": lambda *_: nullcontext(),
}


def zigzag(x, lengths):
    """This context-parallel rank's rows: of each document's ``2 P`` pieces, one from either end."""
    from megatron.core import parallel_state

    group = parallel_state.get_context_parallel_group()
    if group.size() == 1:
        return x
    documents = (document.chunk(2 * group.size()) for document in x.split(lengths))
    return torch.cat([d[i] for d in documents for i in (group.rank(), -1 - group.rank())])


def stock(sizes=SMALL, *, hybrid=False, **settings):
    """The same weights on every call, with hyper-connections far from a plain residual."""
    from megatron.core import parallel_state

    tp = parallel_state.get_tensor_model_parallel_world_size()
    cp = parallel_state.get_context_parallel_world_size()
    ranks = {"tensor_model_parallel_size": tp, "context_parallel_size": cp}
    settings = example().SETTINGS | sizes | ranks | {"sequence_parallel": tp > 1} | settings
    torch.manual_seed(0)
    config = example().MLATransformerConfig(**settings)
    model = _hybrid(config) if hybrid else example().build(config, LENGTH)
    for name, parameter in model.named_parameters():
        if "hyper_connection" in name and "mapping_proj" not in name:
            parameter.data.copy_(torch.rand(parameter.shape) + 0.5)
    return model


def _hybrid(config):
    """``HybridModel``, whose layers are attention or an MLP, each inside a hyper-connection."""
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules

    whole = example().layer_specs(config)[0].submodules

    def layer(*parts):
        chosen = TransformerLayerSubmodules(**{part: getattr(whole, part) for part in parts})
        return ModuleSpec(TransformerLayer, submodules=chosen)

    layers = HybridStackSubmodules(
        dsa_layer=layer("input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=layer("pre_mlp_layernorm", "mlp", "mlp_bda"),
        final_norm=example().Norm,
    )
    spec = ModuleSpec(HybridStack, submodules=layers)
    groups = example().ProcessGroupCollection.use_mpu_process_groups()
    pattern = "D-" * (config.num_layers // 2)
    model = HybridModel(config, spec, example().VOCABULARY, LENGTH, pattern, pg_collection=groups)
    return model.to(torch.cuda.current_device())


def batch(documents=None, *, length=LENGTH, padding=0, real=None):
    """A model's arguments: two rows, or one row of documents and then padding.

    ``real`` marks the tokens that the indexer's loss counts.
    """
    from megatron.core.packed_seq_params import PackedSeqParams

    device, generator = torch.cuda.current_device(), torch.Generator().manual_seed(1)
    lengths = [n for n in (*(documents or [length]), padding) if n]
    # A short row repeats no token, because without RoPE their scores would tie.
    rows = [torch.randperm(sum(lengths), generator=generator) for _ in range(1 if documents else 2)]
    tokens = torch.stack(rows, dim=1) % example().VOCABULARY
    arguments = {"input_ids": zigzag(tokens, lengths).T.to(device)}
    if documents:
        offsets = torch.tensor([0, *documents], device=device).cumsum(0).int()
        longest = max(lengths)
        packed = arguments["packed_seq_params"] = PackedSeqParams(
            "thd", offsets, offsets, max_seqlen_q=longest, max_seqlen_kv=longest
        )
        if real is not None:
            packed.real_token_mask_q = zigzag(torch.tensor(real), lengths)
    return arguments | {"position_ids": None, "attention_mask": None}


def step(model, arguments):
    """The logits, each layer's logged KL, and the gradients of a loss that is a sum over tokens."""
    dsa = importlib.import_module(DSA)
    scale = torch.tensor(3.0)  # as a schedule would set it
    model.zero_grad()
    with (
        mock.patch.object(dsa.DSAIndexerLossLoggingHelper, "tracker", {}) as tracker,
        mock.patch.object(dsa.DSAIndexerLossAutoScaler, "main_loss_backward_scale", scale),
    ):
        logits = model(**arguments)
        if logits.requires_grad:
            logits.float().sin().sum().backward()
    results = {"logits": logits.detach()} | ({"kl": tracker["values"]} if tracker else {})
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            # A scalar's gradient is a sum that may cancel, and does so exactly while all streams
            # are equal. So the scalars join their module's bias.
            name = "d_" + re.sub(r"(?<=hyper_connection\.)alpha_.*", "bias", name)
            gradients.setdefault(name, []).append(parameter.grad.flatten())
    return results | {name: torch.cat(parts) for name, parts in gradients.items()}


@contextmanager
def no_fallback():
    """Fails whatever reaches Megatron's own top-k, attention, loss or mHC."""
    names = (
        f"{DSA}._compute_index_scores",
        f"{DSA}._unfused_absorbed_dsa_fn",
        f"{DSA}.unfused_dsa_fn",
        f"{MHC}.compute_mappings",
        f"{MHC}._compute_write",
    )
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch(name, side_effect=AssertionError(f"{name} ran")))
        yield


def patched_step(model, arguments):
    """The results of :func:`step`, and how often each of Tercet's operators ran on each backend."""
    with no_fallback(), tercet.record_backends() as plans:
        results = step(model, arguments)
    return results, Counter((plan.operator, plan.backend) for plan in plans)


def before_and_after(model, **inputs):
    expected = step(model, batch(**inputs))
    patch(model)
    return *patched_step(model, batch(**inputs)), expected
