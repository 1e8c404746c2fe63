"""What the kernel passes to a new process, and a template has only as it was at its own start."""

import os
import re
import resource
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

assert sys.platform != "win32"

_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]


def traits() -> set[tuple[Any, ...]]:
    """This thread's, each as the function that sets it and its arguments."""
    found: set[tuple[Any, ...]] = {
        (os.setpriority, os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, 0))
    }
    for limit in _LIMITS:
        with suppress(OSError, ValueError):  # This kernel does not have it.
            found.add((resource.setrlimit, limit, resource.getrlimit(limit)))
    if sys.platform == "linux":
        found.add((os.sched_setaffinity, 0, frozenset(os.sched_getaffinity(0))))
        with suppress(OSError):  # os.umask() tells it only by changing it, for every thread.
            if umask := re.search(rb"^Umask:\s(\d+)", Path("/proc/self/status").read_bytes(), re.M):
                found.add((os.umask, int(umask[1], 8)))
    return found


def take_traits(changed: Iterable[tuple[Any, ...]]) -> None:
    for function, *arguments in changed:
        with suppress(OSError, ValueError):  # The parent has moved to another cpuset, say.
            function(*arguments)
