"""The Hopper kernels run on the tensor cores. Needs a build with CUDA, but no GPU."""

import re

import pytest

from support.machine_code import disassembled_kernels

# By operator and name. mHC's products are 24 rows tall, too few for wgmma.
KERNELS = {
    ("index_topk", "scores"): "GMMA",  # QGMMA for FP8
    ("sparse_attention", "forward"): "HGMMA",
    ("sparse_attention", "backward"): "HGMMA",
    ("sparse_attention", "forward_narrow"): "HGMMA",
    ("sparse_attention", "ranges"): "HGMMA",
    ("sink_attention", "fused"): "HGMMA",
    ("sink_attention", "project"): "HGMMA",
    ("sink_attention", "mix"): "HGMMA",
    ("sink_attention", "collect"): "HGMMA",
    ("dense_loss", "sum_over_heads"): "HGMMA",
    ("dense_loss", "attention_statistics"): "HGMMA",
    ("dense_loss", "gradients"): "HGMMA",
    ("attention_target", "target"): "HGMMA",
    ("indexer_loss", "forward"): "HGMMA",
    ("indexer_loss", "backward"): "HGMMA",
    ("kda", "sweep_segment"): "HGMMA",
    ("kda", "chunk_gradients"): "HGMMA",
    ("mhc", "project"): "HMMA",
    ("mhc", "project_backward"): "HMMA",
}


@pytest.mark.parametrize(("operator", "kernel"), KERNELS)
def test_every_instantiation_uses_the_tensor_cores(operator, kernel):
    mangled = re.compile(f"{len(operator)}{operator}.*{len(kernel)}{kernel}I")
    kernels = disassembled_kernels()
    codes = [code for name, code in kernels if mangled.search(name) and "4sm90" in name]
    assert codes
    assert all(KERNELS[operator, kernel] in code for code in codes)
