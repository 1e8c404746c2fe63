"""Reads this machine and this process, as a guest in somebody else's program.

This module has the guest's manners: it keeps slow imports off the host's start-up, and it never
swallows the host's exceptions.
"""

import os
import sys
from _collections_abc import Callable

#: What lazyaccel is imported as, which is another name in a vendored copy.
PACKAGE = __name__.rpartition(".")[0]
PLUGINS = "lazyaccel_plugins"
_SHORTAGES = (12, 23, 24)  # ENOMEM, ENFILE and EMFILE, on every platform

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import _hints

    hints = _hints
else:

    class _Hints:
        def __getattr__(self, name):
            return getattr(load("_host._hints"), name)

    hints = _Hints()

#: Each is called when an error is swallowed that only shows a shortage of descriptors or memory.
on_shortage: list[Callable[[], object]] = []
#: What the core takes from a layer above it, by name. The facade fills it in.
from_above: "dict[str, Callable[..., hints.Any]]" = {}


class VariableError(ValueError):
    """One of lazyaccel's own variables makes no sense. No backend is to blame for that."""


def _is_debugging() -> bool:
    return os.environ.get("LAZYACCEL_DEBUG", "") not in ("", "0") and bool(sys.__stderr__)


def debug(text: str) -> None:
    """Tell a maintainer what happened, if LAZYACCEL_DEBUG is set."""
    if _is_debugging():
        # Not through the stream, whose lock a forked child may have inherited held.
        line = f"lazyaccel[{os.getpid()}]: {load('_words').plain(text)}\n"
        os.write(2, line.encode(errors="backslashreplace"))


def swallow(error: BaseException) -> None:
    """Call this first in each `except` that carries on. It raises an error that is the host's."""
    if is_the_hosts(error):
        raise error
    for callback in on_shortage if is_shortage(error) else ():
        callback()
    # A missing file is an ordinary answer.
    if not isinstance(error, FileNotFoundError) and _is_debugging():
        debug(f"ignored {error!r}")


def is_the_hosts(error: BaseException) -> bool:
    """Whether it is of a class that one of the host's signal handlers would raise.

    A handler can raise at any line, as Celery's time limit does. A narrow `except` lets that pass.
    This is for those that cannot be narrow: OSError includes TimeoutError, and a plugin or a
    callback may fail in any way.
    """
    if (isinstance(error, OSError) and error.errno) or is_ours(type(error).__module__):
        return False
    import _signal  # type: ignore[import-not-found]  # `signal` would import enum.

    handlers = filter(callable, map(_signal.getsignal, _signal.valid_signals()))
    modules = (getattr(getattr(each, "func", each), "__module__", None) or "" for each in handlers)
    packages = {each.partition(".")[0] for each in modules if not is_ours(each)} - {"_signal"}
    if isinstance(error, TimeoutError | SystemExit):
        return bool(packages)
    return type(error).__module__.partition(".")[0] in packages


def is_ours(module: str) -> bool:
    return f"{module}.".startswith(f"{PACKAGE}.")


def is_shortage(error: BaseException | None) -> bool:
    """Whether this process ran out of something, which says nothing about the machine."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def load(module: str) -> "hints.Any":
    """Import one of lazyaccel's modules, whose name is given without the package's."""
    return __import__(module, globals(), fromlist=["__name__"], level=2)
