"""A Child that is forked from a template, where the plain one is a fresh interpreter."""

import atexit
import os
import pickle
import sys
import threading
from collections.abc import Sequence
from functools import partial
from multiprocessing import forkserver, resource_tracker, util
from types import SimpleNamespace
from typing import Any

assert sys.platform != "win32"
# ruff: noqa: E402
from ..._child.child import Child
from ..._child.main import main
from ._server import Server
from ._template import template_for


def start_child(preload: tuple[str, ...], target: str, env: dict[str, str | None]) -> Child:
    return template_for(preload).use(lambda server: _ForkedChild(server, target, env))


class _ForkedChild(Child):
    def __init__(self, server: Server, target: str, env: dict[str, str | None]) -> None:
        self._server = server
        super().__init__(target, env=env)

    def _launch(
        self, target: str, argument: str, ends: Sequence[int], env: dict[str, str], **_: Any
    ) -> Any:
        # The forkserver loads settings and then a process, of which it calls one method.
        process = SimpleNamespace(_bootstrap=partial(_run, target, argument))
        message = pickle.dumps({}) + pickle.dumps(process)
        return self._server.fork(message, ends, env, streams=(1, 2))


def _run(target: str, argument: str, parent_sentinel: int) -> int:
    """Begin and end as a fresh interpreter would."""
    internals: Any = util
    os.close(parent_sentinel)
    os.setsid()
    tracker: Any = resource_tracker._resource_tracker
    os.close(tracker._fd)  # The parent's would remove this worker's semaphores only at its own end.
    tracker._fd = tracker._pid = None
    internals._finalizer_registry.clear()
    internals._run_after_forkers()
    atexit._clear()  # Those are the template's.
    atexit.register(internals._exit_function)
    sys.argv[1:] = [target, argument, *map(str, forkserver.get_inherited_fds() or ())]
    try:
        main()
    finally:
        vars(threading)["_shutdown"]()
        atexit._run_exitfuncs()
    return 0
