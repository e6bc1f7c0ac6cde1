"""The Hopper kernels run on the tensor cores. Needs a build with CUDA, but no GPU."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tercet
from tercet import _library

# By operator and name. mHC's products are 24 rows tall, too few for wgmma.
KERNELS = {
    ("index_topk", "scores"): "GMMA",  # QGMMA for FP8
    ("sparse_attention", "forward"): "HGMMA",
    ("sparse_attention", "backward"): "HGMMA",
    ("sparse_attention", "forward_narrow"): "HGMMA",
    ("sparse_attention", "ranges"): "HGMMA",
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


@functools.cache
def disassemble(library):
    """Each kernel's mangled name and sm_90a code, with tools from PyPI or the CUDA toolkit."""
    wheels = [str(folder) for root in sys.path for folder in Path(root).glob("nvidia/*/bin")]
    path = os.pathsep.join([*wheels, os.environ.get("PATH", "")])
    if not all(shutil.which(tool, path=path) for tool in ("cuobjdump", "nvdisasm")):
        pytest.skip("needs cuobjdump and nvdisasm")
    command = ["cuobjdump", "--dump-sass", "--gpu-architecture", "sm_90a", library]
    sass = subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)
    _, *parts = re.split(r"Function : (\S+)", sass)
    return list(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize(("operator", "kernel"), KERNELS)
def test_every_instantiation_uses_the_tensor_cores(operator, kernel):
    if "sm90" not in tercet.built_backends():
        pytest.skip("needs a build with CUDA")
    mangled = re.compile(f"{len(operator)}{operator}.*{len(kernel)}{kernel}I")
    kernels = disassemble(_library.path)
    codes = [code for name, code in kernels if mangled.search(name) and "4sm90" in name]
    assert codes
    assert all(KERNELS[operator, kernel] in code for code in codes)
