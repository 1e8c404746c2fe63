"""Calls a function in a forked copy of this process, so that a runtime starts only there."""

import ctypes
import gc
import io
import os
import pickle
import re
import sys
import threading
import time
import typing  # Before traceback, which on 3.14 fails if another thread is importing this.
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib import import_module
from traceback import format_exc, walk_stack
from types import FrameType
from typing import Any, NoReturn, ParamSpec, TypeVar

from .._channel import Channel, pipe
from .._child import describe_exit, timeout
from .._errors import LazyAccelError
from .._fork import openmp
from .._fork.tracker import tracker
from .._host import PACKAGE, debug, is_from_a_signal_handler, swallow
from .._records import Record

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

#: macOS's system libraries do not survive a fork, and Windows has none.
CAN_COPY = sys.platform == "linux"
# The built-in modules beneath `os` and `signal`, since gevent and eventlet patch those.
_posix: Any = sys.modules.get("posix")
_signal: Any = import_module("_signal")
_EXIT_GRACE = 5.0  # seconds, since a driver takes a while to let go of its GPUs
_PR_SET_PDEATHSIG = 1
_HOME = os.path.dirname(os.path.dirname(__file__)) + os.sep
# A filter for the warnings that Python and JAX give to the code that forks beside threads.
_ABOUT_THREADS = ("ignore", None, Warning, re.compile(re.escape(type(tracker).__module__)), 0)


class CopyError(LazyAccelError):
    """The copy could not be made, died, hung, or has an answer that cannot be sent."""


class InTheCopyError(Exception):
    """The cause of an exception that was raised in the copy. Its text is the traceback there."""


def ask(
    function: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Return `function(*args, **kwargs)`, computed in a disposable copy of this process.

    A runtime that the function starts, and anything else that it changes in memory, ends with the
    copy. Its exception, warnings and output come back too. Once a runtime has started here, and
    on macOS and Windows, it is a plain call.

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
        for outcome in list(in_a_copy(work)):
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
    warnings: tuple[tuple[bytes, str, int, str], ...] = ()  # with its file, line and module
    stdout: str = ""
    stderr: str = ""

    @classmethod
    def of(cls, call: Callable[[], object]) -> "Outcome":
        """Make the call. Only for a copy, since it keeps the streams and the warnings' filters."""
        warned, failure = [], ""

        def record(message: Warning, kind: type, path: str, line: int, *rest: object) -> None:
            frames = (frame for frame, _ in walk_stack(sys._getframe()))
            homes = (each.f_globals for each in frames if each.f_code.co_filename == path)
            warned.append((message, path, line, next(homes, {}).get("__name__", PACKAGE)))

        warnings.simplefilter("always")
        warnings.showwarning = record  # type: ignore[assignment]
        stdout, stderr = sys.stdout, sys.stderr = _Captured(1), _Captured(2)
        try:
            value = call()
        except BaseException as error:
            value, failure = error, format_exc().rstrip()
        try:
            sent = tuple((dumps(message), *where) for message, *where in warned)
            return cls(dumps(value), failure, sent, stdout.text(), stderr.text())  # type: ignore[arg-type]
        except Exception as error:
            what = f"the exception\n{failure}" if failure else f"a {type(value).__qualname__}"
            return cls(None, f"cannot send back what cannot be pickled ({error}): {what}")

    def load(self) -> Any:
        """The result or the exception, as a new object each time."""
        if self.pickled is None:
            raise CopyError(f"the copy {self.traceback}")
        try:
            return pickle.loads(self.pickled)
        except Exception as error:
            swallow(error)
            raise CopyError(f"the copy's answer cannot be unpickled: {error!r}") from error

    def tell(self) -> None:
        """Print and warn, as the call would have done here."""
        for text, stream in ((self.stdout, sys.stdout), (self.stderr, sys.stderr)):
            if text and stream:
                stream.write(text)
        for pickled, path, line, module in self.warnings:
            message = Outcome(pickled).load()
            if _is_ours(module):  # It was meant for the caller, who is further up the stack here.
                frame = caller()
                path, line, scope = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
            else:
                scope = getattr(sys.modules.get(module), "__dict__", {"__name__": module})
            registry = scope.setdefault("__warningregistry__", {})
            name = scope.get("__name__", "<string>")
            warnings.warn_explicit(message, type(message), path, line, name, registry)


class _Captured(io.TextIOWrapper):
    """Keeps what Python prints. What goes to its descriptor, as a subprocess's does, is direct."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._kept = descriptor, io.BytesIO()
        super().__init__(self._kept, "utf-8", "surrogateescape", write_through=True)

    def fileno(self) -> int:
        return self._descriptor

    def text(self) -> str:
        return self._kept.getvalue().decode(errors="surrogateescape")


def caller(depth: int = 1) -> FrameType:
    """The innermost frame, from `depth` up, that is not lazyaccel's."""
    frame = sys._getframe(depth)
    while frame.f_back and frame.f_code.co_filename.startswith(_HOME):
        frame = frame.f_back
    return frame


def _is_ours(module: str) -> bool:
    return f"{module}.".startswith(f"{PACKAGE}.")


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


def in_a_copy(work: Callable[[], Iterable[Result]]) -> Generator[Result, None, None]:
    """Run `work` in a copy, and yield each of its items as it arrives. Raises CopyError."""
    seconds = timeout()
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        copy = stack.enter_context(closing(_Copy()))
        try:
            # One pipe serves both ends, so that the copy's death can never raise SIGPIPE.
            channel = stack.enter_context(closing(Channel(*pipe(), copy.may_answer)))
            copy.start(partial(_serve, work, channel))
            while message := channel.receive(sys.maxsize, deadline):
                yield pickle.loads(message)
            copy.wait(_EXIT_GRACE)
        except Exception as error:  # An audit hook can refuse a fork with any error.
            if is_from_a_signal_handler(error):
                raise
            why = f"could not be made: {error}"
            if copy.pid:
                why = f"gave no answer in {seconds:g} s" if copy.is_alive() else copy.ending
            raise CopyError(f"the copy of this process {why}") from None


class _Copy:
    pid = 0
    ending = ""  # in words, once it has ended

    def start(self, main: Callable[[], object]) -> None:
        for stream in (sys.stdout, sys.stderr):  # The copy must not inherit unwritten output.
            try:
                stream.flush()
            except (AttributeError, OSError, RuntimeError, ValueError) as error:
                swallow(error)
        libc, parent = ctypes.CDLL(None), os.getpid()
        _flush_native_output(libc)
        openmp.release()
        with _signals_held(libc) as mask, _no_warning_about_threads():
            self.pid = tracker.fork_a_copy(_posix.fork)
            if self.pid == 0:
                _become_the_copy(libc, parent, mask, main)
        debug(f"copy {self.pid} has started")

    def is_alive(self) -> bool:
        if self.pid and not self.ending:
            try:
                pid, status = _posix.waitpid(self.pid, _posix.WNOHANG)
                self.ending = describe_exit(os.waitstatus_to_exitcode(status)) if pid else ""
            except ChildProcessError:
                self.ending = "ended, and the program collected its exit status"
        return bool(self.pid) and not self.ending

    def may_answer(self) -> bool:
        """Whether the other end lives. For the copy it does, since it dies with its parent."""
        return self.pid == 0 or self.is_alive()

    def wait(self, seconds: float) -> None:
        began = time.monotonic()
        while self.is_alive() and (waited := time.monotonic() - began) < seconds:
            time.sleep(max(0.001, waited / 20))

    def close(self) -> None:
        if self.is_alive():
            try:
                os.kill(self.pid, _signal.SIGKILL)
            except ProcessLookupError:  # It has just ended, in a program that reaps every child.
                pass
            self.wait(_EXIT_GRACE)  # One that is stuck in a driver cannot die.
        debug(f"copy {self.pid} {self.ending or 'has not ended'}")


def _flush_native_output(libc: ctypes.CDLL) -> None:
    libc.fflush(ctypes.c_void_p.in_dll(libc, "stdout"))


def _become_the_copy(
    libc: ctypes.CDLL, parent: int, mask: set[int], main: Callable[[], object]
) -> NoReturn:
    """It never returns to the host's code, and runs none of its handlers."""
    code = 1
    try:
        _signal.set_wakeup_fd(-1)
        for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
            # A signal that the host survives, such as Ctrl-C, must not end the copy either.
            handler = _signal.getsignal(number)
            _signal.signal(number, (lambda *_: None) if callable(handler) else handler or 0)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_signal.SIGKILL))
        gc.freeze()  # The host's garbage has finalizers, which may delete its files.
        # With the host's event loop, a sleep here would run the host's other greenlets.
        if hub := sys.modules.get("gevent.hub"):
            hub.set_hub(hub.Hub(default=False))
        if hubs := sys.modules.get("eventlet.hubs"):
            hubs.use_hub()
        if os.getppid() == parent:
            main()
            _flush_native_output(libc)
            code = 0
    finally:
        libc._exit(code)  # Tools such as coverage replace os._exit with one that does exit work.
        raise AssertionError


