"""The command line: parsing and printing, with no logic of its own.

Each module in `commands` is a subcommand. Its docstring is the help, `configure(parser)` adds
its arguments, and `run(arguments)` returns the exit code: 0 yes, 1 no, 2 could not tell.
"""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from .._errors import LazyAccelError
from . import _replay, _report, commands
from ._output import add_json_option, complain


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        code = _replay.run(arguments)
        if sys.stdout:
            sys.stdout.flush()
    except (LazyAccelError, ValueError) as error:
        complain(str(error))
        return 2
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # That one is only `| head`.
            complain(str(error))
        # Python would try to flush stdout again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    return code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lazyaccel",
        description="Report this machine's accelerators without starting any of them.",
    )
    parser.add_argument("--version", action="version", version=f"lazyaccel {__version__}")
    add_json_option(parser)
    _replay.add_options(parser, "masks_before")
    parser.set_defaults(run=_report.run, json=False)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="subcommand")
    for found in pkgutil.iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{found.name}")
        summary = (command.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(
            found.name.replace("_", "-"), help=summary, description=command.__doc__
        )
        command.configure(subparser)
        if found.name in _replay.COMMANDS:
            _replay.add_options(subparser, "masks_after")
        subparser.set_defaults(run=command.run)
    return parser
