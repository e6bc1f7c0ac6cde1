"""The Hopper kernels run on the tensor cores. Needs a build with CUDA, but no GPU."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tercet
from tercet import _library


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


def test_every_hopper_kernel_has_hgmma():
    if "sm90" not in tercet.built_backends():
        pytest.skip("needs a build with CUDA")
    kernels = [(name, code) for name, code in disassemble(_library.path) if "sm90" in name]
    assert [name for name, code in kernels if "HGMMA" not in code] == []
    operators = ("index_topk", "sparse_attention", "attention_target", "indexer_loss")
    assert [op for op in operators if not any(op in name for name, _ in kernels)] == []
