"""What only torch itself can say, and so says in a child. That takes as long as its import."""

import json
from importlib import import_module
from inspect import unwrap
from typing import Any

from ..._host import concluded, once
from ._runtime import Runtime, UnknownError

_LIMIT = 1 << 20


def ask_torch(runtime: Runtime, function: str) -> object:
    """The result of a function in `torch._C`."""
    outcome = _ask_once(function, runtime.count() > 0)
    if "result" not in outcome:
        raise UnknownError
    return outcome["result"]


def require_a_gpu(runtime: Runtime) -> None:
    """With none, raise what torch's start would. A failed start spoils forks too."""
    if not runtime.count():
        # Without the driver's library, torch fails sooner than a child would, and starts nothing.
        error = _failure_to_start() if runtime.is_loaded() else None
        raise UnknownError if error is None else RuntimeError(error)


@concluded
def _failure_to_start() -> str | None:
    return _ask("_cuda_init").get("error")


@once
def _ask_once(function: str, has_gpu: bool) -> dict[str, Any]:
    return _ask(function)


def _ask(function: str) -> dict[str, Any]:
    from ..._child.ask import timeout
    from ..._child.child import Child, ChildError

    try:  # Not through ask(): this is about a package, so no snapshot of a machine holds it.
        with Child(f"{__name__}:_serve", function) as child:
            return dict(json.loads(child.receive(_LIMIT, timeout())))
    except ChildError:
        return {}


def _serve(channel: Any, function: str) -> None:
    # Unwrapped, in case this child runs under defer() too.
    call = unwrap(getattr(import_module("torch._C"), function))
    try:
        outcome = {"result": call()}
    except RuntimeError as error:
        outcome = {"error": str(error)} if type(error) is RuntimeError else {}
    channel.send(json.dumps(outcome).encode())
