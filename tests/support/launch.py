"""Runs ``tercet`` on several ranks with the environment that torchrun gives them.

It starts faster than torchrun and never ends a rank for another's failure, so ranks must notice.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from support.ranks import fork_server
from tercet.cli import main

TIMEOUT_SECONDS = 240


class Outcome(NamedTuple):
    code: int | None  # None if it hung
    out: str
    err: str


def launch(command_lines, prepare=None):
    """A rank for each command line, in the current folder. It first calls ``prepare(rank)``."""
    context = fork_server()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": len(command_lines), "TORCHELASTIC_USE_AGENT_STORE": True}
    shared |= {"TORCHELASTIC_RUN_ID": "test"}
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_run, args=(rank, shared, line, prepare, Path(folder)))
            for rank, line in enumerate(command_lines)
        ]
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
            return [
                Outcome(p.exitcode, *(Path(folder, f"{rank}.{fd}").read_text() for fd in (1, 2)))
                for rank, p in enumerate(processes)
            ]
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                process.kill()
                process.join()


def _run(rank, shared, command_line, prepare, folder):
    for descriptor in (1, 2):
        os.dup2(os.open(folder / f"{rank}.{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
    variables = shared | {"RANK": rank, "LOCAL_RANK": rank}
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    if prepare:
        prepare(rank)
    sys.exit(main(list(map(str, command_line))))
