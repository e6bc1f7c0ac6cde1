"""The library's sm_90a code, read with tools from PyPI or the CUDA toolkit."""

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


def cuobjdump(option, *other_tools):
    if "sm90" not in tercet.built_backends():
        pytest.skip("needs a build with CUDA")
    wheels = [str(folder) for root in sys.path for folder in Path(root).glob("nvidia/*/bin")]
    path = os.pathsep.join([*wheels, os.environ.get("PATH", "")])
    for tool in ("cuobjdump", *other_tools):
        if not shutil.which(tool, path=path):
            pytest.skip(f"needs {tool}")
    command = ["cuobjdump", option, "--gpu-architecture", "sm_90a", _library.path]
    return subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)


def mangled_kernels():
    return re.findall(r"STO_ENTRY\s+(\S+)", cuobjdump("--dump-elf-symbols"))


@functools.cache
def disassembled_kernels():
    """Each kernel's mangled name and code."""
    _, *parts = re.split(r"Function : (\S+)", cuobjdump("--dump-sass", "nvdisasm"))
    return list(zip(parts[::2], parts[1::2], strict=True))
