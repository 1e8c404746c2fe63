"""Run an unedited program under lazyaccel.defer(), so that its imports leave it able to fork.

This process becomes the program, and its Python children are deferred too. The exit code is the
program's own; or 127 if the command is not found, and 126 if it cannot be run.
"""

import argparse
import os

from .. import _program
from .._output import complain

_CANNOT_RUN, _NOT_FOUND = 126, 127


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [-h] {_program.USAGE}"
    _program.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..._tools import startup
    from ..._workers.launch import replace_with

    command = _program.command(arguments)
    os.environ.update(startup.variables("DEFER", "_fork.defer:defer"))
    if startup.escapes(command, os.environ):
        complain("defer() will be off, because that Python is started with -E, -I or -S")
    try:
        replace_with(command)
    except OSError as error:
        complain(f"cannot run {command[0]!r}: {error.strerror}")
        is_missing = isinstance(error, (FileNotFoundError, NotADirectoryError))
        return _NOT_FOUND if is_missing else _CANNOT_RUN
