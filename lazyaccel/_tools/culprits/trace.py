"""Runs a program, and reports the starts in all its Pythons and the calls that came too late.

Each Python writes to a journal, one JSON object a line, and this process reads it. So the report
does not depend on what the program does with its stderr. `trace_child` is the writing end.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ..._backends import registry
from ..._detect import is_available
from ..._host.process import parse_stat
from ..run import launch
from .trace_child import Event as Event
from .watch import Line

_POLL = 0.02  # seconds
_GRACE = 2.0  # seconds, for what outlives the program, as multiprocessing's helpers do
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36


class Trace:
    """One run of a program. `on_event` also learns whether the event is a descendant's."""

    def __init__(self, on_event: Callable[[Event, bool], None]) -> None:
        self.has_started = False
        #: The Python processes that were traced.
        self.pids: set[int] = set()
        #: The commands of the Pythons that could not be traced.
        self.escaped: dict[str, None] = {}
        self.left_running = False
        self._on_event = on_event
        self._program = 0
        self._unfinished: dict[int, list[str]] = {}  # by pid, the backends still to be checked
        self._unread = b""
        self._descendants = _Descendants()

    def run(self, command: Sequence[str]) -> int:
        """Return the program's `returncode`. Raises OSError if it cannot be run."""
        with (
            tempfile.TemporaryDirectory(prefix="lazyaccel-", ignore_cleanup_errors=True) as folder,
            open(os.path.join(folder, os.urandom(16).hex()), "x+b", buffering=0) as journal,
        ):
            # A server's workers may become another user, so anyone who knows the name can write.
            os.chmod(folder, 0o711)
            os.chmod(journal.name, 0o622)
            name = f"TRACE_{os.getpid()}"  # One trace can run inside another.
            env = {
                **os.environ,
                **launch.variables(name, "_tools.culprits.trace_child:begin", journal.name),
            }
            if launch.escapes(command, env):
                self.escaped[" ".join(command)] = None
            with _started(command, env) as program:
                self._program = program.pid
                while not _has_ended(program):
                    self._follow(journal)
            deadline = time.monotonic() + _GRACE
            while _has_descendants() and time.monotonic() < deadline:
                self._follow(journal)
            self.left_running = _has_descendants()
            self._read(journal)
        return program.returncode

    def unchecked(self) -> list[int]:
        """The processes that were killed before a last look at the signs of a device here."""
        names = {name for names in self._unfinished.values() for name in names}
        present = set(filter(is_available, names.intersection(registry.backends())))
        return [pid for pid, names in self._unfinished.items() if present.intersection(names)]

    def _follow(self, journal: IO[bytes]) -> None:
        self._read(journal)
        # A shell or multiprocessing can start an untraced Python without any audit event.
        for words, env in self._descendants.new_commands():
            if launch.escapes(words, env):
                self.escaped[" ".join(words)] = None
        time.sleep(_POLL)

    def _read(self, journal: IO[bytes]) -> None:
        *lines, self._unread = (self._unread + journal.read()).split(b"\n")
        for line in lines:
            with suppress(ValueError):  # A full disk cut it short.
                self._hear(json.loads(line))

    def _hear(self, entry: dict[str, Any]) -> None:
        pid = entry["pid"]
        self.pids.add(pid)
        if "by_signs" in entry:
            self._unfinished[pid] = entry["by_signs"]
        elif "escaped" in entry:
            self.escaped[entry["escaped"]] = None
        else:
            lines = {key: entry[key] and Line(**entry[key]) for key in ("at", "reached_from")}
            self.has_started = True
            self._on_event(Event(**{**entry, **lines}), pid != self._program)


class _Descendants:
    """Finds the program's descendants from outside, however they were started. Linux only."""

    def __init__(self) -> None:
        self._living: set[int] = set()
        self._commands: dict[int, str] = {}  # of the descendants, as last seen

    def new_commands(self) -> Iterator[tuple[list[str], dict[str, str]]]:
        """The words and the variables of each program that has started since the last call."""
        self._look()
        for pid, last in self._commands.items():
            with suppress(OSError):  # It has ended, or is another user's.
                if (command := _read(pid, "cmdline")) in ("", last):
                    continue
                pairs = [entry.partition("=")[::2] for entry in _read(pid, "environ").split("\0")]
                if command == _read(pid, "cmdline"):  # It ran no exec in between.
                    self._commands[pid] = command
                    yield command.removesuffix("\0").split("\0"), dict(pairs)

    def _look(self) -> None:
        before, parents = self._living, {}
        with suppress(OSError):
            names = os.listdir("/proc") if sys.platform == "linux" else []
            self._living = {int(name) for name in names if name.isdigit()}
        for pid in self._living - before:
            with suppress(OSError):
                parents[pid] = parse_stat(_read(pid, "stat"))[1]
        ours = {os.getpid(), *self._commands}
        while children := {pid for pid, parent in parents.items() if parent in ours} - ours:
            ours |= children
        ours.remove(os.getpid())
        self._commands = {pid: self._commands.get(pid, "") for pid in ours & self._living}


def _read(pid: int, name: str) -> str:
    return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())


@contextmanager
def _started(command: Sequence[str], env: Mapping[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """The program gets this process's signals, and on Linux dies with it."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Its orphans become our children.
    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    program = subprocess.Popen(
        command,
        env=env,
        close_fds=False,
        preexec_fn=(lambda: _prctl(_PR_SET_PDEATHSIG, 9)) if sys.platform == "linux" else None,
    )

    def pass_on(number: int, frame: object) -> None:
        if not _came_from_the_keyboard(number):  # The terminal sends those to the program too.
            program.send_signal(number)

    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield program
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _has_ended(program: subprocess.Popen[bytes]) -> bool:
    if sys.platform == "linux":
        with suppress(ChildProcessError):  # Collect the orphans, and leave the program to Popen.
            while (dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and (
                dead.si_pid != program.pid
            ):
                os.waitpid(dead.si_pid, 0)
    return program.poll() is not None


def _has_descendants() -> bool:
    """Once the program has ended, whether something that it started lives on. Linux only."""
    if sys.platform == "linux":
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            return True
    return False


def end_as(returncode: int) -> int:
    """Die of the signal that killed the program, or else return the exit code to give."""
    if returncode < 0:
        _prctl(_PR_SET_DUMPABLE, 0)  # Our core would replace the program's.
        with suppress(OSError):
            signal.signal(-returncode, signal.SIG_DFL)
        signal.raise_signal(-returncode)
        return 128 - returncode  # The first process of a container is immune.
    return returncode if returncode < 1 << 31 else returncode - (1 << 32)  # a crash on Windows


def _came_from_the_keyboard(number: int) -> bool:
    if sys.platform != "win32":
        with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            is_in_front = os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
            return is_in_front and number in (signal.SIGINT, signal.SIGQUIT)
    return sys.platform == "win32" and number == signal.SIGINT


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
