"""The parent's side of a template: a fresh Python that imports some modules, and forks workers.

    parent ── supervisor ── template ── worker, worker, ...

The parent asks for a worker by sending the template one end of a new socket. On that socket the
template answers with the worker's pid, and later with its exit code. The worker reads from it what
to run. If the template is killed, the supervisor adopts its workers and reports their exit codes.
"""

from __future__ import annotations

import os
import pickle
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import warnings
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import connection, resource_tracker, spawn, util
from typing import Any, NoReturn

assert sys.platform == "linux"
# ruff: noqa: E402
from .._child import Child, ChildError, describe_exit
from .._errors import LazyAccelError
from .._host.forks import after_fork, no_fork
from .import_watch import with_packages
from .marks import PINNED_VARIABLE
from .preloading import Plan, search_path
from .sending import (
    MOST_DESCRIPTORS,
    NUMBER,
    PreloadError,
    Settings,
    WorkerTraceback,
    file_stamp,
    set_ignored,
)

_MOST_DEATHS = 3  # of the template, in starting one worker
_TIME_TO_EXIT = 2.0  # seconds
_REPORT_LIMIT = 1024  # bytes
_UNKNOWN_EXIT_CODE = 255  # as in the standard forkserver
_LIMITS = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
_SIGNALS = set(range(1, signal.NSIG)) - {signal.SIGPIPE, signal.SIGXFSZ}  # Python ignores those.
_NAMESPACES = [f"/proc/self/ns/{kind}" for kind in ("mnt", "net", "ipc", "uts", "user")]
_MASK = re.compile("VISIBLE|AFFINITY_MASK|DEVICE_SELECTOR")

_shared: dict[object, Template] = {}
after_fork(_shared.clear)  # They are the parent's.


def shared_template(preload: Sequence[str], import_once: Sequence[str]) -> Template:
    key = preload, import_once
    if (old := _shared.get(key)) and old.plan.path != search_path():
        _shared.pop(key, None)  # A name may now mean one of the program's own modules.
    return _shared.get(key) or _shared.setdefault(key, Template(Plan(*key)))


class Template:
    """Keeps a template process running for each mask, clean and up to date, from its first fork."""

    def __init__(self, plan: Plan, *, own_session: bool = False, warns: bool = True) -> None:
        """Without its own session, its workers are in our process group, as spawned ones are."""
        self.plan, self._own_session, self._warns = plan, own_session, warns
        self._servers: dict[object, _Server] = {}  # by their masks
        self._locks: dict[object, threading.RLock] = {}  # A signal handler may start a worker too.
        self._is_killed = False

    def start_process(self, settings: Settings, process: bytes, descriptors: list[int]) -> Forked:
        """A worker that runs a pickled Process.

        A template's first is watched until it has imported the modules. If they raised unseen, a
        multiprocessing.Pool would replace its workers without end.
        """
        variables = dict(os.environ)
        worker = self._fork(settings, variables)
        server, modules = worker.server, self.plan.for_workers
        assert server
        with no_fork:
            ours, theirs = _socket_pair()
        is_watched = bool(modules) and not server.has_worked
        work = pickle.dumps((*settings.for_a_fork(), modules, is_watched)), process
        with ours:
            try:
                with theirs:
                    worker.begin(variables, (0, 1, 2), [*descriptors, theirs.fileno()], work)
                outcome, detail = _receive_value(ours) if is_watched else ("done", [])
            except EOFError:  # It has died, as its exit code will say.
                return worker
            except BaseException:
                worker.kill()
                raise
        if outcome == "done":
            server.has_worked = True
            return worker
        worker.wait(_TIME_TO_EXIT)  # for its exit handlers
        worker.kill()
        if outcome == "raised":
            _raise(*detail)
        self.plan.end_before(detail)
        return self.start_process(settings, process, descriptors)

    def start_child(self, target: str, settings: Settings, variables: Mapping[str, str]) -> Child:
        """A Child that is forked, and shares our output and resource tracker."""
        return _ForkedChild(self._fork(settings, variables), target, env=_instead(variables))

    def kill(self) -> None:
        """From any thread: stop each preload, and start no other."""
        self._is_killed = True
        for server in list(self._servers.values()):
            server.supervisor.kill()

    def close(self) -> None:
        """End the processes, once their workers have ended."""
        while self._servers:
            self._servers.popitem()[1].close()

    def _fork(self, settings: Settings, variables: Mapping[str, str]) -> Forked:
        """A new worker, which waits for `begin()`."""
        left_out: dict[str, list[str]] = {}  # by the reason
        deaths = 0
        while True:
            try:
                worker = Forked(self._ready_server(settings, variables))
                break
            except _UnfitError as error:
                for name in error.modules:
                    # Of threads that find this at the same time, one reports it.
                    if self.plan.leave_out(name) and error.reason:
                        left_out.setdefault(error.reason, []).append(name)
                        self.plan.for_workers = [
                            each
                            for each in self.plan.for_workers
                            if name not in with_packages(each)
                        ]
            except _DiedError as error:
                deaths += 1
                if deaths == _MOST_DEATHS and error.module:
                    raise PreloadError(f"cannot preload {error.module!r}: {error}") from None
                if deaths == _MOST_DEATHS:
                    raise LazyAccelError(
                        f"cannot start a worker: its template ended {deaths} times in a row "
                        f"instead of forking ({error}). Memory or processes may have run out."
                    ) from None
        if left_out and self._warns:
            lines = [f"  {', '.join(names)}: {reason}" for reason, names in left_out.items()]
            warnings.warn(
                "some modules cannot be preloaded, so each worker that needs them imports them "
                "itself, which is slower:\n" + "\n".join(lines),
                RuntimeWarning,
                stacklevel=1,
            )
        return worker

    def _ready_server(self, settings: Settings, variables: Mapping[str, str]) -> _Server:
        masks = frozenset(item for item in variables.items() if _MASK.search(item[0]))
        origin = _origin(settings, variables)
        with self._locks.setdefault(masks, threading.RLock()):
            server = self._servers.get(masks)
            if server is None or server.origin != origin or not server.is_current():
                # The old one ends with its last worker, when nothing refers to it any more.
                server = _Server(self.plan, origin, variables, self._own_session)
                self._servers[masks] = server
                try:
                    if self._is_killed:
                        raise LazyAccelError("the worker was stopped by Ctrl-C.")
                    server.preload(settings)
                except BaseException:
                    server.supervisor.kill()
                    server.close()
                    raise
            return server


