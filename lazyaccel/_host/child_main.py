"""What runs first in every Child."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from typing import Any

from .channel import Channel, adopt


def main() -> None:
    target, argument, *ends = sys.argv[1:]
    del sys.argv[1:]
    reader, writer, lifeline = (adopt(int(end)) for end in ends)
    _die_with_parent(lifeline)
    channel = Channel(reader, writer)
    if hasattr(os, "register_at_fork"):
        # A fork that returns into the target must not answer in this process's name.
        os.register_at_fork(after_in_child=channel.close)
    resolve(target)(channel, argument)


def resolve(target: str) -> Any:
    """Import "module:function"."""
    module, _, function = target.partition(":")
    return getattr(import_module(module), function)


def _die_with_parent(lifeline: int) -> None:
    """End when the lifeline closes. The parent holds its other end, and never writes."""
    if sys.platform == "linux":
        import fcntl
        import select
        import signal

        # The kernel kills the whole group itself: no thread, and no need for the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        already_closed = select.poll()
        already_closed.register(lifeline)
        if already_closed.poll(0):
            os._exit(1)
    else:
        import threading

        def exit_on_close() -> None:
            os.read(lifeline, 1)
            os._exit(1)

        threading.Thread(target=exit_on_close, daemon=True).start()
