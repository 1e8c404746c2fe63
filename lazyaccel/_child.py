"""Runs a function in a fresh Python that talks over pipes of its own, and always ends.

`Child` is the one way to start such a process. `call` and `ask` use it for a single answer.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from ._channel import STARTING_VARIABLE, Channel, ChannelError, Closed, Overdue, pipe
from ._errors import LazyAccelError
from ._host import files
from ._host.cache import clear_cache
from ._host.forks import after_fork, no_fork
from ._host.guest import PACKAGE, VariableError, debug, is_ours, is_shortage, swallow
from ._records import Record

TYPE_CHECKING = False
if TYPE_CHECKING:  # Importing typing would slow every question to a child.
    from typing import IO, Any

# A vendored copy gets a parent of its own in the child, which must not run the host's code.
_NAME_IN_CHILD = "_vendored." + PACKAGE.rpartition(".")[2] if "." in PACKAGE else PACKAGE
_HOME = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# The parent's path is in place before any import, so the current folder counts only if it
# counts for the parent. Nothing here runs the parent's __main__.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[6:]; del sys.argv[6:]; "
if "." in PACKAGE:
    _BOOTSTRAP += (
        f"sys.modules['_vendored'] = m = type(sys)('_vendored'); m.__path__ = [{_HOME!a}]; "
    )
_BOOTSTRAP += f"from {_NAME_IN_CHILD}._channel import main; main()"
_EXIT_GRACE = 0.5  # seconds
_HAS_SIGPIPE = hasattr(signal, "SIGPIPE")
_WINDOWS_CRASHES = 0xC0000000  # Exit codes from here up are NTSTATUS errors, written in hex.

_running: set[Child] = set()
_unreaped: list[subprocess.Popen[bytes]] = []
TIMEOUT_VARIABLE = "LAZYACCEL_TIMEOUT"
_DEFAULT_TIMEOUT = 20.0  # Without persistence mode, a healthy NVML takes seconds on 8 GPUs.
_ANSWER_LIMIT = 1 << 20


class ChildError(LazyAccelError):
    """A child could not start, died, hung or broke the protocol. Reads as "the child <text>"."""

    returncode: int | None = None  # if it died


class Child:
    """A child running `target(channel, *arguments)`, where `target` is "module:function".

    The arguments travel as JSON. The child ends on `close()` or when this process dies, and so does
    whatever it started, except on Windows or without its `own_session`. Its output is discarded
    unless `stdout` and `stderr` say otherwise, as they would to `subprocess`. Only `kill()` and
    `wait()` may be called while another thread is using it.
    """

    def __init__(
        self,
        target: str,
        *arguments: object,
        env: Mapping[str, str | None] | None = None,  # changes to ours; None removes
        python: str | None = None,  # the interpreter, if it is not sys.executable
        stdin: int = subprocess.DEVNULL,
        stdout: int | IO[Any] | None = subprocess.DEVNULL,
        stderr: int | IO[Any] | None = subprocess.DEVNULL,
        own_session: bool = True,
    ) -> None:
        reap()
        self._python = python or sys.executable
        if not self._python or (_is_frozen() and not hasattr(sys, "_lazyaccel_serves_children")):
            raise ChildError("could not start: this program has no Python interpreter to run")
        if STARTING_VARIABLE in os.environ:
            # sys.executable is the application itself, or sitecustomize asks about devices.
            raise ChildError("could not start: it would start another in turn, without end")
        try:
            with no_fork, ExitStack() as theirs, ExitStack() as ours:
                reader, their_writer = _pipe(ours, theirs)
                their_reader, writer = _pipe(ours if _HAS_SIGPIPE else theirs, ours)
                their_lifeline, lifeline = _pipe(theirs, ours)
                # While we hold a reading end too, writing to a dead child cannot raise SIGPIPE.
                self._held = [lifeline, their_reader] if _HAS_SIGPIPE else [lifeline]
                self._process = self._launch(
                    _name_in_child(target),
                    json.dumps(arguments),
                    (their_reader, their_writer, their_lifeline),
                    _environment(env or {}),
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=own_session,
                )
                self._channel = Channel(reader, writer, self.is_alive)
                ours.pop_all()
                _running.add(self)
        except Exception as error:  # An audit hook or a patched Popen may refuse with any error.
            swallow(error, strict=True)
            raise ChildError(f"could not start: {error}") from error
        debug(f"child {self.pid} has started, to run {target}{list(arguments) or ''}")

    @property
    def pid(self) -> int:
        return self._process.pid

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, payload: bytes, timeout: float | None = None) -> None:
        """Send one message. That the child has died may show only at the next `receive`."""
        try:
            self._channel.send(payload, _deadline(timeout))
        except (Closed, Overdue) as error:
            raise self._explain(error, timeout) from None

    def receive(self, limit: int, timeout: float | None = None) -> bytes:
        """The child's next message, of at most `limit` bytes, within `timeout` seconds."""
        try:
            return self._channel.receive(limit, _deadline(timeout))
        except (Closed, Overdue, ChannelError) as error:
            raise self._explain(error, timeout) from None

    def wait(self, timeout: float) -> bool:
        """Give the child time to end by itself, and say whether it has."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return not self.is_alive()

    def kill(self) -> None:
        """Kill the child and what it started. Safe while another thread waits on it."""
        if self not in _running:
            return
        with suppress(ProcessLookupError, PermissionError):
            # If it has died and its pid exists, then another process has been given that pid.
            if sys.platform != "win32" and (self.is_alive() or not _exists(self.pid)):
                os.killpg(self.pid, signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            self._process.kill()  # It may lead no group, or not yet.

    def close(self) -> None:
        """End the child. One that is stuck in a driver is not waited for, but reaped later."""
        code = self._process.poll() if self in _running else None
        self.kill()
        with no_fork:
            if self not in _running:
                return
            self._let_go()
            _unreaped.append(self._process)
        if not self.wait(_EXIT_GRACE):
            debug(f"child {self.pid} was killed, but has not ended")
        else:
            debug(f"child {self.pid} {'was dismissed' if code is None else describe_exit(code)}")
        reap()

    def let_finish(self) -> None:
        """Wait for as long as the child takes to end by itself. What it has started lives on."""
        self._process.wait()
        with no_fork:
            if self in _running:
                self._let_go()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _launch(
        self, target: str, argument: str, ends: Sequence[int], env: dict[str, str], **options: Any
    ) -> subprocess.Popen[bytes]:
        numbers, passing = _pass_down(*ends)
        command = [self._python, *_arguments(target, argument, numbers)]
        return subprocess.Popen(command, env=env, **passing, **options)

    def _let_go(self) -> None:
        _running.remove(self)
        self._channel.close()
        for descriptor in self._held:
            os.close(descriptor)

    def _explain(self, error: Exception, timeout: float | None) -> ChildError:
        if isinstance(error, ChannelError):
            return ChildError(str(error))
        if isinstance(error, Overdue):
            return ChildError(f"gave no answer in {timeout:g} s")
        if not self.wait(_EXIT_GRACE):
            return ChildError("closed its pipe without answering")
        if sys.platform != "win32" and signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
            return ChildError("ended without answering (how is unknown, as SIGCHLD is ignored)")
        death = ChildError(describe_exit(self._process.returncode))
        death.returncode = self._process.returncode
        return death


def _name_in_child(target: str) -> str:
    """What a child calls one of our modules or functions."""
    return _NAME_IN_CHILD + target.removeprefix(PACKAGE) if is_ours(target) else target


def describe_exit(code: int) -> str:
    """A `returncode` in words: "exited with code 3" or "was killed by SIGSEGV"."""
    if code >= _WINDOWS_CRASHES:
        return f"exited with code 0x{code:X}"
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def reap() -> None:
    """Collect the closed children that have died by now."""
    with no_fork:
        _unreaped[:] = [process for process in _unreaped if process.poll() is None]


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def _pipe(reader_owner: ExitStack, writer_owner: ExitStack) -> tuple[int, int]:
    reader, writer = pipe()
    reader_owner.callback(os.close, reader)
    writer_owner.callback(os.close, writer)
    return reader, writer


def _environment(changes: Mapping[str, str | None]) -> dict[str, str]:
    merged = {**os.environ, **changes, STARTING_VARIABLE: "1"}
    variables = {name: value for name, value in merged.items() if value is not None}
    if search_path := variables.get("PYTHONPATH"):
        # After a chdir, "" and "." name a folder that this process never imported from.
        entries = [entry or "." for entry in search_path.split(os.pathsep)]
        variables["PYTHONPATH"] = os.pathsep.join(filter(_means_the_same, entries))
    return variables


def _means_the_same(entry: str) -> bool:
    try:
        return os.path.isabs(entry) or os.path.abspath(entry) in sys.path
    except FileNotFoundError:  # The current folder has been deleted.
        return False


def _is_frozen() -> bool:
    return bool(getattr(sys, "frozen", False))


def _arguments(target: str, argument: str, ends: list[int]) -> list[str]:
    if _is_frozen():  # Our PyInstaller hook takes the program's place.
        return [target, argument, *map(str, ends)]
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if sys.version_info >= (3, 13):
        flags.append("-P")  # Or else -c imports linecache from the current folder.
    path = [entry for entry in sys.path if isinstance(entry, str)]
    if "." not in PACKAGE and _HOME not in path:  # found through "" before a chdir, say
        path.append(_HOME)
    return [*flags, "-c", _BOOTSTRAP, target, argument, *map(str, ends), *path]


def _pass_down(*descriptors: int) -> tuple[list[int], dict[str, Any]]:
    """The numbers that the child will know these ends by, and the Popen options that pass them."""
    if sys.platform == "win32":
        import msvcrt

        handles = [msvcrt.get_osfhandle(descriptor) for descriptor in descriptors]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        return handles, {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    return list(descriptors), {"pass_fds": descriptors}


@after_fork
def _disown_after_fork() -> None:
    # They are the parent's children. Holding their lifelines would keep them alive after it.
    for child in list(_running):
        child._let_go()
        _unreaped.append(child._process)
    while _unreaped:
        _unreaped.pop().returncode = 0  # Popen has nothing to wait for, and must not warn.


class Answer(Record):
    """What the child's function returned, or why there is nothing."""

    value: Any = None
    failure: str | None = None  # completes "the child ..."


