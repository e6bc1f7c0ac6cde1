"""Facts about the software and the devices that a command runs on."""

import platform
from contextlib import suppress
from pathlib import Path

import torch
import tvm_ffi

import tercet
from tercet._library import native


def versions() -> dict[str, str]:
    found = {
        "Tercet": tercet.__version__,
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
        "apache-tvm-ffi": str(tvm_ffi.__version__),
    }
    if cuda := native.cuda_version():  # 1000 * major + 10 * minor
        found["CUDA"] = f"{cuda // 1000}.{cuda % 1000 // 10}"
    return found


def gpu_obstacle() -> str | None:
    """Why the GPU backends cannot run here, if they cannot."""
    if "cuda" not in tercet.built_backends():
        return "this build has no GPU backends"
    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA"
    return None if torch.cuda.is_available() else "PyTorch finds no CUDA device"


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    threads = torch.get_num_threads()
    return f"{_processor()}, {threads} thread{'s' * (threads != 1)}"


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