class _UnfitError(Exception):
    """The template must do without these modules. The user is told the reason, if there is one."""

    def __init__(self, modules: list[str], reason: str | None) -> None:
        self.modules, self.reason = modules, reason


class _DiedError(Exception):
    """The template ended without a word, while importing `module` if there is one."""

    def __init__(self, how: str, module: str | None) -> None:
        super().__init__(f"the process {how}")
        self.module = module


class _Server:
    """One template process, and its supervisor. It lasts as long as any of its workers does."""

    def __init__(
        self, plan: Plan, origin: object, variables: Mapping[str, str], own_session: bool
    ) -> None:
        self.origin, self.traits, self.has_worked = origin, _traits(), False
        self._plan, self._modules = plan, list(plan.held)
        self._stamps: dict[str, object] | None = None  # of the modules' files, while it is ready
        self._exit_codes: dict[int, int] = {}
        self._lock = threading.RLock()
        with no_fork:
            self.requests, theirs = _socket_pair()
            try:
                self.supervisor = Child(
                    f"{__package__}.in_template:serve",
                    env=_instead(variables),
                    python=os.fsdecode(spawn.get_executable() or ""),
                    stdin=theirs.fileno(),
                    stdout=None if _is_stream(1) else subprocess.DEVNULL,
                    stderr=None if _is_stream(2) else subprocess.DEVNULL,
                    own_session=own_session,
                )
            except ChildError as error:
                self.requests.close()
                raise LazyAccelError(f"the workers' template {error}") from error
            finally:
                theirs.close()
        # At exit, multiprocessing joins its processes before it runs a negative priority.
        held = (self.supervisor, self.requests, self._exit_codes)
        self.close = util.Finalize(self, _end_server, held, exitpriority=-1)

    def preload(self, settings: Settings) -> None:
        """Wait until the template has imported the modules."""
        with suppress(ChildError):  # Its death shows below.
            self.supervisor.send(pickle.dumps((*settings, self._modules, self._plan.import_once)))
        self._answer(None)
        for name in self._modules:
            self._answer(name)
        self._stamps = self._answer(None)

    def is_current(self) -> bool:
        """Whether it is ready, and its modules and their files are as they were."""
        stamps = self._stamps
        # An exit handler may start a worker after multiprocessing has closed this.
        if stamps is None or not self.close.still_active():
            return False
        is_as_planned = self._modules == list(self._plan.held)
        return is_as_planned and all(file_stamp(path) == stamp for path, stamp in stamps.items())

    def raise_failure(self) -> NoReturn:
        """Raise the reason why the template has stopped forking."""
        with self._lock:
            self._stamps = None
            while True:
                self._answer(None)

    def exit_code(self, pid: int) -> int | None:
        """What the supervisor reports of a process that it has reaped. 0 is for the template."""
        with self._lock, suppress(ChildError):
            while pid not in self._exit_codes:
                report = self.supervisor.receive(_REPORT_LIMIT, _TIME_TO_EXIT)
                self._exit_codes.update(pickle.loads(report))
        return self._exit_codes.get(pid)

    def _answer(self, module: str | None) -> Any:
        try:
            outcome, detail = _receive_value(self.requests)
        except EOFError:
            code = self.exit_code(0)
            raise _DiedError("ended" if code is None else describe_exit(code), module) from None
        if outcome == "raised" and module and module not in self._plan.import_once:
            raise _UnfitError([module], None)  # A worker reports it, or expects it.
        if outcome == "raised":
            _raise(module, *detail)
        if outcome == "began unfit" or (outcome == "unfit" and not self._modules):
            raise PreloadError(f"cannot start a worker: before anything was preloaded, {detail}")
        if outcome == "unfit":
            raise _UnfitError([module] if module else self._modules, detail)
        return detail


