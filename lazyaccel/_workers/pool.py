"""A process pool whose workers are clean, replaceable, and held to a memory limit."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from itertools import islice
from multiprocessing import resource_tracker, spawn
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar

from .._child import Child, ChildError
from .._detect import device_count
from .._errors import LazyAccelError
from .._host.memory import available_memory
from . import in_worker
from .context import Names, can_have_template, module_names
from .in_worker import HEAVY, LIGHT, MESSAGE_LIMIT, RETURNED, decode, encode, run_chunk
from .launch import backend_to_pin, checked_integer, pinned_envs
from .sending import PreloadError, WorkerTraceback, current_settings, is_importing_main

_KILLED = -9  # by SIGKILL
_TIME_TO_ABORT = 2.0  # seconds

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class TooHeavyError(LazyAccelError, ValueError):
    """A job needs more memory than the whole pool may use."""


class Pool(Executor):
    """Like ProcessPoolExecutor with "spawn", but a worker's death fails only its own job.

    `pin=True` gives each worker `per_worker` devices of `backend` to itself, and by default
    starts as many workers as that allows. With `share`, there may be more. `memory_limit` is the
    bytes that the jobs given to `submit_heavy` may need together; by default, what the machine and
    its cgroup have free now. With `preload` or `import_once`, workers start in milliseconds, from
    a template like `get_context`'s that lasts as long as the pool.

    Example:
        >>> with lazyaccel.Pool(pin=True, preload=["torch"]) as pool:
        ...     losses = list(pool.map(train, seeds))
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
        share: bool = False,
        preload: Iterable[str] = (),
        import_once: Iterable[str] = (),
    ) -> None:
        if max_workers is not None:
            max_workers = checked_integer("max_workers", max_workers, least=1)
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be callable, not {initializer!r}")
        if not pin and (backend is not None or per_worker != 1 or share):
            raise ValueError("backend, per_worker and share say how to pin devices: add pin=True")
        if pin and not is_importing_main():  # A worker's copy of a global pool is never used.
            backend = backend_to_pin(backend)
            pinnings = pinned_envs(max_workers, backend, per_worker, share)
            pinnings = pinnings or [{}] * (max_workers or device_count(backend) or _cpu_count())
        else:
            pinnings = [{}] * (max_workers or _cpu_count())
        self._memory_limit = (
            available_memory()
            if memory_limit is None
            else _size("memory_limit", memory_limit, least=1)
        )
        modules = module_names("preload", preload), module_names("import_once", import_once)
        make_recipe = partial(Recipe, *modules, initializer, tuple(initargs))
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
        """Like `submit`, but wait until `memory` bytes of the pool's limit are free.

        Example:
            >>> future = pool.submit_heavy(8 * 2**30, train, seed)
        """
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
        if checked_integer("chunksize", chunksize, least=1) == 1:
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
        self._retired = 0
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
        """Kill the workers, which the terminal's Ctrl-C does not reach."""
        if self._pid == os.getpid():
            self._jobs.drop_waiting()
            for worker in self._workers:
                worker.abort()
            if self._recipe and self._recipe.template:
                self._recipe.template.kill()

    def _add_worker(self) -> None:
        self._recipe = self._recipe or self._make_recipe()
        pinning = self._pinnings[len(self._workers)]
        self._workers.append(Worker(self._jobs, self._recipe, pinning, self._break, self._retire))
        try:
            self._workers[-1].start()
        except BaseException:  # out of threads, or Ctrl-C
            if self._workers[-1] not in threading.enumerate():
                self._workers.pop()
            raise

    def _retire(self) -> None:
        """Each worker calls this as it ends, and the last one frees the template."""
        with self._jobs.changed:
            self._retired += 1
            is_last = self._retired == len(self._workers)
        if is_last and self._recipe and self._recipe.template:
            self._recipe.template.close()

    def _break(self, error: BrokenPoolError) -> None:
        self._broken = error
        self._jobs.drop_waiting(error)


def _cpu_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _size(name: str, value: float, *, least: int) -> int:
    if isinstance(value, float) and least <= value < float("inf"):  # 5e9, or 0.8 * total
        value = int(value)
    return checked_integer(f"{name}, in bytes,", value, least=least)  # type: ignore[arg-type]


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


# Each worker is a thread here that feeds a process, and replaces it when it dies.


class BrokenPoolError(LazyAccelError, BrokenProcessPool):
    """No worker can start. Code written for the standard pool catches this too."""


