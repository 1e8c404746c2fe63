"""Calls a function in a copy of this process, and brings back all that came of the call."""

import io
import os
import pickle
import sys
import threading
import typing  # Before traceback, which on 3.14 fails if another thread is importing this.
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from traceback import format_exc, walk_stack
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from .._fork.tracker import tracker
from .._host.guest import PACKAGE, is_ours, swallow
from .._records import Record
from ._copy import CAN_COPY, CopyError, in_a_copy, kept, print_natively, take_native_output

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_HOME = os.path.dirname(os.path.dirname(__file__)) + os.sep
_effects: list[Callable[[], object]] = []  # in a copy: what the program is to print, warn and log


class InTheCopyError(Exception):
    """The cause of an exception that was raised in the copy. Its text is the traceback there."""


def ask(
    function: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Return `function(*args, **kwargs)`, computed in a disposable copy of this process.

    A runtime that the function starts, and anything else that it changes in memory, ends with the
    copy. Its exception, warnings, log records and output come back too. Once a runtime has started
    here, and on macOS and Windows, it is a plain call.

    Raises:
        LazyAccelError: The copy could not be made, crashed, or took over LAZYACCEL_TIMEOUT
            seconds; or the result cannot be pickled.

    Example:
        >>> lazyaccel.ask(lambda: torch.cuda.get_device_properties(0).total_memory)
        85017493504
        >>> lazyaccel.is_fork_safe()
        True
    """
    if not callable(function):
        raise TypeError(f"ask needs a function to call, not {function!r}")
    call = partial(function, *args, **kwargs)

    def work() -> Iterator[Outcome]:
        if not tracker.look(added=False):  # Another thread may have started one since the check.
            yield Outcome.of(call)

    if CAN_COPY and not tracker.look(added=False):
        for outcome in in_a_copy(work, sealed=False):
            value = outcome.load()
            outcome.tell()
            if outcome.traceback:
                raise value from InTheCopyError(f"\n{outcome.traceback}")
            return typing.cast(Result, value)
    return call()


class Outcome(Record):
    """All that came of one call."""

    pickled: bytes | None  # its result or its exception, unless that cannot be sent
    traceback: str = ""  # if it raised, or if `pickled` is None
    effects: bytes = b""  # pickled calls that print, warn and log as it did

    @classmethod
    def of(cls, call: Callable[[], object]) -> "Outcome":
        """Make the call. Only for a copy, since it takes over the streams, warnings and logs."""
        _record_effects()
        failure = ""
        try:
            value = call()
        except BaseException as error:
            value, failure = error, format_exc().rstrip()
        if output := take_native_output():
            _effects.append(partial(print_natively, output))
        try:
            return cls(dumps(value), failure, dumps(_effects) if _effects else b"")
        except Exception as error:
            what = f"the exception\n{failure}" if failure else f"a {type(value).__qualname__}"
            return cls(None, f"cannot send back what cannot be pickled ({error}): {what}")

    def load(self) -> Any:
        """The result or the exception, as a new object each time."""
        if self.pickled is None:
            raise CopyError(f"the copy {self.traceback}")
        try:
            return pickle.loads(self.pickled)
        except Exception as error:  # Unpickling runs the package's code.
            swallow(error, strict=True)
            raise CopyError(f"the copy's answer cannot be unpickled: {error!r}") from error

    def tell(self) -> None:
        """Print, warn and log, as the call would have done here."""
        for effect in Outcome(self.effects).load() if self.effects else ():
            effect()


def _record_effects() -> None:
    _effects.clear()
    kept.append(warnings.showwarning)
    warnings.simplefilter("always")
    warnings.showwarning = _record_warning  # type: ignore[assignment]
    for name, number in (("stdout", 1), ("__stdout__", 1), ("stderr", 2), ("__stderr__", 2)):
        kept.append(theirs := getattr(sys, name))
        relay = io.TextIOWrapper(
            _Relay(name, number), "utf-8", "surrogateescape", write_through=True
        )
        setattr(sys, name, relay)
        if isinstance(getattr(theirs, "__dict__", None), dict):  # A logger may hold on to it.
            vars(theirs).update(write=relay.write, flush=relay.flush)
    if logging := sys.modules.get("logging"):
        vars(logging)["_lock"] = threading.RLock()  # Another thread may have held it.
        logging.Logger.handle = _record_log


class _Relay(io.BytesIO):
    def __init__(self, name: str, descriptor: int) -> None:
        self.name, self._descriptor = name, descriptor

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        _effects.append(partial(_print, self.name, str(data, "utf-8", "surrogateescape")))
        return len(data)


def _print(stream: str, text: str) -> None:
    if file := getattr(sys, stream):
        file.write(text)


def _record_warning(message: Warning, kind: type, path: str, line: int, *rest: object) -> None:
    frames = (frame for frame, _ in walk_stack(caller()) if frame.f_code.co_filename == path)
    module = next((frame.f_globals.get("__name__") for frame in frames), None)
    _effects.append(partial(_warn, message, path, line, module or PACKAGE))


def _warn(message: Warning, path: str, line: int, module: str) -> None:
    if is_ours(module):  # It was meant for the caller, who is further up the stack here.
        frame = caller()
        path, line, scope = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
    else:
        scope = getattr(sys.modules.get(module), "__dict__", {"__name__": module})
    registry = scope.setdefault("__warningregistry__", {})
    name = scope.get("__name__", "<string>")
    warnings.warn_explicit(message, type(message), path, line, name, registry)


def _record_log(logger: Any, record: Any) -> None:
    sys.modules["logging"].Formatter().format(record)  # That puts its arguments into words.
    fields = {**vars(record), "msg": record.message, "args": None, "exc_info": None}
    for name, value in fields.items():
        try:
            dumps(value)
        except Exception:  # a field from `extra`
            fields[name] = str(value)
    _effects.append(partial(_log, logger.name, fields))


def _log(logger: str, fields: dict[str, object]) -> None:
    logging = sys.modules["logging"]
    logging.getLogger(logger).handle(logging.makeLogRecord({**fields, "process": os.getpid()}))


def caller() -> FrameType:
    """The innermost frame that is not lazyaccel's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_HOME):
        frame = frame.f_back
    return frame


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """Send an exception without calling its constructor again: cupy's starts the driver."""
        if not isinstance(value, BaseException):
            return NotImplemented
        base: Any = next(each for each in type(value).__mro__ if each.__module__ == "builtins")
        _, arguments, *state = base.__reduce__(value)
        return _remake_exception, (type(value), base, arguments), *state


def _remake_exception(kind: Any, base: Any, arguments: tuple[object, ...]) -> object:
    error = base.__new__(kind, *arguments) if "__new__" not in vars(kind) else kind.__new__(kind)
    base.__init__(error, *arguments)
    return error


def dumps(value: object) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
