"""Running the scanner's tasks on several cores, or on the caller's executor, with results in order."""

from __future__ import annotations

import gc
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, cast

from preflight.corpus.tokens import Tokenizer
from preflight.errors import PreflightError
from preflight.units import MiB

PARALLEL_BYTES = 3 * MiB  # below this, starting workers costs more than they save
MAX_LOCAL_CORES = 16
QUEUED_BLOCKS = 3  # for each worker, so that it stays busy while this process does one itself
SLOT_BYTES = 16 * MiB  # only the part that is used takes memory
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
    cores = _local_cores() if parallel and executor is None else 1
    window = EXECUTOR_WINDOW if executor is not None else 2 * QUEUED_BLOCKS * cores if cores > 1 else 1
    pending: deque[tuple[object, Future[Any]]] = deque()
    with ExitStack() as stack:
        pool = stack.enter_context(closing(_ForkedPool(cores - 1, tokenizer))) if cores > 1 else None

        def oldest() -> tuple[object, Future[Any]]:
            tag, future = pending.popleft()
            while pool and not future.done():
                pool.collect(timeout=None)
            if isinstance(error := future.exception(), BrokenExecutor):
                raise error
            return tag, future

        stack.callback(lambda: [future.cancel() for _, future in pending])
        try:
            for task in tasks:
                if executor is not None and not (task.run_here or task.needs_fork):
                    future = executor.submit(task.function, task.data, tokenizer)
                else:
                    future = pool.submit(task) if pool and not task.run_here else _run_here(task, tokenizer)
                pending.append((task.tag, future))
                if len(pending) >= window:
                    yield oldest()
            while pending:
                yield oldest()
        except BrokenExecutor:
            raise PreflightError("A scanning process died, perhaps for lack of memory. Run the scan again.") from None


def _run_here(task: Task, tokenizer: Tokenizer) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        future.set_result(task.function(task.data, tokenizer))
    except Exception as error:
        future.set_exception(error)
    return future


def _local_cores() -> int:
    # Spawned workers would import the user's training script again, and a daemon may have no children.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return min(len(os.sched_getaffinity(0)), MAX_LOCAL_CORES) if can_fork else 1


class _Failure(NamedTuple):
    error: Exception
    traceback: str  # which pickling loses


@dataclass
class _Worker:
    process: BaseProcess
    connection: Connection
    slots: list[mmap.mmap]
    futures: deque[Future[Any]] = field(default_factory=deque)
    finished: int = 0


class _ForkedPool:
    """Workers for all cores but one. This process does a task itself when their queues are full.

    Each has its own connection, which ends when it dies; a shared queue would wait for it for ever. Tasks and results
    go through shared memory, since a pipe would cost as much as decoding them.
    """

    def __init__(self, size: int, tokenizer: Tokenizer) -> None:
        self._size, self._tokenizer = size, tokenizer
        self._workers: list[_Worker] = []

    def submit(self, task: Task) -> Future[Any]:
        while len(self._workers) < self._size:
            self._start_worker()
        self.collect(timeout=0)
        worker = min(self._workers, key=lambda one: len(one.futures))
        block = task.data if isinstance(task.data, bytes) else b""
        # Other tasks can be whole files, and a long queue of those would leave cores idle at the end.
        if len(worker.futures) >= (QUEUED_BLOCKS if block else 2):
            with _collecting_seldom():
                return _run_here(task, self._tokenizer)
        rest = pickle.dumps((task.function, None if block else task.data))
        if len(block) + len(rest) > SLOT_BYTES:
            return _run_here(task, self._tokenizer)
        slot = worker.slots[(worker.finished + len(worker.futures)) % QUEUED_BLOCKS]
        slot[: len(block)], slot[len(block) : len(block) + len(rest)] = block, rest
        with _watching_for_death():
            worker.connection.send(len(block))
        worker.futures.append(future := Future[Any]())
        return future

    def collect(self, timeout: float | None) -> None:
        """Completes the futures whose results have come."""
        busy = {worker.connection: worker for worker in self._workers if worker.futures}
        for connection in wait(busy, timeout):
            worker = busy[cast(Connection, connection)]
            with _watching_for_death():
                result = pickle.loads(worker.connection.recv_bytes() or worker.slots[worker.finished % QUEUED_BLOCKS])
            future, worker.finished = worker.futures.popleft(), worker.finished + 1
            if isinstance(result, _Failure):
                result.error.__cause__ = RuntimeError(f"in a worker:\n{result.traceback}")
                future.set_exception(result.error)
            else:
                future.set_result(result)

    def close(self) -> None:
        started = [worker.process for worker in self._workers if worker.process.pid]
        for process in started:
            process.kill()
        for process in started:
            process.join()

    def _start_worker(self) -> None:
        (ours, theirs), slots = multiprocessing.Pipe(), [mmap.mmap(-1, SLOT_BYTES) for _ in range(QUEUED_BLOCKS)]
        process = multiprocessing.get_context("fork").Process(target=self._serve, args=(theirs, slots), daemon=True)
        self._workers.append(_Worker(process, ours, slots))
        with theirs, warnings.catch_warnings():
            # The workers only decode, and take no lock that another thread could hold.
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            process.start()

    def _serve(self, connection: Connection, slots: list[mmap.mmap]) -> None:
        for worker in self._workers:
            worker.connection.close()  # so that the parent's death ends this worker
        gc.freeze()  # collecting the parent's objects would only copy their pages
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent shuts the pool down
        with suppress(EOFError, OSError), _collecting_seldom():
            for slot in cycle([memoryview(one) for one in slots]):
                size = connection.recv()
                try:
                    function, data = pickle.loads(slot[size:])
                    result = pickle.dumps(function(slot[:size] if size else data, self._tokenizer))
                except Exception as error:
                    result = pickle.dumps(_Failure(error, traceback.format_exc()))
                if len(result) <= SLOT_BYTES:
                    slot[: len(result)], result = result, b""
                connection.send_bytes(result)


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A block makes thousands of objects and no garbage, so Python's usual collections would only cost time."""
    before = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def _watching_for_death() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise BrokenExecutor from None
