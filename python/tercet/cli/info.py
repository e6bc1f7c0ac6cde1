"""``tercet info``: versions, devices, and the backends built."""

import argparse

import torch

from tercet import _library, built_backends
from tercet.cli import machine

_BACKENDS = {
    "sm90": "Hopper cards, in bf16 and fp16 at the models' widths",
    "cuda": "every shape and type, on sm_80 and later",
    "cpu": "every shape and type",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command takes none."""


def run(args: argparse.Namespace) -> None:
    built = built_backends()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices = {str(device): machine.describe(device) for device in (torch.device("cpu"), *gpus)}
    backends = {name: use if name in built else "not built" for name, use in _BACKENDS.items()}
    _section("Versions", machine.versions() | {"Library": str(_library.path)})
    _section("Devices", devices)
    _section("Backends", backends)
    if "cuda" not in built:
        print(
            "This build was made without nvcc, so it takes CPU tensors only.\n"
            "For the GPU backends, put nvcc 12.8 or later on PATH and install Tercet again."
        )
    elif obstacle := machine.gpu_obstacle():
        print(f"Only the cpu backend can run here: {obstacle}.")


def _section(title: str, facts: dict[str, str]) -> None:
    print(title)
    for name, fact in facts.items():
        print(f"  {name:<16}{fact}")
