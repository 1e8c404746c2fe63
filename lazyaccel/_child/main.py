"""What runs first in every Child."""

import os
import signal
import sys
from importlib import import_module
from typing import Any

from .channel import Channel, adopt, is_ready

#: Set by the parent, and removed once the child has turned out to be a Python that obeys it.
STARTING_VARIABLE = "_LAZYACCEL_CHILD_STARTING"


def main() -> None:
    os.environ.pop(STARTING_VARIABLE, None)
    target, argument, *ends = sys.argv[1:]
    del sys.argv[1:]
    reader, writer, lifeline = (adopt(int(end)) for end in ends)
    _die_with_parent(lifeline)
    channel = Channel(reader, writer)
    if sys.platform != "win32":
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # "Ignored" survives exec, and breaks wait().
        # A fork that returns into the target must not answer in this process's name.
        os.register_at_fork(after_in_child=channel.close)
    resolve(target)(channel, argument)


def resolve(target: str) -> Any:
    """Import "module:function"."""
    module, _, function = target.partition(":")
    return getattr(import_module(module), function)


def _die_with_parent(lifeline: int) -> None:
    """End when the lifeline closes. The parent holds its other end, and never writes."""
    doomed = os.getpid()
    if sys.platform != "win32" and os.getpgid(0) == os.getsid(0) == doomed:
        doomed = -doomed  # The whole group is its own.
    if _have_kernel_watch(lifeline, doomed):
        return
    import threading

    def exit_on_close() -> None:
        os.read(lifeline, 1)
        if sys.platform == "win32":
            # os._exit() unloads libraries there, and can wait for a thread that it has ended.
            os.kill(doomed, signal.SIGTERM)
        else:
            os.kill(doomed, signal.SIGKILL)

    threading.Thread(target=exit_on_close, daemon=True).start()


def _have_kernel_watch(lifeline: int, doomed: int) -> bool:
    """Ask Linux to do the killing itself, which takes neither a thread nor the GIL."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, doomed)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    except OSError:  # an emulated kernel
        return False
    if is_ready(lifeline, False, 0):  # It had closed already.
        os._exit(1)
    return True
