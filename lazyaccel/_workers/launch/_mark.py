"""The note that a pinned process leaves in its environment, so that it is not pinned twice.

One visible device and rank 3 look the same whether the rank has its device or there are too few.
"""

import json
import os
import zlib

from ..._records import Record
from ._rank import TORCHRUN, innermost

VARIABLE = "LAZYACCEL_PINNED"


class Mark(Record):
    backend: str
    rank: int
    pid: int  # It survives exec, and tells the pinned process from its descendants.
    launch: int  # `launch()` at the time
    local_rank: str | None  # LOCAL_RANK at the time
    masks: dict[str, str]


def launch() -> int:
    """A digest of the innermost launcher's variables. It changes when another comes between."""
    launcher = innermost()
    found = launcher and [launcher.variable, *launcher.launch(os.environ)]
    return zlib.crc32(json.dumps(found).encode())


def as_variable(backend: str, rank: int, masks: dict[str, str]) -> dict[str, str]:
    """The variable to set beside `masks`. It keeps the marks of other backends."""
    mark = Mark(backend, rank, os.getpid(), launch(), os.environ.get(TORCHRUN.variable), masks)
    marks = {**_read(), backend: mark}
    return {VARIABLE: json.dumps(list(map(vars, marks.values())), separators=(",", ":"))}


def in_force(backend: str) -> Mark | None:
    """The mark for a backend, unless someone has changed its masks since."""
    mark = _read().get(backend)
    if mark is None or not isinstance(mark.masks, dict):
        return None
    # An empty value means an unset variable on Windows.
    unchanged = all(os.environ.get(name, "") == value for name, value in mark.masks.items())
    return mark if unchanged else None


def _read() -> dict[str, Mark]:
    try:
        return {each["backend"]: Mark(**each) for each in json.loads(os.environ[VARIABLE])}
    except (KeyError, TypeError, ValueError, RecursionError):  # absent, or not ours
        return {}


def pinned_variables() -> list[str]:
    """The mark's own variable, and those that the marks in force have set."""
    return [
        VARIABLE,
        *(name for mark in filter(None, map(in_force, _read())) for name in mark.masks),
    ]
