"""GNU OpenMP's workers do not survive a fork, and a child's first parallel region waits for them.

LLVM's and Intel's runtimes start new ones.
"""

import platform

from .._host.process import Process

_FUTEX_WAIT_PRIVATE = 0x80


def has_workers(process: Process) -> bool:
    """Whether they run, or may: here, or in an ancestor, for whose workers this one would wait."""
    spans = [span for path in process.libraries("libgomp") for span in process.spans(path)]
    if not spans:
        return False
    if any(_is_worker(call, spans) for call in process.native_waits()):
        return True
    parent = process.forked_from()
    return parent is not None and has_workers(parent)


def _is_worker(call: list[int] | None, spans: list[range]) -> bool:
    if call is None:  # They spin before they sleep.
        return True
    if platform.machine() == "x86_64":  # Only there does libgomp make the system call itself.
        return any(call[-1] in span for span in spans)
    # A bare futex wait with no timeout. Most other pools sleep on condition variables.
    return (call[2], call[4]) == (_FUTEX_WAIT_PRIVATE, 0)