def _raise(module: str | None, summary: str, traceback: str) -> NoReturn:
    aim = f"preload {module!r}" if module else "start the workers' template"
    raise PreloadError(f"cannot {aim}: {summary}") from WorkerTraceback(f"\n{traceback}")


def _end_server(supervisor: Child, requests: socket.socket, exit_codes: dict[int, int]) -> None:
    """Let the template remove its temporary files and be reaped, and then end the supervisor."""
    with supervisor, requests, suppress(ChildError):
        requests.shutdown(socket.SHUT_WR)
        if 0 not in exit_codes:
            supervisor.receive(_REPORT_LIMIT, _TIME_TO_EXIT)


class Forked:
    """A forked worker. It has what multiprocessing and Child need of a Popen."""

    def __init__(self, server: _Server) -> None:
        self.returncode: int | None = None
        self.server: _Server | None = server
        with no_fork, suppress(ConnectionError):
            self._socket, theirs = _socket_pair()
            with theirs:
                _send_descriptors(server.requests, [theirs.fileno()])
        self.sentinel = self._socket.fileno()
        try:
            if self._socket not in connection.wait([self._socket, server.requests]):
                raise EOFError
            self.pid: int = NUMBER.unpack(_receive(self._socket, NUMBER.size))[0]
        except EOFError:
            server.raise_failure()
        if self.pid < 0:  # The fork failed.
            raise OSError(-self.pid, os.strerror(-self.pid))

    def begin(
        self,
        variables: Mapping[str, str],
        streams: Sequence[int],
        descriptors: Sequence[int],
        work: Sequence[bytes] = (),
        child_arguments: Sequence[str] = (),
    ) -> None:
        """Have it take our state, and then run a pickled Process or a Child's target."""
        assert self.server
        streams = list(filter(_is_stream, streams))
        blocked = list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, ())))
        changed = _traits() - self.server.traits
        mark = variables.get(PINNED_VARIABLE)
        note = {PINNED_VARIABLE: mark} if mark else {}
        state = pickle.dumps((note, streams, changed, blocked, child_arguments))
        with suppress(ConnectionError):  # It has died already, as its exit code will say.
            _send_descriptors(self._socket, [*descriptors, *streams])
            for data in filter(None, (b"!", state, *work)):  # "!" ends the descriptors.
                self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        if (server := self.server) and self.returncode is None:
            if not connection.wait([self._socket], timeout):
                return None
            try:  # Peeking leaves the code there for any other thread that waits.
                code = NUMBER.unpack(_receive(self._socket, NUMBER.size, socket.MSG_PEEK))[0]
            except EOFError:
                code = server.exit_code(self.pid)
            self.returncode = _UNKNOWN_EXIT_CODE if code is None else code
            self.server = None
        return self.returncode

    def terminate(self) -> None:
        self._send_signal(signal.SIGTERM)

    def interrupt(self) -> None:
        self._send_signal(signal.SIGINT)

    def kill(self) -> None:
        self._send_signal(signal.SIGKILL)

    def close(self) -> None:
        """The worker takes this for its parent's end."""
        self._socket.close()

    def _send_signal(self, number: int) -> None:
        if self.poll() is None:  # Once it has been reaped, its pid may be a stranger's.
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class _ForkedChild(Child):
    def __init__(self, worker: Forked, target: str, env: dict[str, str | None]) -> None:
        self._worker = worker
        super().__init__(target, env=env)

    def _launch(
        self, target: str, argument: str, ends: Sequence[int], env: dict[str, str], **_: Any
    ) -> Any:
        descriptors: Any = [resource_tracker.getfd(), *ends]
        self._worker.begin(env, (1, 2), descriptors, child_arguments=(target, argument))
        return self._worker


