"""Runs Megatron-Core's DeepSeek Sparse Attention and mHC on Tercet's kernels."""

from tercet.integrations.megatron._patch import Report, patch

__all__ = ["Report", "patch"]
