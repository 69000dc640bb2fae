"""Running the scanner's tasks on several cores, or on the caller's executor, with results in order."""

from __future__ import annotations

import gc
import mmap
import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, NamedTuple

from preflight.corpus.lines import BLOCK_BYTES
from preflight.corpus.tokens import Tokenizer
from preflight.errors import PreflightError
from preflight.units import MiB

PARALLEL_BYTES = 3 * MiB  # below this, starting workers costs more than they save
MAX_LOCAL_WORKERS = 16
EXECUTOR_WINDOW = 64


@dataclass
class Task:
    """``function(data, tokenizer)``. ``tag`` stays in this process and comes back with the result."""

    function: Callable[[Any, Tokenizer], Any]
    data: Any
    tag: Any = None
    run_here: bool = False
    needs_fork: bool = False  # it uses what only this process and its forks have


def run_in_order(
    tasks: Iterable[Task], tokenizer: Tokenizer, executor: Executor | None, parallel: bool
) -> Generator[tuple[Any, Future[Any]], None, None]:
    """Yield each task's tag and finished future, with a bounded number of tasks in flight."""
    workers = _local_workers() if parallel and executor is None else 1
    window = EXECUTOR_WINDOW if executor is not None else 3 * workers if workers > 1 else 1
    pending: deque[tuple[object, Future[Any]]] = deque()
    with ExitStack() as stack:
        pool = stack.enter_context(closing(_ForkedPool(workers, tokenizer))) if workers > 1 else None
        stack.callback(lambda: [future.cancel() for _, future in pending])
        try:
            for task in tasks:
                if executor is not None and not (task.run_here or task.needs_fork):
                    future = executor.submit(task.function, task.data, tokenizer)
                else:
                    future = pool.submit(task) if pool and not task.run_here else _run_here(task, tokenizer)
                pending.append((task.tag, future))
                if len(pending) >= window:
                    yield _finished(*pending.popleft())
            while pending:
                yield _finished(*pending.popleft())
        except BrokenExecutor:
            raise PreflightError("A scanning process died, perhaps for lack of memory. Run the scan again.") from None


def _finished(tag: object, future: Future[Any]) -> tuple[object, Future[Any]]:
    if isinstance(error := future.exception(), BrokenExecutor):
        raise error
    return tag, future


def _run_here(task: Task, tokenizer: Tokenizer) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        future.set_result(task.function(task.data, tokenizer))
    except Exception as error:
        future.set_exception(error)
    return future


def _local_workers() -> int:
    # Spawned workers would import the user's training script again, and a daemon may have no children.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return min(len(os.sched_getaffinity(0)), MAX_LOCAL_WORKERS) if can_fork else 1


class _Failure(NamedTuple):
    error: Exception
    traceback: str  # which pickling loses


class _ForkedPool:
    """Each worker has its own connection, which ends when it dies; a shared queue would wait for it for ever.

    Blocks go through shared memory, since a pipe would cost as much as decoding them.
    """

    def __init__(self, workers: int, tokenizer: Tokenizer) -> None:
        self._size, self._tokenizer = workers, tokenizer
        self._workers: list[tuple[BaseProcess, Connection]] = []
        self._idle: SimpleQueue[tuple[Connection, mmap.mmap]] = SimpleQueue()
        self._threads = ThreadPoolExecutor(workers)

    def submit(self, task: Task) -> Future[Any]:
        while len(self._workers) < self._size:
            (ours, theirs), slot = multiprocessing.Pipe(), mmap.mmap(-1, 2 * BLOCK_BYTES)
            process = multiprocessing.get_context("fork").Process(target=self._serve, args=(theirs, slot), daemon=True)
            self._workers.append((process, ours))
            with theirs, warnings.catch_warnings():
                # The workers only decode, and take no lock that another thread could hold.
                warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
                process.start()
            self._idle.put((ours, slot))
        return self._threads.submit(self._call, task)

    def close(self) -> None:
        started = [process for process, _ in self._workers if process.pid]
        for process in started:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in started:
            process.join()

    def _call(self, task: Task) -> object:
        (connection, slot), data = self._idle.get(), task.data
        try:
            if isinstance(data, bytes) and len(data) <= len(slot):
                data = slice(len(data))
                slot[data] = task.data
            connection.send((task.function, data))
            result = connection.recv()
        except (EOFError, OSError):
            raise BrokenExecutor from None
        finally:
            self._idle.put((connection, slot))
        if isinstance(result, _Failure):
            raise result.error from RuntimeError(f"in a worker:\n{result.traceback}")
        return result

    def _serve(self, connection: Connection, slot: mmap.mmap) -> None:
        for _, parents_end in self._workers:
            parents_end.close()  # so that the parent's death ends this worker
        gc.freeze()  # collecting the parent's objects would only copy their pages
        gc.set_threshold(100_000)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent shuts the pool down
        with suppress(EOFError, OSError):
            while True:
                function, data = connection.recv()
                try:
                    result = function(memoryview(slot)[data] if isinstance(data, slice) else data, self._tokenizer)
                except Exception as error:
                    result = _Failure(error, traceback.format_exc())
                connection.send(result)