def ask(key: str, target: str, env: Mapping[str, str | None] | None = None) -> Answer:
    """Call "module:function" in a fresh child, with these changes to the environment.

    The function takes no argument and returns something that JSON can hold. Snapshots file
    the answer under `key`, which must therefore never change.
    """
    return Answer(**files.machine().recall("answers", key, lambda: call(target, env=env)))


def call(
    target: str, *arguments: object, env: Mapping[str, str | None] | None = None, seconds: float = 0
) -> dict[str, Any]:
    """Like `ask`, with arguments and outside any snapshot. It returns an Answer's one field."""
    seconds = seconds or timeout()
    try:
        with Child(
            f"{PACKAGE}._channel:answer", _name_in_child(target), *arguments, env=env
        ) as child:
            answer = dict(json.loads(child.receive(_ANSWER_LIMIT, seconds)))
    except ChildError as error:
        if is_shortage(error.__cause__) or isinstance(error.__cause__, BlockingIOError):
            clear_cache()  # Descriptors or processes ran out. No caller may keep this answer.
        answer = {"failure": str(error)}
    except (json.JSONDecodeError, UnicodeDecodeError):
        answer = {"failure": "sent something that is not an answer"}
    if "failure" in answer:
        debug(f"the child for {target} {answer['failure']}")
    return answer


def timeout() -> float:
    """How many seconds a child may take."""
    text = os.environ.get(TIMEOUT_VARIABLE)
    try:
        seconds = float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        seconds = 0
    if not 0 < seconds < float("inf"):
        raise VariableError(
            f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {text!r}"
        )
    return seconds
