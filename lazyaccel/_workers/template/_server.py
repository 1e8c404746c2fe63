"""The parent's side of one template process, which is the standard forkserver underneath."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from multiprocessing import connection, forkserver, popen_forkserver, util
from typing import Any

assert sys.platform != "win32"
# ruff: noqa: E402
from ..._child.child import Child, ChildError
from ..._errors import LazyAccelError
from ..sending import PreloadError, WorkerTraceback, preparation
from ._traits import traits

_REPLY_LIMIT = 1 << 24
_CHECK_EVERY = 0.1  # seconds
_LONGEST_FOLDER = 70  # bytes, to leave room in a socket's address of about 100
_TIME_TO_DIE = 2.0  # seconds from closing its sockets


class ServerGoneError(Exception):
    """The process ended before it had forked."""


class SpoiltError(Exception):
    """These modules left the process unfit to fork from."""

    def __init__(self, modules: list[str], reason: str) -> None:
        self.modules, self.reason = modules, reason


class Forked(popen_forkserver.Popen):
    """A worker that has been forked. Its exit code arrives on `status`."""

    def __init__(self, pid: int, status: int, inbox: int) -> None:
        self.pid, self.sentinel, self.returncode = pid, status, None
        self._reading = threading.Lock()
        # The worker knows that its parent is alive by the inbox staying open.
        self.finalizer = util.Finalize(self, vars(util)["close_fds"], (inbox, status))

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        patience = 0 if flag == os.WNOHANG else None
        if self.returncode is None and connection.wait([self.sentinel], patience):
            with self._reading:  # A second reader would find the pipe empty, and make up a code.
                super().poll()
        return self.returncode


class Server(forkserver.ForkServer):
    def __init__(self, modules: list[str]) -> None:
        """Start the process, and wait until it has imported the modules."""
        super().__init__()
        self._modules = modules
        self._threaded: list[str] = []  # those whose import left a thread running
        self._traits = traits()
        self._forkserver_authkey = os.urandom(32)
        self._forkserver_alive_fd = _nothing()  # Every worker is sent one. Ours has a lifeline.
        settings = preparation("Template")
        try:
            # Its workers are then in our process group, where Ctrl-C and Ctrl-Z reach them.
            self._child = Child(
                f"{__package__}._in_template:serve",
                stdout=None if _is_stream(1) else subprocess.DEVNULL,
                stderr=None if _is_stream(2) else subprocess.DEVNULL,
                own_session=False,
            )
        except ChildError as error:
            raise LazyAccelError(f"the workers' template {error}") from error
        # multiprocessing joins its processes at exit, and only then runs this.
        self._close = util.Finalize(None, (held := ExitStack()).close, exitpriority=-1)
        held.enter_context(self._child)
        try:
            self._forkserver_address = _private_address(held)
            self._ask(settings, "start the workers' template", [])
            for name in modules:
                if self._ask(name, f"preload {name!r}", [name]):
                    self._threaded.append(name)
            listen = (self._forkserver_address, self._forkserver_authkey)
            self._ask(listen, "start the workers' template", self._threaded or modules)
        except BaseException:
            self._close()
            raise

    def ensure_running(self) -> None:
        """`Template` sees to that."""

    def can_be_reached(self) -> bool:
        """Old temporary files get cleaned away, and a process that drops root loses root's."""
        return self._child.is_alive() and os.path.exists(self._forkserver_address)

    def hear_last_words(self) -> None:
        """Let go of a process that is out of reach. Raises SpoiltError if that is why."""
        try:
            outcome, reason = pickle.loads(self._child.receive(_REPLY_LIMIT, 0))
        except ChildError:
            return
        finally:
            self._close()
        if outcome == "spoilt" and self._modules:
            raise SpoiltError(self._threaded or self._modules, reason)

    def fork(
        self, message: bytes, fds: Sequence[int], variables: dict[str, str], streams: Sequence[int]
    ) -> Forked:
        """Fork a worker, which inherits `fds` and reads `message` as a spawned process does."""
        streams = list(filter(_is_stream, streams))
        settings = pickle.dumps((variables, streams, traits() - self._traits))
        with ExitStack() as on_failure:
            try:
                status, inbox = self.connect_to_new_process([*fds, *streams])
                on_failure.callback(os.close, status)
                on_failure.callback(os.close, inbox)
                pid = self._read_pid(status)
            except (OSError, EOFError, RuntimeError):
                if not self._child.wait(_TIME_TO_DIE):
                    raise
                raise ServerGoneError from None
            # A worker that has died already is told by its exit code.
            with suppress(BrokenPipeError), open(inbox, "wb", closefd=False) as file:
                file.writelines([forkserver.SIGNED_STRUCT.pack(len(settings)), settings, message])
            on_failure.pop_all()
        return Forked(pid, status, inbox)

    def _read_pid(self, status: int) -> int:
        """It comes once the template has been checked. The worker holds the pipe open meanwhile."""
        while not connection.wait([status], _CHECK_EVERY):
            if not self._child.is_alive():
                raise EOFError
        return int(forkserver.read_signed(status))

    def _ask(self, request: object, aim: str, suspects: list[str]) -> Any:
        try:
            self._child.send(pickle.dumps(request))
            outcome, detail = pickle.loads(self._child.receive(_REPLY_LIMIT))
        except ChildError as error:
            raise PreloadError(f"cannot {aim}: the process {error}") from None
        if outcome == "raised":
            summary, traceback = detail
            raise PreloadError(f"cannot {aim}: {summary}") from WorkerTraceback(f"\n{traceback}")
        if outcome == "spoilt" and suspects:
            raise SpoiltError(suspects, detail)
        if outcome == "spoilt":
            raise PreloadError(f"cannot {aim}: before anything was preloaded, {detail}")
        return detail


def _private_address(held: ExitStack) -> str:
    """Not in multiprocessing's folder, which a forked process loses when its parent exits."""
    fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="lazyaccel-", dir=None if fits else "/tmp")
    held.callback(shutil.rmtree, folder, ignore_errors=True)
    return os.path.join(folder, "template")


@cache
def _nothing() -> int:
    return os.open(os.devnull, os.O_RDONLY)


def _is_stream(descriptor: int) -> bool:
    """A standard stream may be closed, and its number then given to some private file."""
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False
