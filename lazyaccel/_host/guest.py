"""Our manners in somebody else's program: keep slow imports late, and let its errors pass."""

import os
import sys
from _collections_abc import Callable

#: What lazyaccel is imported as, which is another name in a vendored copy.
PACKAGE = __name__.removesuffix("._host.guest")
PLUGINS = "lazyaccel_plugins"
_SHORTAGES = (12, 23, 24)  # ENOMEM, ENFILE and EMFILE, on every platform
_TIME_LIMITS = (TimeoutError, InterruptedError, SystemExit)
_PLAIN = (Exception, OSError, ValueError)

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


def debug(text: str) -> None:
    """Tell a maintainer what happened, if LAZYACCEL_DEBUG is set."""
    if _is_debugging():
        # Not through the stream, whose lock a forked child may have inherited held.
        line = f"lazyaccel[{os.getpid()}]: {load('_words').plain(text)}\n"
        os.write(2, line.encode(errors="backslashreplace"))


def _is_debugging() -> bool:
    return os.environ.get("LAZYACCEL_DEBUG", "") not in ("", "0") and bool(sys.__stderr__)


def swallow(error: BaseException, *, strict: bool = False) -> None:
    """Call this first in each broad `except` that carries on. It raises the host's errors again.

    A signal handler can raise at any line, as Celery's time limit does. A narrow `except` lets that
    pass, but OSError includes TimeoutError, and a plugin or a callback may fail in any way. Pass
    `strict` where nothing raises a plain Exception or ValueError, or an OSError without an errno.
    """
    kind = type(error)
    if not (isinstance(error, OSError) and error.errno) and not is_ours(kind.__module__):
        if strict and issubclass(kind, TimeoutError):  # Its handler may have removed itself.
            raise error
        is_usual = issubclass(kind, _TIME_LIMITS) or (strict and kind in _PLAIN)
        if any(is_usual or _knows(module, kind) for module in _handlers_modules()):
            raise error
    for callback in on_shortage if is_shortage(error) else ():
        callback()
    # A missing file is an ordinary answer.
    if not isinstance(error, FileNotFoundError) and _is_debugging():
        debug(f"ignored {error!r}")


def _handlers_modules() -> list[str]:
    """Where the host's signal handlers are defined."""
    import _signal  # type: ignore[import-not-found]  # `signal` would import enum.

    handlers = filter(callable, map(_signal.getsignal, _signal.valid_signals()))
    modules = (getattr(getattr(each, "func", each), "__module__", None) or "" for each in handlers)
    return [module for module in modules if module != "_signal" and not is_ours(module)]


def _knows(module: str, kind: type) -> bool:
    """Whether a class is from the module's own package, or is another's that it has imported."""
    package = kind.__module__.partition(".")[0]
    imported = getattr(sys.modules.get(module), "__dict__", {}).get(kind.__name__)
    is_near = package == module.partition(".")[0] or imported is kind
    return is_near and package not in sys.stdlib_module_names


def is_ours(module: str) -> bool:
    return f"{module}.".startswith(f"{PACKAGE}.")


def is_shortage(error: BaseException | None) -> bool:
    """Whether this process ran out of something, which says nothing about the machine."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def load(module: str) -> "hints.Any":
    """Import one of lazyaccel's modules, whose name is given without the package's."""
    return __import__(module, globals(), fromlist=["__name__"], level=2)
