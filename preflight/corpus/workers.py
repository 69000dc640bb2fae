"""Running the scanner's tasks on several cores, or on the caller's executor, with results in order."""

from __future__ import annotations

import gc
import mmap
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from preflight.corpus.lines import BLOCK_BYTES
from preflight.corpus.tokenizers import Tokenizer
from preflight.errors import PreflightError

MAX_LOCAL_WORKERS = 16
EXECUTOR_WINDOW = 64
_SLOT_BYTES = 2 * BLOCK_BYTES

_inherited: tuple[mmap.mmap, Tokenizer]  # set in each forked worker


@dataclass
class Task:
    """``function(data, tokenizer)``. ``tag`` stays in this process and comes back with the result."""

    function: Callable[[Any, Tokenizer], Any]
    data: Any
    tag: Any = None
    run_here: bool = False
    needs_fork: bool = False  # it uses what only this process and its forks have


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_order(
    tasks: Iterable[Task], tokenizer: Tokenizer, executor: Executor | None, parallel: bool
) -> Iterator[tuple[Any, Future[Any]]]:
    """Yield each task's tag and finished future, with a bounded number of tasks in flight."""
    with ExitStack() as stack:
        if executor is not None:
            window = EXECUTOR_WINDOW

            def submit(task: Task) -> Future[Any]:
                if task.needs_fork:
                    return _run_here(task, tokenizer)
                return executor.submit(task.function, task.data, tokenizer)

        elif parallel and (workers := _local_workers()) > 1:
            pool = _ForkedPool(workers, tokenizer)
            stack.callback(pool.close)
            window, submit = pool.window, pool.submit
        else:
            window = 1

            def submit(task: Task) -> Future[Any]:
                return _run_here(task, tokenizer)

        pending: deque[tuple[Any, Future[Any]]] = deque()
        stack.callback(lambda: [future.cancel() for _, future in pending])
        try:
            for task in tasks:
                pending.append((task.tag, _run_here(task, tokenizer) if task.run_here else submit(task)))
                if len(pending) >= window:
                    yield _finished(*pending.popleft())
            while pending:
                yield _finished(*pending.popleft())
        except BrokenExecutor:
            raise PreflightError("A scanning process died, perhaps for lack of memory. Run the scan again.") from None


def _finished(tag: Any, future: Future[Any]) -> tuple[Any, Future[Any]]:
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
    import multiprocessing

    # Spawned workers would import the user's training script again, and a daemon may have no children.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return min(usable_cores(), MAX_LOCAL_WORKERS) if can_fork else 1


class _ForkedPool:
    """Hands blocks to its workers through shared memory: a pipe would cost as much as decoding them."""

    def __init__(self, workers: int, tokenizer: Tokenizer) -> None:
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        self.window = 3 * workers
        self._submitted = 0
        self._slots = mmap.mmap(-1, self.window * _SLOT_BYTES)
        context = multiprocessing.get_context("fork")
        self._executor = ProcessPoolExecutor(workers, context, _start_worker, (self._slots, tokenizer))

    def submit(self, task: Task) -> Future[Any]:
        data = task.data
        if isinstance(data, bytes) and len(data) <= _SLOT_BYTES:
            start = self._submitted % self.window * _SLOT_BYTES
            data = slice(start, start + len(data))
            self._slots[data] = task.data
        self._submitted += 1
        with warnings.catch_warnings():
            # The workers only decode, and take no lock that another thread could hold.
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            return self._executor.submit(_run_in_worker, task.function, data)

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


def _start_worker(slots: mmap.mmap, tokenizer: Tokenizer) -> None:
    import multiprocessing

    global _inherited
    _inherited = slots, tokenizer
    gc.freeze()  # collecting the parent's objects would only copy their pages
    gc.set_threshold(100_000)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent shuts the pool down
    parent = multiprocessing.parent_process()

    def exit_with_parent() -> None:
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_in_worker(function: Callable[[Any, Tokenizer], Any], data: Any) -> Any:
    slots, tokenizer = _inherited
    return function(memoryview(slots)[data] if isinstance(data, slice) else data, tokenizer)
