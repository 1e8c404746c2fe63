"""The note that a pinned process leaves in its environment, so that it is not pinned twice.

One visible device and rank 3 look the same whether the rank has its device or there are too few.
"""

import json
import os
from collections.abc import Mapping

from ..._records import Device, Record
from . import _virtual
from ._launchers import TORCHRUN, digest
from ._rank import innermost

VARIABLE = "LAZYACCEL_PINNED"


class Mark(Record):
    backend: str
    rank: int
    pid: int  # It survives exec, and tells the pinned process from its descendants.
    launch: int  # `launch()` at the time
    local_rank: str | None  # the true LOCAL_RANK at the time
    masks: dict[str, str]
    own: int | None = None  # how many devices are its own; any after those are its peers'


def launch(truth: Mapping[str, str]) -> int:
    """A digest of the innermost launcher's variables. It changes when another comes between."""
    launcher = innermost(truth)
    return digest(launcher and [launcher.variable, *launcher.launch(truth)])


def as_variable(
    backend: str, rank: int, masks: dict[str, str], own: int, truth: Mapping[str, str]
) -> dict[str, str]:
    """The variable to set beside `masks`. It keeps the marks of other backends."""
    mark = Mark(backend, rank, os.getpid(), launch(truth), truth.get(TORCHRUN.variable), masks, own)
    marks = {**_read(), backend: mark}
    return {VARIABLE: json.dumps(list(map(vars, marks.values())), separators=(",", ":"))}


def in_force(backend: str) -> Mark | None:
    """The mark for a backend, unless someone has changed its masks since."""
    mark = _read().get(backend)
    if mark is None or not isinstance(mark.masks, dict) or not isinstance(mark.own, int | None):
        return None
    # An empty value means an unset variable on Windows.
    unchanged = all(os.environ.get(name, "") == value for name, value in mark.masks.items())
    return mark if unchanged else None


def without_peers(visible: tuple[Device, ...]) -> tuple[Device, ...]:
    """Leave out the devices that `keep_peers` has kept visible."""
    mark = in_force(visible[0].backend) if visible else None
    return visible[: mark.own] if mark else visible


def _read() -> dict[str, Mark]:
    try:
        return {each["backend"]: Mark(**each) for each in json.loads(os.environ[VARIABLE])}
    except (KeyError, TypeError, ValueError, RecursionError):  # absent, or not ours
        return {}


def pinned_variables() -> list[str]:
    """The variables that pinning has set: its notes, and the masks that are in force."""
    return [
        VARIABLE,
        *(_virtual.VARIABLES if _virtual.NOTE in os.environ else ()),
        *(name for mark in filter(None, map(in_force, _read())) for name in mark.masks),
    ]
