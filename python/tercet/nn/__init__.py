"""Layers made of the operators."""

from tercet.nn.indexer import IndexerOutput, LightningIndexer
from tercet.nn.rope import document_positions
from tercet.nn.sparse_mla import SparseMLA, SparseMLAOutput

__all__ = [
    "IndexerOutput",
    "LightningIndexer",
    "SparseMLA",
    "SparseMLAOutput",
    "document_positions",
]
from tercet.nn.kda import *
from tercet.nn.mhc import *
