"""Keeps one template running and clean."""

import sys
import threading
import warnings
from collections.abc import Callable
from typing import TypeVar

assert sys.platform != "win32"
# ruff: noqa: E402
from ..._errors import LazyAccelError
from ..._host import after_fork
from ._server import Server, ServerGoneError, SpoiltError

Started = TypeVar("Started")

_MOST_DEATHS = 3  # in starting one worker

_templates: dict[tuple[str, ...], "Template"] = {}
after_fork(_templates.clear)  # They are the parent's.


def template_for(preload: tuple[str, ...]) -> "Template":
    return _templates.setdefault(preload, Template(preload))


class Template:
    def __init__(self, preload: tuple[str, ...]) -> None:
        self._modules = list(preload)
        self._server: Server | None = None
        self._lock = threading.Lock()

    def use(self, fork: Callable[[Server], Started]) -> Started:
        """Call `fork` with a running server, and with a new one if that has gone."""
        deaths = 0
        while True:
            server = self._running()
            try:
                return fork(server)
            except ServerGoneError:
                deaths += 1
                if deaths == _MOST_DEATHS:
                    raise LazyAccelError(
                        f"cannot start a worker: its template ended {deaths} times in a row "
                        "instead of forking. Memory or processes may have run out."
                    ) from None

    def _running(self) -> Server:
        left_out: dict[str, list[str]] = {}  # by the reason
        with self._lock:
            while self._server is None or not self._server.can_be_reached():
                old, self._server = self._server, None
                try:
                    if old is not None:
                        old.hear_last_words()
                    self._server = Server(self._modules)
                except SpoiltError as error:
                    self._modules = [name for name in self._modules if name not in error.modules]
                    left_out.setdefault(error.reason, []).extend(error.modules)
            server = self._server
        if left_out:
            warnings.warn(_left_out(left_out), RuntimeWarning, stacklevel=1)
        return server


def _left_out(modules: dict[str, list[str]]) -> str:
    lines = [f"  {', '.join(names)}: {reason}" for reason, names in modules.items()]
    return (
        "some modules cannot be preloaded, so each worker that needs them imports them itself, "
        "which is slower:\n" + "\n".join(lines)
    )
