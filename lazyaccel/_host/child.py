"""Starts a fresh Python that talks over a Channel, and makes sure that it ends."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import IO, Any

from .._errors import LazyAccelError
from . import no_fork
from .channel import Channel, ChannelError, pipe

# The parent's path is in place before any import, so the current folder counts only if it
# counts for the parent. Nothing here runs the parent's __main__.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[6:]; del sys.argv[6:]; "
    "from lazyaccel._host.child_main import main; main()"
)
_EXIT_GRACE = 0.5  # seconds

_running: set[Child] = set()
_unreaped: list[subprocess.Popen[bytes]] = []


class ChildError(LazyAccelError):
    """A child could not start, died, hung or broke the protocol. Reads as "the child <text>"."""


class Child:
    """A child running `target(channel, argument)`, where `target` is "module:function".

    It ends, with whatever it started, on `close()` or when this process dies. Its output is
    discarded unless `stdout` and `stderr` say otherwise, as they would to `subprocess`.
    """

    def __init__(
        self,
        target: str,
        argument: str = "",
        *,
        env: Mapping[str, str | None] | None = None,  # changes to ours; None removes
        stdout: int | IO[Any] | None = subprocess.DEVNULL,
        stderr: int | IO[Any] | None = subprocess.DEVNULL,
    ) -> None:
        reap()
        if not sys.executable or getattr(sys, "frozen", False):
            raise ChildError("could not start: this program has no Python interpreter to run")
        variables = {k: v for k, v in {**os.environ, **(env or {})}.items() if v is not None}
        try:
            with no_fork, ExitStack() as theirs, ExitStack() as ours:
                reader, their_writer = _pipe(ours, theirs)
                their_reader, writer = _pipe(theirs, ours)
                their_lifeline, self._lifeline = _pipe(theirs, ours)
                ends, options = _pass_down(their_reader, their_writer, their_lifeline)
                self._process = subprocess.Popen(
                    _command(target, argument, ends),
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    env=variables,
                    **options,
                )
                self._channel = Channel(reader, writer, self.is_alive)
                ours.pop_all()
                _running.add(self)
        except (OSError, ValueError) as error:
            raise ChildError(f"could not start: {error}") from error

    @property
    def pid(self) -> int:
        return self._process.pid

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, payload: bytes, timeout: float | None = None) -> None:
        try:
            self._channel.send(payload, _deadline(timeout))
        except (EOFError, TimeoutError) as error:
            raise self._explain(error, timeout) from None

    def receive(self, limit: int, timeout: float | None = None) -> bytes:
        """The child's next message, of at most `limit` bytes, within `timeout` seconds."""
        try:
            return self._channel.receive(limit, _deadline(timeout))
        except (EOFError, TimeoutError, ChannelError) as error:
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
        with suppress(OSError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        """End the child. One that is stuck in a driver is not waited for, but reaped later."""
        self.kill()
        with no_fork:
            if self not in _running:
                return
            self._let_go()
            _unreaped.append(self._process)
        self.wait(_EXIT_GRACE)
        reap()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _let_go(self) -> None:
        _running.remove(self)
        self._channel.close()
        os.close(self._lifeline)

    def _explain(self, error: Exception, timeout: float | None) -> ChildError:
        if isinstance(error, ChannelError):
            return ChildError(str(error))
        if isinstance(error, TimeoutError):
            return ChildError(f"gave no answer in {timeout:g} s")
        if not self.wait(_EXIT_GRACE):
            return ChildError("closed its pipe without answering")
        return ChildError(describe_exit(self._process.returncode))


def describe_exit(code: int) -> str:
    """A `returncode` in words: "exited with code 3" or "was killed by SIGSEGV"."""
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


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def _pipe(reader_owner: ExitStack, writer_owner: ExitStack) -> tuple[int, int]:
    reader, writer = pipe()
    reader_owner.callback(os.close, reader)
    writer_owner.callback(os.close, writer)
    return reader, writer


def _command(target: str, argument: str, ends: list[int]) -> list[str]:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    path = [entry for entry in sys.path if isinstance(entry, str)]
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    if home not in path:  # found through "" before a chdir, say
        path.append(home)
    return [sys.executable, *flags, "-c", _BOOTSTRAP, target, argument, *map(str, ends), *path]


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
    return list(descriptors), {"pass_fds": descriptors, "start_new_session": True}


def _disown_after_fork() -> None:
    # They are the parent's children. Holding their lifelines would keep them alive after it.
    for child in list(_running):
        child._let_go()
        child.is_alive()  # Popen learns that it has nothing to wait for, and will not warn.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
