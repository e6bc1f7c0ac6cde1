"""Tiny transformers models whose top-k and windows drop keys within a few dozen tokens."""

import copy
import functools

import torch
import transformers

from tercet.integrations.transformers import patch

VOCABULARY = 64
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_experts_per_tok": 2,
    "num_local_experts": 2,  # every token takes every expert, so rounding cannot reroute it
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
LATENT = {
    "intermediate_size": 32,
    "num_key_value_heads": 2,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 12,
    "n_group": 1,
    "topk_group": 1,
    "mlp_layer_types": ["dense", "sparse"],
}
# With few heads, many scores are exactly zero, and torch.topk breaks ties as it likes.
INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 6}
DELTA = {"linear_num_heads": 2, "linear_head_dim": 8}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
SHARED = {"indexer_types": ["full", "shared"]}
CONFIGS = {
    "deepseek_v32": LATENT | INDEXER | {"rope_parameters": YARN},
    "glm_moe_dsa": LATENT | INDEXER | SHARED,
    "axk2": LATENT | INDEXER,
    "hy_v4": LATENT | INDEXER | SHARED,
    "kimi_linear": LATENT
    | DELTA
    | {"q_lora_rank": None, "layer_types": ["linear_attention", "full_attention"]},
    "deepseek_v4": INDEXER
    | {
        "num_hidden_layers": 3,
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ],
        "mlp_layer_types": ["moe"] * 3,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6},
        "index_topk": 2,
        "sliding_window": 5,
        "head_dim": 16,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 8,
        "hc_sinkhorn_iters": 3,
    },
    "glm5_next": LATENT
    | INDEXER
    | DELTA
    | {
        "layer_types": ["linear_attention", "deepseek_sparse_attention"],
        "qk_rope_head_dim": 0,
        "index_kpool": 3,
        "hc_sinkhorn_iters": 3,
    },
}
TYPES = list(CONFIGS)
WITH_INDEXER = [name for name in TYPES if name != "kimi_linear"]


def build(model_type, **changes):
    """A stock model in training mode, in which every parameter matters."""
    torch.manual_seed(0)
    settings = copy.deepcopy(COMMON | CONFIGS[model_type] | changes)
    if model_type == "glm5_next":
        widths = ("hidden_size", "out_hidden_size", "intermediate_size")
        vision = dict.fromkeys((*widths, "projection_intermediate_size"), 8)
        vision |= {"depth": 1, "num_heads": 1, "patch_size": 2}
        config = transformers.Glm5NextConfig(text_config=settings, vision_config=vision)
        model = transformers.Glm5NextForConditionalGeneration(config)
        model.model.visual.requires_grad_(False)
    else:
        config = transformers.AutoConfig.for_model(model_type, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1 and "A_log" not in name:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            else:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.train()


_built = functools.cache(build)


def stock(model_type):
    return copy.deepcopy(_built(model_type))


def patched(model_type, **options):
    model = stock(model_type)
    patch(model, **options)
    return model


def tokens(*shape, seed=0):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def gradients(model, loss):
    """The gradient of every parameter that gets one."""
    model.zero_grad()
    loss.backward()
    return {f"d_{name}": p.grad for name, p in model.named_parameters() if p.grad is not None}


def step(model, ids, **inputs):
    output = model(ids, labels=ids, **inputs)
    return {"logits": output.logits, "loss": output.loss} | gradients(model, output.loss)
