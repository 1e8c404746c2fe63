"""Checks lazyaccel's passive answers against the real runtimes, which it starts in children."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from ..._child.ask import timeout
from ..._child.child import Child, ChildError
from ..._detect import choice, registry
from ..._errors import LazyAccelError
from ..._host import packages
from . import _kernels
from ._compare import Check, Outcome, Result, compare_devices, compare_fork

_ANSWER_LIMIT = 1 << 20
_LEAST_PATIENCE = 2.0  # seconds


def verify(backends: Iterable[str] = (), *, torch: bool = False) -> tuple[Check, ...]:
    """The checks of these backends; by default, of all that have hardware or a runtime here.

    With `torch`, it computes on each device too, and the default is what it was built for.
    """
    named = tuple(dict.fromkeys(map(registry.check_name, backends)))
    if torch:
        return tuple(_check_with_torch(named))
    return tuple(check for name in named or registry.backends() for check in _check(name, named))


def overall(checks: Iterable[Check]) -> Result:
    """Having compared nothing is not agreement."""
    results = {check.result for check in checks}
    if "differs" in results:
        return "differs"
    return "agrees" if "agrees" in results and "unknown" not in results else "unknown"


def _check_with_torch(named: tuple[str, ...]) -> Iterator[Check]:
    if not packages.is_installed("torch"):
        raise LazyAccelError("torch is not installed in this environment")
    here = [name for name in registry.backends() if choice.is_built(name, "torch") and _shows(name)]
    # Without any, the hardware that torch cannot use is what there is to tell.
    for name in named or here or filter(_has_devices, registry.backends()):
        if registry.get(name).tools().list_devices:
            yield from _check(name, named)
        if choice.is_built(name, "torch"):
            yield from _kernels.check(registry.get(name), registry.inventory(name, details=True))
        else:
            yield Check(name, "kernel", "unknown", "torch was not built for it")


def _shows(name: str) -> bool:
    return registry.inventory(name, masked=False).state != "absent"


def _has_devices(name: str) -> bool:
    return not registry.get(name).last_resort and bool(registry.inventory(name).devices)


def _check(name: str, named: tuple[str, ...]) -> Iterator[Check]:
    found = registry.inventory(name, details=True)
    if registry.get(name).tools().list_devices is None:
        listed = Outcome("missing", "only its framework can: try `--package torch`")
    else:
        listed = _outcome(name, "list")
    if listed.kind == "missing":
        detail = f"the state is {found.state}, and no runtime can be asked: {listed.text}"
        if named or found.state == "available":
            yield Check(name, "count", "unknown", detail)
        elif found.state != "absent":
            yield Check(name, "count", "skipped", detail)
        return
    yield from compare_devices(name, found, listed)
    if listed.kind != "died" and hasattr(os, "fork"):
        yield from _fork_experiments(name)


def _fork_experiments(name: str) -> Iterator[Check]:
    # A runtime that refuses every process has not been harmed by a fork, so there is a control.
    control = _outcome(name, "use")
    if control.kind in ("died", "missing"):
        yield Check(name, "fork", "unknown", f"even without a fork, {control.text}")
        return
    patience = min(timeout(), max(_LEAST_PATIENCE, 3 * control.seconds))
    for parent in ("clean", "started"):
        subject = f"fork-{parent}"
        try:
            # There is time for the parent to start, and then to wait for its own child.
            answer = _ask(name, parent, 2 * timeout(), patience=patience)
        except ChildError as error:
            yield Check(name, subject, "unknown", f"the parent {error}")
        else:
            yield compare_fork(
                name, subject, answer["verdict"], control, Outcome(**answer["child"])
            )


def _outcome(name: str, experiment: str) -> Outcome:
    try:
        return Outcome(**_ask(name, experiment, timeout()))
    except ChildError as error:
        return Outcome("died", f"the child {error}")


def _ask(name: str, experiment: str, seconds: float, patience: float = 0) -> Any:
    with Child(f"{__name__}._in_child:serve", json.dumps([name, experiment, patience])) as child:
        return json.loads(child.receive(_ANSWER_LIMIT, seconds))
