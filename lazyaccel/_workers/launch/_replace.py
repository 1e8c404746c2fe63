"""Replaces this process with a command, leaving the command no trace of Python."""

import errno
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import _lineage


def replace_with(command: Sequence[str]) -> NoReturn:
    """Become `command`, found on PATH and run with no shell. Raises OSError if it cannot be run."""
    if not command[0]:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if sys.platform == "win32":
        # Its exec ends this process at once, and a launcher would take the job for finished.
        child = subprocess.Popen(command)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the command by itself.
        code = child.wait()
        sys.exit(code if code < 1 << 31 else code - (1 << 32))  # A crash's code overflows a C long.
    else:
        # Python ignores these as it starts, keeping no record, and exec would pass that on.
        ignored = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGPIPE, signal.SIGXFSZ)}
        try:
            os.execvpe(command[0], list(command), _environment())
        finally:
            for number, handler in ignored.items():
                signal.signal(number, handler)


def _environment() -> dict[str, str]:
    # execve refuses a variable with no name, which the kernel lets a parent pass.
    variables = {name: value for name, value in os.environ.items() if name}
    # Under the C locale, Python sets LC_CTYPE as it starts.
    if (original := _lineage.own_variables()) is not None:
        if "LC_CTYPE" in original:
            variables["LC_CTYPE"] = original["LC_CTYPE"]
        else:
            variables.pop("LC_CTYPE", None)
    return variables
