"""What only torch itself can say, and so says in a child. That takes as long as its import."""

import json
from importlib import import_module
from inspect import unwrap
from typing import Any

from ..._host import once
from ._runtime import Runtime, UnknownError

_LIMIT = 1 << 20


def ask_torch(runtime: Runtime, function: str) -> object:
    """The result of a function in `torch._C`."""
    if answer := _ask(function, runtime.count() > 0):
        return json.loads(answer)
    raise UnknownError


@once
def _ask(function: str, has_gpu: bool) -> bytes | None:
    from ..._child.ask import timeout
    from ..._child.child import Child, ChildError

    try:  # Not through ask(): this is about a package, so no snapshot of a machine holds it.
        with Child(f"{__name__}:_serve", function) as child:
            return child.receive(_LIMIT, timeout())
    except ChildError:
        return None


def _serve(channel: Any, function: str) -> None:
    # Unwrapped, in case this child runs under defer() too.
    channel.send(json.dumps(unwrap(getattr(import_module("torch._C"), function))()).encode())