class Recipe:
    """How to start a worker. It is fixed once, so a replacement is the same as the original."""

    def __init__(
        self,
        preload: Names,
        import_once: Names,
        initializer: Callable[..., object] | None,
        args: tuple[Any, ...],
    ) -> None:
        self._variables, self._settings = dict(os.environ), current_settings("PoolWorker")
        self.template: Any = None
        if sys.platform == "linux" and (preload or import_once) and can_have_template():
            from .preloading import Plan
            from .template import Template

            self.template = Template(Plan(preload, import_once), own_session=True)
        self._pickle = initializer and partial(_call, in_worker.initialize, initializer, args)
        # The first is made now, so that what cannot be pickled fails the first submit().
        self._unused = [self._pickle()] if self._pickle else []

    def start(self, pinning: dict[str, str]) -> Child:
        target, variables = f"{in_worker.__name__}:serve", {**self._variables, **pinning}
        if self.template:
            child: Child = self.template.start_child(target, self._settings, variables)
            return child
        # Windows has no resource tracker, and in a frozen application it would be the application.
        has_tracker = os.name == "posix" and not getattr(sys, "frozen", False)
        tracker = resource_tracker.getfd() if has_tracker else None
        return Child(
            target,
            has_tracker,
            env={**dict.fromkeys(os.environ), **variables},
            python=os.fsdecode(spawn.get_executable() or ""),
            stdin=subprocess.DEVNULL if tracker is None else tracker,
            stdout=None,
            stderr=None,
        )

    def steps(self) -> Iterator[tuple[str, Callable[[], bytes]]]:
        """What a new worker does first: a name for errors, and a function that makes the call."""
        basics, main = self._settings.for_a_fork() if self.template else self._settings
        yield "taking the parent's path and folder", partial(_call, spawn.prepare, basics)
        for name in [*(self.template.plan.for_workers if self.template else ()), "__main__"]:
            step = "importing the main script" if name == "__main__" else f"importing {name!r}"
            yield step, partial(_call, None, name, main)
        if self._pickle:
            yield "the initializer", self._initialization

    def _initialization(self) -> bytes:
        try:
            return self._unused.pop()
        except IndexError:  # A pickled tensor or pipe end can be loaded only once.
            assert self._pickle
            return self._pickle()


class Worker(threading.Thread):
    """One place in the pool. Its process starts when it first has a job."""

    def __init__(
        self,
        jobs: JobQueue,
        recipe: Recipe,
        pinning: dict[str, str],
        break_pool: Callable[[BrokenPoolError], None],
        retire: Callable[[], None],
    ) -> None:
        super().__init__(name="lazyaccel.Pool", daemon=True)
        self._jobs, self._recipe, self._pinning = jobs, recipe, pinning
        self._break_pool, self._retire = break_pool, retire
        self._child: Child | None = None
        self._aborted = False

    def run(self) -> None:
        try:
            while job := self._jobs.take():
                self._settle(job)
                del job  # Its arguments and result must not live as long as the next wait.
            self._dismiss_child()
        finally:
            self._discard_child()
            self._retire()

    def abort(self) -> None:
        """From any thread: kill the process, and start no other."""
        self._aborted = True
        if child := self._child:
            child.kill()

    def wait(self) -> None:
        """After Ctrl-C the wait is bounded: it may have left locked what this thread needs."""
        while self.is_alive() and not self._aborted:
            self.join(0.2)  # An endless wait would miss a Ctrl-C that comes just as it begins.
        if self.is_alive():
            self.join(_TIME_TO_ABORT)

    def _settle(self, job: Job) -> None:
        try:
            value, error = self._attempt(job)
        except BaseException as failure:  # Pickling runs the user's code.
            value, error = None, failure
        self._jobs.release(job)
        with suppress(BaseException):  # A callback's sys.exit() must not strand the other jobs.
            if error is None:
                job.future.set_result(value)
            else:
                job.future.set_exception(error)

    def _attempt(self, job: Job) -> tuple[Any, BaseException | None]:
        message = encode(HEAVY if job.memory else LIGHT, job.call)
        try:
            child = self._deliver(message)
            del message  # It may be large.
            reply = child.receive(MESSAGE_LIMIT)
        except BaseException as error:
            self._discard_child()
            if not isinstance(error, ChildError):
                raise
            return None, self._explain(job, error)
        return _outcome(reply)

    def _deliver(self, message: bytes) -> Child:
        if self._child is not None:
            try:
                return _hand_over(self._child, message)
            except ChildError:  # It died while idle, which is no fault of this job.
                self._discard_child()
        return _hand_over(self._start_child(), message)

    def _start_child(self) -> Child:
        try:
            self._child = self._recipe.start(self._pinning)
        except PreloadError as failure:
            self._give_up(str(failure), failure)
        if self._aborted:
            self._child.kill()
        for step, pickle_call in self._recipe.steps():
            try:
                message = pickle_call()
            except Exception as failure:
                self._give_up(f"pickling {step} or its arguments {_raised(failure)}", failure)
            too_early, error = _outcome(_hand_over(self._child, message).receive(MESSAGE_LIMIT))
            if error is not None:
                self._give_up(f"{step} {_raised(error)}", error)
            if too_early:  # Only an import returns anything.
                self._recipe.template.plan.end_before(too_early)
                self._dismiss_child()
                return self._start_child()
        return self._child

    def _give_up(self, reason: str, error: BaseException) -> NoReturn:
        broken = BrokenPoolError(f"the pool cannot start a worker: {reason}")
        broken.__cause__ = error
        self._break_pool(broken)
        raise broken

    def _dismiss_child(self) -> None:
        if self._child is not None:
            with suppress(ChildError):
                self._child.send(b"")
            self._child.let_finish()

    def _discard_child(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.close()

    def _explain(self, job: Job, error: ChildError) -> LazyAccelError:
        function = job.call[0]
        name = getattr(function, "__qualname__", type(function).__name__)
        text = f"the worker for {name}() {error}."
        if self._aborted:
            text = f"the worker for {name}() was stopped by Ctrl-C."
        elif error.returncode == _KILLED:
            text += " If memory ran out, say what such jobs need with submit_heavy()."
        return LazyAccelError(text)


def _raised(error: BaseException) -> str:
    return f"raised {type(error).__name__}: {error}"


def _call(function: Callable[..., Any] | None, *args: Any) -> bytes:
    return encode(LIGHT, (function, args, {}))


def _hand_over(child: Child, message: bytes) -> Child:
    child.send(message)
    child.receive(0)
    return child


def _outcome(reply: bytes) -> tuple[Any, BaseException | None]:
    if reply.startswith(RETURNED):
        return decode(reply), None
    text, pickled = decode(reply)
    try:
        error = decode(pickled)
        error.__cause__ = WorkerTraceback(f"\n{text}")
    except Exception:
        error = LazyAccelError(f"the job raised an exception that cannot be pickled:\n{text}")
    return None, error


# Deciding which job may start next.


class _Condition(threading.Condition):
    """Ctrl-C cannot leave it locked, since `with` calls the lock itself and runs no Python code."""

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))


