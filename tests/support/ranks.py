"""Runs a function on several real processes, joined by gloo on the loopback interface.

    def total(group, x):  # at module level, so that a rank can import it
        dist.all_reduce(x, group=group)
        return x

    def test_total(ranks):
        assert ranks.run(total, torch.ones(1), on=(1, 3)) == [2, 2]

Arguments and results are pickled, so every rank has its own copy. All ranks share ``cuda:0``.
"""

import io
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import emulator
from support.backends import EMULATED

WORLD_SIZE = 4
TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Failure:
    """Stands for the result of a rank that raised, died or gave no answer."""

    rank: int  # in the world
    kind: str  # "raised", "died" or "hung"
    details: str = ""

    def __str__(self):
        return f"rank {self.rank} {self.kind}\n{self.details}"


def fork_server():
    """A source of processes that imports PyTorch once, not once a rank."""
    context = multiprocessing.get_context("forkserver")
    # These imports may ask for the GPU's driver, which does not survive a fork.
    further = [] if torch.cuda.is_available() else ["tercet.cli.train", "torch._dynamo"]
    context.set_forkserver_preload(["pytest", "torch", *further])
    return context


class Ranks:
    """A pool of processes. It starts on first use, and again after a rank has failed."""

    def __init__(self):
        self._processes, self._pipes, self._groups, self._folder = [], [], set(), None

    def run(self, function, /, *args, on, timeout=TIMEOUT_SECONDS, **kwargs):
        """Each rank's ``function(group, *args, **kwargs)``, in the order of the group.

        ``on`` is a count of ranks, or the world's ranks that form a subgroup, such as ``(1, 3)``.
        A failure on any rank fails the test at once, with that rank's traceback.
        """
        results = self._call(on, (function, args, kwargs), timeout, stop_at_failure=True)
        if failures := [result for result in results if isinstance(result, Failure)]:
            pytest.fail("\n".join(map(str, failures)), pytrace=False)
        return results

    def attempt(self, function, /, *args, on, timeout=TIMEOUT_SECONDS, **kwargs):
        """Like :meth:`run`, but waits for every rank, and returns each :class:`Failure`."""
        return self._call(on, (function, args, kwargs), timeout, stop_at_failure=False)

    def close(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self._folder:
            self._folder.cleanup()
        self.__init__()

    def _start(self):
        context = fork_server()
        self._folder = tempfile.TemporaryDirectory(prefix="tercet-ranks-")
        store = Path(self._folder.name, "store")
        for rank in range(WORLD_SIZE):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _call(self, on, call, timeout, stop_at_failure):
        members = tuple(range(on)) if isinstance(on, int) else tuple(on)
        if not members or list(members) != sorted(set(members) & set(range(WORLD_SIZE))):
            raise ValueError(f"on must be ascending ranks below {WORLD_SIZE}, got {on}")
        message, healthy = _pack((members, call)), False
        try:
            if members not in self._groups:
                self._form(members)
            results = self._exchange(members, message, timeout, stop_at_failure)
            healthy = not any(isinstance(result, Failure) for result in results)
            return results
        finally:
            if not healthy:  # a group that missed a message cannot be used again
                self.close()

    def _form(self, members):
        """Every rank of the world takes part in making a group."""
        if not self._processes:
            self._start()
        message = _pack((members, None))
        if any(failures := self._exchange(range(WORLD_SIZE), message, TIMEOUT_SECONDS, True)):
            raise RuntimeError("\n".join(str(failure) for failure in failures if failure))
        self._groups.add(members)

    def _exchange(self, members, message, timeout, stop_at_failure):
        waiting, results = {self._pipes[rank]: rank for rank in members}, {}
        for pipe in waiting:
            pipe.send_bytes(message)
        deadline = time.monotonic() + timeout
        while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    results[rank] = _unpack(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    results[rank] = Failure(rank, "died")
            if stop_at_failure and any(isinstance(x, Failure) for x in results.values()):
                return list(results.values())
        silence = f"no answer in {timeout} s"
        return [results.get(rank, Failure(rank, "hung", silence)) for rank in members]


def _pack(value):
    """Plain pickle cannot load FP8 tensors."""
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _unpack(message):
    return torch.load(io.BytesIO(message), weights_only=False)


def _serve(rank, store, pipe):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # pytest handles it, and closes the pool
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if EMULATED:
        emulator.enable()
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    files = dist.FileStore(str(store), WORLD_SIZE)
    dist.init_process_group("gloo", store=files, rank=rank, world_size=WORLD_SIZE, timeout=timeout)
    groups = {}
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            members, call = _unpack(message)
            if call is None:
                whole = len(members) == WORLD_SIZE
                group = dist.group.WORLD if whole else dist.new_group(list(members), timeout)
                groups[members], result = group, None
            else:
                function, args, kwargs = call
                result = function(groups[members], *args, **kwargs)
            reply = _pack(result)
        except BaseException:  # pytest's own failures are not Exceptions
            reply = _pack(Failure(rank, "raised", traceback.format_exc()))
        pipe.send_bytes(reply)
