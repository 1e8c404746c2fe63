"""GNU OpenMP's workers do not survive a fork, and a child's first parallel region waits for them.

LLVM's and Intel's runtimes start new ones.
"""

import os
import sys
from _collections_abc import Iterator

from .._host import forks, hints, swallow
from .._host.forks import after_fork
from .._host.process import Process

_FUTEX_WAIT_PRIVATE = 0x80
_PATIENCE = 0.25  # seconds. OpenBLAS's threads spin for up to 0.1 before they sleep.
_PAUSE_SOFT = 1  # omp_pause_soft: end the workers, and keep the settings

_was_released = False  # just before the fork that is under way
_forked_clean = 0  # the id of this process, if its parent had no pool when it forked


def release() -> bool:
    """End this thread's workers before a fork, and say whether that worked.

    The next parallel region, here or in the child, starts new ones.
    """
    global _was_released
    try:
        pauses = _pauses(Process())
        _was_released = pauses is not None and not any(pause(_PAUSE_SOFT) for pause in pauses)
    except OSError as error:
        swallow(error)
        _was_released = False
    return _was_released


def would_hang(process: Process) -> bool:
    """Whether a child that this process forked now could hang in its first parallel region."""
    if forks.is_deferring and _pauses(process) is not None:
        return False
    return has_workers(process)


def _pauses(process: Process) -> "list[hints.Any] | None":
    """The function that releases each loaded copy's pool, or None if one cannot be released."""
    libraries = [process.handle(path) for path in process.libraries("libgomp")]
    pauses = [getattr(each, "omp_pause_resource_all", None) for each in libraries]  # from GCC 9
    if None in pauses:
        return None
    parent = process.forked_from() if pauses and _forked_clean != os.getpid() else None
    if parent is None:
        return pauses
    # Releasing a pool that was inherited would wait for workers that this process never had.
    if any(call is not None for call in _workers(process)):
        return pauses
    return None if has_workers(process) else []


@after_fork
def _note_a_clean_fork() -> None:
    global _was_released, _forked_clean
    _forked_clean, _was_released = os.getpid() if _was_released else 0, False


def has_workers(process: Process, child: Process | None = None) -> bool:
    """Whether they run, or may: here, or in an ancestor when it forked `child`."""
    if not process.libraries("libgomp"):
        return False
    if any(True for _ in _workers(process, child)):
        return True
    parent = process.forked_from()
    return parent is not None and has_workers(parent, process)


def _workers(process: Process, older_than: Process | None = None) -> Iterator[list[int] | None]:
    """The system call that each worker sleeps in, or None for a thread that may be one."""
    spans = [span for path in process.libraries("libgomp") for span in process.spans(path)]
    calls = process.native_waits(_PATIENCE, older_than) if spans else ()
    return (call for call in calls if _is_worker(call, spans))


def _is_worker(call: list[int] | None, spans: list[range]) -> bool:
    if call is None:  # They spin before they sleep.
        return True
    # Only on x86-64 does libgomp make the system call itself.
    if sys.platform == "linux" and os.uname().machine == "x86_64":
        return any(call[-1] in span for span in spans)
    # A bare futex wait with no timeout. Most other pools sleep on condition variables.
    return (call[2], call[4]) == (_FUTEX_WAIT_PRIVATE, 0)
