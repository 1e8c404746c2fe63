"""The experiments. Each starts a runtime, so each has a disposable child to itself."""

from __future__ import annotations

import json
import time
import warnings
from collections.abc import Callable
from typing import Any

from .. import _registry, _tracker
from .._errors import InitError
from .._fork import on_unsafe_fork
from .._host.ask import timeout
from .._host.channel import Channel
from .._host.child import ChildError
from .._host.forking import in_fork
from ._compare import Outcome


def serve(channel: Channel, argument: str) -> None:
    name, experiment, patience = json.loads(argument)
    warnings.simplefilter("ignore")
    on_unsafe_fork("ignore")  # whatever LAZYACCEL_ON_FORK says: the unsafe fork is the point
    backend = _registry.get(name)
    if experiment == "list":
        answer = _attempt(backend._runtime_devices)
    elif experiment == "use":
        answer = _attempt(backend._use_runtime)
    else:
        _registry.inventory(name)  # Asking must leave a parent clean.
        if experiment == "started":
            # Not through init(): the tracker has to see it by the signs alone.
            _attempt(backend._runtime_devices)
        answer = _fork(name, patience)
    channel.send(json.dumps(answer).encode())


def _attempt(function: Callable[[], object]) -> dict[str, Any]:
    began = time.monotonic()
    try:
        value = function()
        outcome = Outcome("worked", value=value)
    except InitError as error:
        outcome = Outcome("refused", str(error))
    except Exception as error:
        outcome = Outcome("missing", str(error) or type(error).__name__)
    return vars(outcome.replace(seconds=time.monotonic() - began))


def _fork(name: str, patience: float) -> dict[str, Any]:
    hazards = _tracker.hazards(name)
    verdict = "safe" if not hazards else "unsafe" if hazards[0].certain else "uncertain"

    def use() -> bytes:
        return json.dumps(_attempt(_registry.get(name)._use_runtime)).encode()

    try:
        # A foretold hang is not sat out. One that would prove the tracker wrong gets longer.
        child = json.loads(in_fork(use, patience if hazards else timeout()))
    except ChildError as error:
        child = vars(Outcome("died", str(error)))
    return {"verdict": verdict, "child": child}
