"""Decides which job may start next."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from operator import attrgetter
from typing import Any, NamedTuple

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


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
        future._condition.__class__ = _Condition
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
