"""Layers made of the operators."""

from tercet.nn.indexer import IndexerOutput, LightningIndexer
from tercet.nn.kda import KdaCache, KdaOutput, KimiDeltaAttention
from tercet.nn.mhc import HyperConnection, HyperHead, Streams
from tercet.nn.rope import document_positions
from tercet.nn.sparse_mla import SparseMLA, SparseMLAOutput

__all__ = [
    "HyperConnection",
    "HyperHead",
    "IndexerOutput",
    "KdaCache",
    "KdaOutput",
    "KimiDeltaAttention",
    "LightningIndexer",
    "SparseMLA",
    "SparseMLAOutput",
    "Streams",
    "document_positions",
]
