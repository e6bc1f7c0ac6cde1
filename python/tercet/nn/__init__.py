"""Layers made of the operators."""

from tercet.nn._indexer import IndexerOutput, LightningIndexer
from tercet.nn._kda import KdaCache, KdaOutput, KimiDeltaAttention
from tercet.nn._mhc import HyperConnection, HyperHead, Streams
from tercet.nn._rope import document_positions
from tercet.nn._sparse_mla import SparseMLA, SparseMLAOutput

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
