"""What defines a run, and the two default sizes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """Everything but the text that decides the weights after a given number of steps."""

    context: int
    batch: int
    topk: int
    learning_rate: float
    indexer_rate_factor: float  # the indexer chases attention, so it must learn faster
    layers: int  # KDA and sparse attention in turn
    streams: int
    dim: int
    mlp_dim: int
    kda_heads: int
    kda_head_dim: int
    heads: int
    q_rank: int
    kv_rank: int
    head_dim: int
    rope_dim: int
    index_heads: int
    index_head_dim: int
    warm_up_steps: int = 100  # with dense attention, before the indexer picks
    seed: int = 0


SIZES = {
    "small": Settings(
        context=512,
        batch=2,
        topk=32,
        learning_rate=6e-3,
        indexer_rate_factor=2,
        layers=2,
        streams=4,
        dim=96,
        mlp_dim=256,
        kda_heads=3,
        kda_head_dim=32,
        heads=4,
        q_rank=64,
        kv_rank=48,
        head_dim=16,
        rope_dim=16,
        index_heads=4,
        index_head_dim=32,
    ),
    # The head widths of DeepSeek-V3.2 and Kimi Linear, which the sm90 kernels take.
    "large": Settings(
        context=8192,
        batch=1,
        topk=512,
        learning_rate=1e-3,
        indexer_rate_factor=4,
        layers=4,
        streams=4,
        dim=512,
        mlp_dim=1536,
        kda_heads=8,
        kda_head_dim=128,
        heads=32,
        q_rank=256,
        kv_rank=512,
        head_dim=128,
        rope_dim=64,
        index_heads=32,
        index_head_dim=128,
    ),
}
STEPS = {"small": 600, "large": 600}
