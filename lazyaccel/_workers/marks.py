"""The note that a pinned process leaves in its environment, so that it is not pinned twice.

Without one, rank 3 with one visible device could be pinned already, or could be short of devices.
"""

import json
import os
from collections.abc import Mapping

from .._records import Device, Record
from . import ranks
from .ranks import TORCHRUN

PINNED_VARIABLE = "LAZYACCEL_PINNED"
CLAIMED_VARIABLE = "LAZYACCEL_CLAIMED"


class Mark(Record):
    backend: str
    rank: int
    pid: int  # It survives exec, and tells the pinned process from its descendants.
    launch: int  # `launch_digest()` at the time
    local_rank: str | None  # the true LOCAL_RANK at the time
    masks: dict[str, str]
    own: int | None = None  # how many devices are its own; any after those are its peers'


def launch_digest(true_env: Mapping[str, str]) -> int:
    """A digest of the innermost launcher's variables. It changes when another comes between."""
    launcher = ranks.innermost(true_env)
    return ranks.digest(launcher and [launcher.variable, *launcher.launch(true_env)])


def mark_variable(
    backend: str, rank: int, masks: dict[str, str], own: int, true_env: Mapping[str, str]
) -> dict[str, str]:
    """The variable to set beside `masks`. It keeps the marks of other backends."""
    local_rank = true_env.get(TORCHRUN.variable)
    mark = Mark(backend, rank, os.getpid(), launch_digest(true_env), local_rank, masks, own)
    marks = {**_marks(), backend: mark}
    return {PINNED_VARIABLE: json.dumps(list(map(vars, marks.values())), separators=(",", ":"))}


def mark_in_force(backend: str) -> Mark | None:
    """The mark for a backend, unless someone has changed its masks since."""
    mark = _marks().get(backend)
    if mark is None or not isinstance(mark.masks, dict) or not isinstance(mark.own, int | None):
        return None
    # An empty value means an unset variable on Windows.
    unchanged = all(os.environ.get(name, "") == value for name, value in mark.masks.items())
    return mark if unchanged else None


def without_peers(visible: tuple[Device, ...]) -> tuple[Device, ...]:
    """Leave out the devices that `keep_peers` has kept visible."""
    mark = mark_in_force(visible[0].backend) if visible else None
    return visible[: mark.own] if mark else visible


def _marks() -> dict[str, Mark]:
    try:
        return {each["backend"]: Mark(**each) for each in json.loads(os.environ[PINNED_VARIABLE])}
    except (KeyError, TypeError, ValueError, RecursionError):  # absent, or not ours
        return {}


def pinned_variables() -> list[str]:
    """The variables that pinning has set: its notes, and the masks that are in force."""
    return [
        PINNED_VARIABLE,
        CLAIMED_VARIABLE,
        *(ranks.VIRTUAL_VARIABLES if ranks.TRUE_RANK_VARIABLE in os.environ else ()),
        *(name for mark in filter(None, map(mark_in_force, _marks())) for name in mark.masks),
    ]
