"""The experiments. Each starts a runtime, so each has a disposable child to itself."""

import json
import time
import warnings
from collections.abc import Callable
from typing import Any

from ..._child.ask import timeout
from ..._child.channel import Channel
from ..._child.child import ChildError
from ..._detect import registry
from ..._errors import InitError
from ..._fork.policy import on_unsafe_fork
from ..._fork.tracker import tracker
from ._compare import Outcome
from ._forking import in_fork


def serve(channel: Channel, argument: str) -> None:
    name, experiment, patience = json.loads(argument)
    warnings.simplefilter("ignore")
    on_unsafe_fork("ignore")  # whatever LAZYACCEL_ON_FORK says: the unsafe fork is the point
    tools = registry.get(name).tools()
    list_devices = tools.list_devices
    assert list_devices is not None
    # Listing the devices is a use too, but one that can survive a bad fork.
    use = tools.use_runtime or (lambda: list_devices() is None)
    if experiment == "list":
        answer = _attempt(list_devices, tools.explain)
    elif experiment == "use":
        answer = _attempt(use)
    else:
        registry.inventory(name)  # Asking must leave a parent clean.
        if experiment == "started":
            # Not through init(): the tracker has to see it by the signs alone.
            _attempt(list_devices)
        answer = _fork(name, use, patience)
    channel.send(json.dumps(answer).encode())


def _attempt(
    function: Callable[[], object], explain: Callable[[InitError], str] | None = None
) -> dict[str, Any]:
    began = time.monotonic()
    try:
        value = function()
        outcome = Outcome("worked", value=value)
    except InitError as error:
        outcome = Outcome("refused", str(error), advice=explain(error) if explain else "")
    except Exception as error:
        outcome = Outcome("missing", str(error) or type(error).__name__)
    return vars(outcome.replace(seconds=time.monotonic() - began))


def _fork(name: str, use: Callable[[], bool], patience: float) -> dict[str, Any]:
    hazards = tracker.hazards(name)
    verdict = "safe" if not hazards else "unsafe" if hazards[0].certain else "uncertain"

    def attempt() -> bytes:
        return json.dumps(_attempt(use)).encode()

    try:
        # A foretold hang is not sat out. One that would prove the tracker wrong gets longer.
        child = json.loads(in_fork(attempt, patience if hazards else timeout()))
    except ChildError as error:
        child = vars(Outcome("died", str(error)))
    return {"verdict": verdict, "child": child}