class Job(NamedTuple):
    number: int
    future: Future[Any]
    call: Call
    memory: int


class JobQueue:
    """Hands jobs out oldest first, except that light ones pass a heavy one that does not fit.

    Nothing heavy passes it, so the memory that it waits for can only grow.
    """

    def __init__(self, memory: int) -> None:
        self.changed = _Condition()
        self.closed = False
        self._free = memory
        self._light: deque[Job] = deque()
        self._heavy: deque[Job] = deque()
        self._submitted = self._running = 0

    def __len__(self) -> int:
        """How many jobs are waiting or running."""
        return len(self._light) + len(self._heavy) + self._running

    def put(self, call: Call, memory: int) -> Future[Any]:
        future: Future[Any] = Future()
        # Ctrl-C inside result() could leave the standard condition locked. The thread that feeds a
        # worker would then wait for it for ever, and a program that handles Ctrl-C would hang.
        future._condition = _Condition()
        if memory:
            future.add_done_callback(self._wake_if_cancelled)
        with self.changed:
            self._submitted += 1
            line = self._heavy if memory else self._light
            line.append(Job(self._submitted, future, call, memory))
            try:
                self.changed.notify()
            except BaseException:  # Interrupted half way, it would waste a later wake-up.
                self.changed.notify_all()
                raise
        return future

    def take(self) -> Job | None:
        """Wait for a job and mark it as running. None means that there will be no more."""
        with self.changed:
            while True:
                if line := self._next_line():
                    job = line.popleft()
                    if self._heavy or self.closed:  # The next may fit too, or this was the last.
                        self.changed.notify_all()
                    if job.future.set_running_or_notify_cancel():
                        self._free -= job.memory
                        self._running += 1
                        return job
                elif self.closed and not self._heavy:
                    return None
                else:
                    self.changed.wait()

    def release(self, job: Job) -> None:
        """Give back what a job that has ended was holding."""
        with self.changed:
            self._free += job.memory
            self._running -= 1
            if job.memory:
                self.changed.notify()

    def close(self) -> None:
        """Let the takers go once the waiting jobs are gone."""
        with self.changed:
            self.closed = True
            self.changed.notify_all()

    def drop_waiting(self, error: Exception | None = None) -> None:
        """Close, and fail the waiting jobs with `error`, or else cancel them."""
        with self.changed:
            jobs = [*self._light, *self._heavy]
            self._light.clear()
            self._heavy.clear()
            self.close()
        for job in jobs:  # outside the lock, since this runs the futures' callbacks
            if error is None:
                job.future.cancel()
            if job.future.set_running_or_notify_cancel():
                job.future.set_exception(error)

    def _next_line(self) -> deque[Job]:
        if not self._heavy:
            return self._light
        first = self._heavy[0]
        if first.memory > self._free and not first.future.cancelled():
            return self._light
        if self._light and self._light[0].number < first.number:
            return self._light
        return self._heavy

    def _wake_if_cancelled(self, future: Future[Any]) -> None:
        if future.cancelled():  # It may have been holding smaller jobs back.
            with self.changed:
                self.changed.notify()


_crews: weakref.WeakSet[_Crew] = weakref.WeakSet()  # Each lives as long as its pool or a worker.
_exiting: set[int] = set()  # A forked child has a main thread of its own.

# As for the standard pools, jobs finish before any `atexit` handler takes away what they need.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