def _serve(work: Callable[[], Iterable[object]], channel: Channel) -> None:
    pid = os.getpid()
    for item in work():
        if os.getpid() != pid:  # The function forked, and its child has returned too.
            return
        channel.send(pickle.dumps(item))
    channel.send(b"")


@contextmanager
def _signals_held(libc: ctypes.CDLL) -> Iterator[set[int]]:
    """Put off the host's handlers, since Python ignores what one raises inside a fork hook."""
    held: list[tuple[Callable[..., object], int]] = []
    is_holding = True

    def hold(handler: Callable[..., object], number: int, frame: object = None) -> None:
        if is_holding:
            held.append((handler, number))
        else:
            handler(number, sys._getframe())

    def run_held() -> None:
        nonlocal is_holding
        is_holding = False
        with ExitStack() as each:  # One that raises does not lose the others.
            for handler, number in reversed(held):
                each.callback(hold, handler, number)

    with ExitStack() as stack:
        stack.callback(run_held)
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        stack.callback(_signal.pthread_sigmask, _signal.SIG_SETMASK, mask)
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        # That is not enough: another thread can take a signal, whose handler then runs on this one.
        if threading.get_native_id() == os.getpid():
            for number in range(1, _signal.NSIG):
                if callable(handler := _signal.getsignal(number)):
                    # Setting a handler resets its flags, and any native handler over it.
                    libc.sigaction(number, None, action := ctypes.create_string_buffer(256))
                    stack.callback(libc.sigaction, number, action, None)
                    stack.callback(_signal.signal, number, handler)
                    _signal.signal(number, partial(hold, handler))
        yield mask


@contextmanager
def _no_warning_about_threads() -> Iterator[None]:
    """`catch_warnings` would disturb other threads, and make the host's warnings repeat."""
    filters: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)()  # from 3.14
    filters.insert(0, _ABOUT_THREADS)
    try:
        yield
    finally:
        if _ABOUT_THREADS in filters:
            filters.remove(_ABOUT_THREADS)
