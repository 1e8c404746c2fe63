"""GNU OpenMP's workers do not survive a fork, and a child's first parallel region waits for them.

LLVM's and Intel's runtimes start new ones.
"""

import os
import sys
from _collections_abc import Iterator

from .._host import forks
from .._host.guest import hints, swallow
from .._host.process import Process

_FUTEX_WAIT_PRIVATE = 0x80
PATIENCE = 0.25  # seconds. OpenBLAS's threads spin for up to 0.1 before they sleep.
_PAUSE_SOFT = 1  # omp_pause_soft: end the workers, and keep the settings

NAME = "GNU OpenMP"


def release() -> None:
    """End this thread's workers before a fork. The next parallel region starts new ones."""
    try:
        for pause in _pauses(Process(fork_was_seen=forks.was_seen())) or ():
            pause(_PAUSE_SOFT)
    except OSError as error:
        swallow(error, strict=True)


def would_hang(process: Process, *, may_wait: bool) -> bool:
    """Whether a child that this process forked now could hang in its first parallel region."""
    if forks.is_deferring and _pauses(process) is not None:
        return False
    return _has_workers(process, PATIENCE if may_wait else 0)


def _pauses(process: Process) -> "list[hints.Any] | None":
    """The function that releases each loaded copy's pool, or None if one cannot be released."""
    libraries = [process.handle(path) for path in process.libraries("libgomp")]
    pauses = [getattr(each, "omp_pause_resource_all", None) for each in libraries]  # from GCC 9
    # Releasing a pool that was inherited would wait for workers that this process never had.
    if None in pauses or NAME in forks.lost_pools():
        return None
    if not pauses or not process.forked_from() or any(_workers(process, PATIENCE)):
        return pauses
    return None if _has_workers(process, PATIENCE) else []


def _has_workers(process: Process, patience: float, child: Process | None = None) -> bool:
    """Whether they run, or may: here, or in an ancestor when it forked `child` unseen."""
    if not process.libraries("libgomp"):
        return False
    if any(True for _ in _workers(process, patience, child)):
        return True
    parent = process.forked_from()
    return parent is not None and _has_workers(parent, patience, process)


def _workers(process: Process, patience: float, child: Process | None = None) -> Iterator[bool]:
    """For each thread that may be a worker, whether it surely is. They spin before they sleep."""
    for call in process.native_waits(patience, older_than=child):
        if call is None or _is_a_workers(call, process):
            yield call is not None


def _is_a_workers(call: list[int], process: Process) -> bool:
    # Only on x86-64 does libgomp make the system call itself.
    if sys.platform == "linux" and os.uname().machine == "x86_64":
        spans = (span for path in process.libraries("libgomp") for span in process.spans(path))
        return any(call[-1] in span for span in spans)
    # A bare futex wait with no timeout. Most other pools sleep on condition variables.
    return (call[2], call[4]) == (_FUTEX_WAIT_PRIVATE, 0)
