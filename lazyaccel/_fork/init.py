"""Starts a runtime on request, once, and runs the callbacks that waited for it."""

import sys
from _thread import RLock
from collections.abc import Callable

from .._backends import registry
from .._detect import current
from .._errors import InitCallbackError, InitError, PoisonedForkError
from .._host.forks import after_fork, before_init
from .._host.guest import swallow
from .._records import Sign
from .advice import remedy
from .policy import describe, in_bad_fork, is_initialized
from .tracker import tracker

# Each callback with the place that queued it.
_queues: dict[str, list[tuple[Callable[[], object], str]]] = {}
# One lock for all backends: with two, callbacks that start each other's backend could deadlock.
_lock = RLock()
_busy: set[str] = set()  # what the lock's holder is in the middle of
_forced: set[str] = set()  # started with force=True in this poisoned process


def init(backend: str | None = None, *, force: bool = False) -> None:
    """Start a backend's runtime unless it has started, then run its queued callbacks.

    Raises:
        PoisonedForkError: This process was forked after the runtime started, and `force` is false.
        InitError: The runtime refused to start.
        InitCallbackError: A callback raised.
        NoAcceleratorError: No backend was named, and none can be used.

    Example:
        >>> lazyaccel.init("cuda")
        >>> lazyaccel.is_initialized("cuda")
        True
    """
    name = current(required=True) if backend is None else backend
    if not force and in_bad_fork(name):
        raise PoisonedForkError(
            f"cannot start {name} in this process, which was forked too late; it would hang or "
            f"crash:\n{describe(tracker.hazards(name))}\n{remedy()}"
        )
    _settle(name, start=True)


def on_init(backend: str, callback: Callable[[], object]) -> None:
    """Queue `callback` for `init(backend)` to run once the runtime has started.

    If it has started already, the queued callbacks and then this one run now.

    Raises:
        TypeError: `callback` cannot be called.
        ValueError: The backend is unknown.

    Example:
        >>> lazyaccel.on_init("cuda", lambda: print("started"))
        >>> lazyaccel.init("cuda")
        started
    """
    registry.check_name(backend)
    if not callable(callback):
        raise TypeError(f"on_init needs a function to call, not {callback!r}")
    caller = sys._getframe(1)
    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    _queues.setdefault(backend, []).append((callback, place))
    if backend in _forced or is_initialized(backend):
        run_callbacks(backend)


def run_callbacks(name: str) -> None:
    """Run what is queued for a runtime that has started, whoever started it."""
    if _queues.get(name):
        _settle(name, start=False)


def _settle(name: str, *, start: bool) -> None:
    with _lock:
        if name in _busy:  # called from a callback, or by the runtime as it starts
            return
        try:
            _busy.add(name)
            if start and name not in _forced and not is_initialized(name):
                _start(name)
            _empty_queue(name)
        finally:
            _busy.discard(name)


def _start(name: str) -> None:
    from .stacks import capture

    for prepare in () if tracker.is_copy else before_init:
        prepare()
    origin = capture()
    is_first = tracker.origins.setdefault(name, origin) is origin
    try:
        tracker.starting.add(name)
        registry.get(name).start()
        tracker.record(name, Sign("started", "lazyaccel.init() started it."))
    except InitError:
        tracker.record(name, Sign("failed", "lazyaccel.init() tried to start it, and failed."))
        raise
    except KeyboardInterrupt:
        tracker.record(name, Sign("uncertain", "lazyaccel.init() was interrupted starting it."))
        raise
    finally:
        tracker.starting.discard(name)
        if is_first and not tracker.look(name):  # It never reached the runtime.
            tracker.origins.pop(name, None)
    if in_bad_fork(name):
        _forced.add(name)


def _empty_queue(name: str) -> None:
    queue = _queues.setdefault(name, [])
    while queue:
        callback, place = queue.pop(0)
        try:
            callback()
        except Exception as error:
            swallow(error)
            raise InitCallbackError(
                f"the {name} callback queued at {place} raised {type(error).__name__}: {error}\n"
                "It will not run again. Call init() again to run the remaining callbacks."
            ) from error


@after_fork
def _reset_after_fork() -> None:
    global _lock
    _lock = RLock()
    _busy.clear()
    _forced.clear()