def _origin(settings: Settings, variables: Mapping[str, str]) -> object:
    """What a process cannot take on later, or an import may have read. A change needs a new one."""
    status = _status()
    return (
        (spawn.get_executable(), settings.basics["sys_path"], settings.basics["dir"]),
        # Workers that share a device differ only in the note of their rank, which each is given.
        {name: name == PINNED_VARIABLE or value for name, value in variables.items()},
        (os.getresuid(), os.getresgid(), os.getgroups(), os.getsid(0), os.isatty(1)),
        [status.get(name) for name in ("CapEff", "CapBnd", "NoNewPrivs", "Seccomp_filters")],
        [_own_file("cgroup"), *map(os.path.realpath, _NAMESPACES)],
    )


def _traits() -> set[tuple[Any, ...]]:
    """What a child would inherit from this thread, each as a setter and its arguments."""
    found: set[tuple[Any, ...]] = {
        (os.setpriority, os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, 0)),
        (os.sched_setaffinity, 0, frozenset(os.sched_getaffinity(0))),
        (os.setpgid, 0, os.getpgrp()),
    }
    for limit in _LIMITS:
        with suppress(ValueError):  # This kernel does not have it.
            found.add((resource.setrlimit, limit, resource.getrlimit(limit)))
    status = _status()
    if "Umask" in status:  # os.umask() tells it only by changing it, for every thread.
        found.add((os.umask, int(status["Umask"], 8)))
    ignored = int(status.get("SigIgn", "0"), 16)
    found.update((set_ignored, number, bool(ignored >> (number - 1) & 1)) for number in _SIGNALS)
    return found


def _status() -> dict[str, str]:
    lines = _own_file("status").split("\n")
    return {name: value for name, _, value in (line.partition(":\t") for line in lines)}


def _own_file(name: str) -> str:
    try:
        with open(f"/proc/self/{name}", "rb") as file:
            return file.read().decode("latin-1")
    except (FileNotFoundError, PermissionError):
        return ""


def _instead(variables: Mapping[str, str]) -> dict[str, str | None]:
    """The changes that give a Child these variables and no others."""
    return {**dict.fromkeys(os.environ), **variables}


class _Socket(socket.socket):
    def __del__(self) -> None:
        self.close()  # A program need not close a Process, so this gives no warning.


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    plain, theirs = socket.socketpair()
    ours = _Socket(fileno=plain.detach())
    ours.setblocking(True)  # whatever the program's default timeout is
    return ours, theirs


def _send_descriptors(target: socket.socket, descriptors: Sequence[int]) -> None:
    for first in range(0, len(descriptors), MOST_DESCRIPTORS):
        batch = array("i", descriptors[first : first + MOST_DESCRIPTORS])
        target.sendmsg([b"+"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, batch)], socket.MSG_NOSIGNAL)


def _receive_value(source: socket.socket) -> Any:
    (size,) = NUMBER.unpack(_receive(source, NUMBER.size))
    return pickle.loads(_receive(source, size))


def _receive(source: socket.socket, size: int, flags: int = 0) -> bytes:
    data = b""
    with suppress(ConnectionError):
        while len(data) < size and (more := source.recv(size - len(data), flags)):
            data += more
    if len(data) < size:
        raise EOFError
    return data


def _is_stream(descriptor: int) -> bool:
    """A standard stream may be closed, and its number then given to some private file."""
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False
