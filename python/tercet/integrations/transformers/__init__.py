"""Runs Hugging Face transformers' models on Tercet's kernels."""

from tercet.integrations.transformers import _release  # noqa: F401  (first, for its error)
from tercet.integrations.transformers._patch import Report, indexer_kl, patch

__all__ = ["Report", "indexer_kl", "patch"]
