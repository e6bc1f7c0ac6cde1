"""Runs measurements in a second process, which is replaced if one of them ruins it.

A faulting kernel makes every later CUDA call of its process fail, and a hung one never returns.
"""

import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")
_START_SECONDS = 120  # allowed on top of the timeout, for importing PyTorch


class WorkerError(Exception):
    """A call raised an exception, crashed or ran out of time."""


class Worker:
    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """``function(*args)`` in the worker. All three, and the result, must pickle."""
        try:
            connection = self._connection()
            connection.send((function, args))
            failure, reusable, value = self._receive(connection, self._timeout_seconds)
        except (EOFError, ConnectionError):
            raise WorkerError(f"the process ended with exit code {self.close(wait=5)}") from None
        if not reusable:
            self.close()
        if failure:
            raise WorkerError(failure)
        result: _Result = value
        return result

    def close(self, wait: float = 0) -> int | None:
        """Ends the process unless it ends within ``wait`` seconds, and returns its exit code."""
        if self._running is None:
            return None
        (process, connection), self._running = self._running, None
        connection.close()
        process.join(wait)
        process.kill()
        process.join()
        return process.exitcode

    def _connection(self) -> Connection:
        if self._running is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._running = process, ours
            self._receive(ours, _START_SECONDS + self._timeout_seconds)
        return self._running[1]

    def _receive(self, connection: Connection, seconds: float) -> Any:
        if not connection.poll(seconds):
            self.close()
            raise WorkerError(f"no result within {seconds:g} s")
        return connection.recv()


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it
    with suppress(EOFError, ConnectionError):
        connection.send("ready")
        while True:
            function, args = connection.recv()
            try:
                reply = "", True, function(*args)
            except Exception as error:
                first_line = str(error).strip().partition("\n")[0]
                reply = f"{type(error).__name__}: {first_line}", _gpu_works(), None
            connection.send(reply)


def _gpu_works() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
