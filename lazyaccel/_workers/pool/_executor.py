"""The Executor interface: arguments, submitting and shutting down."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from itertools import islice
from typing import Any, ParamSpec, TypeVar

from ..._detect.queries import device_count
from ..._errors import LazyAccelError
from ..launch import meant, pinned_env, whole
from ..sending import is_importing_main
from ..template import child_starter
from ._in_child import run_chunk
from ._jobs import Call, JobQueue
from ._memory import free_memory
from ._worker import BrokenPoolError, Recipe, Worker

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class TooHeavyError(LazyAccelError, ValueError):
    """A job needs more memory than the whole pool may use."""


class Pool(Executor):
    """Like ProcessPoolExecutor with "spawn", but a worker's death fails only its own job.

    `pin=True` gives each worker `per_worker` devices of `backend` to itself, and by default
    starts as many workers as that allows. `memory_limit` is the bytes that the jobs given to
    `submit_heavy` may need together; by default, what the machine and its cgroup have free now.
    With `preload`, workers start in milliseconds, from the template that `get_context` uses.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        memory_limit: int | None = None,
        pin: bool = False,
        backend: str | None = None,
        per_worker: int = 1,
        preload: Iterable[str] = (),
    ) -> None:
        if max_workers is not None:
            max_workers = whole("max_workers", max_workers, least=1)
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be callable, not {initializer!r}")
        if not pin and (backend is not None or per_worker != 1):
            raise ValueError("backend and per_worker choose the devices to pin: add pin=True")
        if pin and not is_importing_main():  # A worker's copy of a global pool is never used.
            pinnings = _pinnings(max_workers, backend, per_worker)
        else:
            pinnings = [{}] * (max_workers or _cpu_count())
        self._memory_limit = (
            free_memory() if memory_limit is None else _size("memory_limit", memory_limit, least=1)
        )
        make_recipe = partial(Recipe, child_starter(preload), initializer, tuple(initargs))
        self._crew = _Crew(pinnings, make_recipe, self._memory_limit or 0)
        weakref.finalize(self, self._crew.shut_down, wait=False)

    def submit(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        """Run `fn(*args, **kwargs)` in the next free worker."""
        return self._crew.submit((fn, args, kwargs), 0)

    def submit_heavy(
        self,
        memory: int,
        fn: Callable[Arguments, Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[Result]:
        """Like `submit`, but wait until `memory` bytes of the pool's limit are free."""
        memory = _size("memory", memory, least=0)
        if self._memory_limit is None:
            raise LazyAccelError("cannot tell how much memory is free: give Pool a memory_limit")
        if memory > self._memory_limit:
            raise TooHeavyError(
                f"this job could never start: it needs {memory:,} bytes, and the pool's "
                f"memory_limit is {self._memory_limit:,}. Split the job, or raise the limit."
            )
        return self._crew.submit((fn, args, kwargs), memory)

    def map(
        self,
        fn: Callable[..., Result],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,  # buffersize, from Python 3.14
    ) -> Iterator[Result]:
        """`map(fn, *iterables)` in the workers, with `chunksize` items to a job."""
        if whole("chunksize", chunksize, least=1) == 1:
            return super().map(fn, *iterables, timeout=timeout, **options)
        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: list(islice(rows, chunksize)), [])
        results = super().map(partial(run_chunk, fn), chunks, timeout=timeout, **options)
        return (result for chunk in results for result in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accept no more jobs. After Ctrl-C, also cancel those waiting and kill those running."""
        if _is_ctrl_c(sys.exc_info()[1]):
            self._crew.abort()
        self._crew.shut_down(wait=wait, cancel=cancel_futures)


class _Crew:
    """What the workers share. It never refers to the Pool, so that a dropped Pool is collected."""

    def __init__(
        self, pinnings: list[dict[str, str]], make_recipe: Callable[[], Recipe], memory_limit: int
    ) -> None:
        self._pinnings, self._make_recipe = pinnings, make_recipe
        self._jobs = JobQueue(memory_limit)
        self._workers: list[Worker] = []
        self._recipe: Recipe | None = None
        self._broken: BrokenPoolError | None = None
        self._pid = os.getpid()
        _crews.add(self)

    def submit(self, call: Call, memory: int) -> Future[Any]:
        if self._pid != os.getpid():
            raise LazyAccelError("this pool belongs to the process that forked: make a new one")
        if is_importing_main():
            raise LazyAccelError(
                "the main script submits jobs while it is imported, and every worker imports it. "
                'Put that code under `if __name__ == "__main__":`.'
            )
        with self._jobs.changed:
            if self._broken is not None:
                raise BrokenPoolError(*self._broken.args) from self._broken.__cause__
            if os.getpid() in _exiting:  # Nothing would wait for the job.
                raise LazyAccelError(
                    "cannot schedule new futures after shutdown: the main thread has ended. "
                    "Have it wait for the thread that submits jobs."
                )
            if self._jobs.closed:
                raise LazyAccelError("cannot schedule new futures after shutdown")
            if len(self._workers) < min(len(self._jobs) + 1, len(self._pinnings)):
                self._add_worker()
            return self._jobs.put(call, memory)

    def shut_down(self, *, wait: bool, cancel: bool = False) -> None:
        if self._pid != os.getpid():
            return
        try:
            if cancel:
                self._jobs.drop_waiting()
            self._jobs.close()
            if wait and threading.current_thread() not in self._workers:  # or it is a callback
                for worker in self._workers:
                    worker.wait()
        except KeyboardInterrupt:
            self.abort()
            raise

    def abort(self) -> None:
        """The terminal's Ctrl-C does not reach the workers, so act for it."""
        if self._pid == os.getpid():
            self._jobs.drop_waiting()
            for worker in self._workers:
                worker.abort()

    def _add_worker(self) -> None:
        self._recipe = self._recipe or self._make_recipe()
        pinning = self._pinnings[len(self._workers)]
        self._workers.append(Worker(self._jobs, self._recipe, pinning, self._break))
        try:
            self._workers[-1].start()
        except BaseException:  # out of threads, or Ctrl-C
            if self._workers[-1] not in threading.enumerate():
                self._workers.pop()
            raise

    def _break(self, error: BrokenPoolError) -> None:
        self._broken = error
        self._jobs.drop_waiting(error)


def _pinnings(workers: int | None, backend: str | None, per_worker: int) -> list[dict[str, str]]:
    backend = meant(backend)
    if not pinned_env(0, backend=backend, per_worker=per_worker):  # no device, or no mask
        return [{}] * (workers or device_count(backend) or _cpu_count())
    places = device_count(backend) // per_worker
    if workers is not None and workers > places:
        raise LazyAccelError(
            f"cannot pin {workers} workers with {per_worker} each: the visible devices are "
            f"enough for {places}. Lower max_workers, or leave it out."
        )
    ranks = range(workers or places)
    return [pinned_env(rank, backend=backend, per_worker=per_worker) for rank in ranks]


def _cpu_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _size(name: str, value: float, *, least: int) -> int:
    if isinstance(value, float) and least <= value < float("inf"):  # 5e9, or 0.8 * total
        value = int(value)
    return whole(f"{name}, in bytes,", value, least=least)  # type: ignore[arg-type]


def _is_ctrl_c(error: BaseException | None) -> bool:
    # Interrupted at a bad moment, Condition.wait() goes on to raise RuntimeError.
    cause = error.__context__ if type(error) is RuntimeError else error
    return isinstance(cause, KeyboardInterrupt)


def _finish_at_exit() -> None:
    _exiting.add(os.getpid())
    # At a prompt, the last exception is not what ended the program.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for crew in list(_crews):
        if _is_ctrl_c(uncaught):
            crew.abort()
        crew.shut_down(wait=True)


_crews: weakref.WeakSet[_Crew] = weakref.WeakSet()  # Each lives as long as its pool or a worker.
_exiting: set[int] = set()  # A forked child has a main thread of its own.

# As for the standard pools, jobs finish before any `atexit` handler takes away what they need.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
