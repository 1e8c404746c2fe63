"""Stands between a program and whoever started `trace`, so that neither notices."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36


@contextmanager
def started(command: Sequence[str], env: Mapping[str, str]) -> Iterator[subprocess.Popen[bytes]]:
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
        if not _came_from_the_keyboard(number):  # Then the program has had it too.
            program.send_signal(number)

    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield program
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def has_ended(program: subprocess.Popen[bytes]) -> bool:
    if sys.platform == "linux":
        with suppress(ChildProcessError):  # Collect the orphans, and leave the program to Popen.
            while (dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and (
                dead.si_pid != program.pid
            ):
                os.waitpid(dead.si_pid, 0)
    return program.poll() is not None


def has_descendants() -> bool:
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
