"""The parent's side of one worker: a thread that feeds a process, and replaces it when it dies."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from ..._child.child import Child, ChildError
from ..._errors import LazyAccelError
from ..sending import PreloadError, WorkerTraceback, preparation
from . import _in_child
from ._in_child import HEAVY, LIGHT, MESSAGE_LIMIT, RETURNED, decode, encode
from ._jobs import Job, JobQueue

_KILLED = -9  # by SIGKILL
_TIME_TO_EXIT = 10.0  # seconds for a worker's exit handlers, after which it is killed
_TIME_TO_ABORT = 2.0  # seconds


class BrokenPoolError(LazyAccelError, BrokenProcessPool):
    """No worker can start. Code written for the standard pool catches this too."""


class Recipe:
    """How to start a worker. It is fixed once, so a replacement is the same as the original."""

    def __init__(
        self,
        start: Callable[[str, dict[str, str | None]], Child],
        initializer: Callable[..., object] | None,
        args: tuple[Any, ...],
    ) -> None:
        self.start, self.environment = start, dict(os.environ)
        self._prepare = _call(_in_child.prepare, preparation("PoolWorker"))
        self._pickle = initializer and partial(_call, _in_child.initialize, initializer, args)
        # The first is made now, so that what cannot be pickled fails the first submit().
        self._unused = [self._pickle()] if self._pickle else []

    def steps(self) -> Iterator[tuple[str, Callable[[], bytes]]]:
        """What a new worker does first: a name for errors, and a function that makes the call."""
        yield "importing the main script", lambda: self._prepare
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
    ) -> None:
        super().__init__(name="lazyaccel.Pool", daemon=True)
        self._jobs, self._recipe, self._pinning = jobs, recipe, pinning
        self._break_pool = break_pool
        self._child: Child | None = None
        self._aborted = False

    def run(self) -> None:
        try:
            while job := self._jobs.take():
                self._settle(job)
                del job  # Its arguments and result must not live as long as the next wait.
            if self._child is not None:
                with suppress(ChildError):
                    self._child.send(b"")
                self._child.wait(_TIME_TO_EXIT)
        finally:
            self._discard_child()

    def abort(self) -> None:
        """From any thread: kill the process, and start no other."""
        self._aborted = True
        if child := self._child:
            child.kill()

    def wait(self) -> None:
        """After Ctrl-C the wait is bounded: it may have left locked what this thread needs."""
        if self.is_alive():
            self.join(_TIME_TO_ABORT if self._aborted else None)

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
        env = {**dict.fromkeys(os.environ), **self._recipe.environment, **self._pinning}
        try:
            self._child = self._recipe.start(f"{_in_child.__name__}:serve", env)
        except PreloadError as failure:
            self._give_up(str(failure), failure)
        if self._aborted:
            self._child.kill()
        for step, pickle_call in self._recipe.steps():
            try:
                message = pickle_call()
            except Exception as failure:
                self._give_up(f"pickling {step} or its arguments {_raised(failure)}", failure)
            _, error = _outcome(_hand_over(self._child, message).receive(MESSAGE_LIMIT))
            if error is not None:
                self._give_up(f"{step} {_raised(error)}", error)
        return self._child

    def _give_up(self, reason: str, error: BaseException) -> NoReturn:
        broken = BrokenPoolError(f"the pool cannot start a worker: {reason}")
        broken.__cause__ = error
        self._break_pool(broken)
        raise broken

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


def _call(function: Callable[..., Any], *args: Any) -> bytes:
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
