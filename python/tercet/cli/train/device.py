"""Chooses the device, and sets it up for a run."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tercet._library import built_backends
from tercet.cli.errors import UserError


def choose_device(name: str, backend: str, local_rank: int) -> tuple[torch.device, str]:
    """The device for ``--device`` and ``--backend``, and its description.

    Unless one is named, a machine's ranks take its cards in turn.
    """
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", name):
        raise UserError(f"--device must be auto, cpu, cuda or cuda:N, got {name!r}")
    needs_gpu = name.startswith("cuda") or backend in ("sm90", "cuda")
    needs_cpu = "cpu" in (name, backend)
    if needs_gpu and needs_cpu:
        raise UserError(f"--backend {backend} does not run on --device {name}")
    cpu = torch.device("cpu"), f"CPU, {torch.get_num_threads()} thread(s), fp32"
    if needs_cpu:
        return cpu
    index = int(name.partition(":")[2] or local_rank % max(torch.cuda.device_count(), 1))
    if (obstacle := _obstacle(index, backend)) is None:
        return torch.device("cuda", index), f"{torch.cuda.get_device_name(index)}, bf16 autocast"
    if needs_gpu:
        raise UserError(f"cannot train on a GPU: {obstacle}")
    return cpu[0], f"{cpu[1]} ({obstacle})"


def _obstacle(index: int, backend: str) -> str | None:
    """Why this GPU cannot be used."""
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA device"
    if index >= (count := torch.cuda.device_count()):
        return f"there is no cuda:{index} among the {count} CUDA device(s)"
    if torch.cuda.get_device_capability(index) < (8, 0):
        return f"{torch.cuda.get_device_name(index)} is older than sm_80"
    if backend != "reference" and "cuda" not in built_backends():
        return "Tercet was built without nvcc, so it has no GPU kernels"
    return None


@contextmanager
def running_on(device: torch.device, deterministic: bool) -> Iterator[None]:
    """Makes the device current, and its arithmetic repeatable on request or if it is a CPU."""
    before = torch.get_deterministic_debug_mode()
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if deterministic or device.type == "cpu":
        torch.set_deterministic_debug_mode("error")
    try:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise UserError(
                f"{device} is out of memory; lower --batch, --context or --topk"
            ) from None
        raise
    finally:
        torch.set_deterministic_debug_mode(before)
