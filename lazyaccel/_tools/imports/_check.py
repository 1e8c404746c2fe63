"""Imports a module in a fresh child that sees one simulated GPU, and judges what it did."""

import json
import math
import time
from typing import Any

from ..._backends import Backend
from ..._child.child import Child, ChildError
from ..._detect import registry
from ..._detect.plugins import Guarded
from ..._detect.queries import probe
from ..snapshots import simulated_environment
from ..watch import Line
from ._findings import Import, ImportCheck, Start
from ._output import Output

_DEFAULT_TIMEOUT = 120.0
_MESSAGE_LIMIT = 1 << 22


def check_name(module: str) -> str:
    parts = module.split(".") if isinstance(module, str) else [""]
    if not all(part.replace("-", "_").isidentifier() or part.isalnum() for part in parts):
        raise ValueError(f"{module!r} is not a module's name: write it as you would after import")
    return module


def check_import(
    module: str, *, timeout: float | None = None, from_here: bool = False
) -> ImportCheck:
    """With `from_here`, the current folder is searched before `sys.path`."""
    check_name(module)
    timeout = _DEFAULT_TIMEOUT if timeout is None else timeout
    if not 0 < timeout < math.inf:
        raise ValueError(f"the timeout must be a positive number of seconds, not {timeout!r}")
    heard: dict[str, Any] = {"starts": {}}
    stdout, stderr = Output(), Output()
    try:
        with (
            stdout,
            stderr,
            simulated_environment(None, None, {}, {"cuda": 1}) as machine,
            Child(
                f"{__package__}._in_child:main",
                json.dumps([module, from_here]),
                env={**machine, "PYTHONUNBUFFERED": "1"},  # A crash must not lose its output.
                stdout=stdout.descriptor,
                stderr=stderr.descriptor,
            ) as child,
        ):
            _listen(child, heard, timeout)
    except ChildError as error:
        heard["failure"] = f"the process {error}"
    except OSError as error:
        heard["failure"] = f"the check could not be set up: {error}"

    starts = tuple(map(_as_start, heard["starts"].values()))
    problem = heard["failure"] or heard.get("doubt")
    return ImportCheck(
        module,
        "started" if starts else "unknown" if problem else "clean",
        problem,
        starts,
        stdout.head,
        stdout.size,
        stderr.tail if heard["failure"] else "",
        _unwatched(heard),
    )


def _listen(child: Child, heard: dict[str, Any], timeout: float) -> None:
    """Each start is sent as it happens, so that a later crash or hang cannot hide it."""
    deadline = time.monotonic() + timeout
    while "failure" not in heard:
        try:
            message = json.loads(child.receive(_MESSAGE_LIMIT, deadline - time.monotonic()))
        except ChildError:
            if time.monotonic() < deadline:
                raise
            message = {"failure": f"the import did not finish in {timeout:g} s"}
        if start := message.pop("start", None):
            heard["starts"][start["backend"]] = start
        heard.update(message)


def _as_start(fields: dict[str, Any]) -> Start:
    return Start(**fields).replace(
        culprit=Line(**fields["culprit"]),
        imports=tuple(Import(**each) for each in fields["imports"]),
        calls=tuple(Line(**each) for each in fields["calls"]),
    )


def _unwatched(heard: dict[str, Any]) -> dict[str, str]:
    if "backends" not in heard:  # The child never got as far as watching.
        return {}
    reasons = {}
    for name in registry.backends():
        if name in heard["starts"] or name in heard["trapped"]:
            continue
        if name in heard["trap_failures"]:
            reasons[name] = heard["trap_failures"][name]
        elif name not in heard["backends"]:
            reasons[name] = "it is registered only in the checking process"
        elif probe(name).state != "available":
            reasons[name] = "no such device here for an import to start"
        elif not _has_signs(registry.get(name)):
            reasons[name] = "its backend defines no signs"
    return reasons


def _has_signs(backend: Backend) -> bool:
    own = backend.backend if isinstance(backend, Guarded) else backend
    return type(own).signs is not Backend.signs
