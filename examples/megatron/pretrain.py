"""Trains a small GPT with DeepSeek Sparse Attention and mHC, on Megatron-Core and Tercet.

    torchrun --nproc-per-node 1 pretrain.py

Only the call of ``patch`` concerns Tercet. The layers are Megatron's local ones, so that
Transformer Engine is not needed. With it, take
``get_transformer_block_with_experimental_attention_variant_spec(config)`` for the spec.
"""

import argparse
import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.experimental_attention_variant_module_specs import (
    get_transformer_layer_with_experimental_attention_variant_spec,
)
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, model_parallel_cuda_manual_seed
from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.module import convert_module_to_dtype_except_fp32_marked
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from tercet.integrations.megatron import patch

VOCABULARY = 64

# Attention is 576/512 wide and the indexer 128, as the sm90 kernels need.
SETTINGS = {
    "num_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_pos_emb_head_dim": 64,
    "qk_layernorm": True,
    "normalization": "RMSNorm",
    "rope_type": "rope",
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "use_cpu_initialization": True,
    "transformer_impl": "local",
    "experimental_attention_variant": "dsa",
    "dsa_indexer_n_heads": 8,
    "dsa_indexer_head_dim": 128,
    "dsa_indexer_topk": 32,
    "dsa_indexer_loss_coeff": 0.1,
    "dsa_indexer_use_sparse_loss": True,
    "dsa_indexer_rotate_activation": False,
    "enable_mhc_connections": True,
}


class Linear(torch.nn.Linear):
    """A projection that every rank holds whole. Megatron's own comes from Transformer Engine."""

    def __init__(self, inputs: int, outputs: int, **_: object) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        return super().forward(x), None


class Norm:
    """PyTorch's norm. Megatron's wrapper of it refuses sequence parallelism."""

    def __new__(cls, config: MLATransformerConfig, hidden_size: int, eps: float) -> torch.nn.Module:
        return getattr(torch.nn, config.normalization)(hidden_size, eps)


class Layers(LocalSpecProvider):
    def linear(self) -> type:
        return Linear

    def layer_norm(self, **_: object) -> type:
        return Norm


def layer_specs(config: MLATransformerConfig) -> list:
    layers = get_transformer_layer_with_experimental_attention_variant_spec(config, Layers())
    attention = layers[0].submodules.self_attention.submodules  # one spec for all layers
    attention.linear_q_down_proj = attention.linear_kv_down_proj = ColumnParallelLinear
    return layers


def build(config: MLATransformerConfig, length: int) -> GPTModel:
    spec = TransformerBlockSubmodules(layer_specs(config), layer_norm=Norm)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    model = GPTModel(
        config, spec, VOCABULARY, length, position_embedding_type="none", pg_collection=groups
    )
    convert_module_to_dtype_except_fp32_marked(model, config.params_dtype)
    return model.to(torch.cuda.current_device())


def forward_step(batches, model):
    tokens = next(batches)
    losses = model(tokens[:, :-1], None, None, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {"loss": losses.mean().detach()})


def train(steps: int, length: int, dtype: torch.dtype) -> list[float]:
    """Teaches the model to count. Megatron's schedule adds the indexers' loss."""
    model = build(MLATransformerConfig(**SETTINGS, params_dtype=dtype), length)
    print(patch(model))

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    history = []
    for step in range(steps):
        tokens = (torch.randint(VOCABULARY, (2, 1, 1)) + torch.arange(length + 1)) % VOCABULARY
        results = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(tokens.to(torch.cuda.current_device())),
            model=model,
            num_microbatches=len(tokens),
            seq_length=length,
            micro_batch_size=1,
        )
        optimizer.step()
        optimizer.zero_grad()
        history.append(sum(result["loss"].item() for result in results) / len(results))
        print(f"step {step}: loss {history[-1]:.3f}")
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a Megatron model on Tercet's kernels.")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=1024)
    args = parser.parse_args()

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel()
    model_parallel_cuda_manual_seed(0)
    train(args.steps, args.length, torch.bfloat16)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
