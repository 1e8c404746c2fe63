"""Builds the parser, and runs the chosen subcommand.

A subcommand is a function whose docstring is its help, and which returns the exit code: 0 for yes,
1 for no and 2 for "could not tell". Each imports its machinery only when it runs.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .._errors import LazyAccelError
from . import _culprits, _diagnosis, _launching, _report
from ._output import Command, add_json_option, complain

# The other commands run programs or runtimes, which would meet the real machine.
_REPLAYABLE = ("count", "current", "doctor", "snapshot")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        code = _run(arguments)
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
    _add_replay_options(parser, "masks_before")
    parser.set_defaults(run=_report.report, json=False)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="subcommand")

    def add(name: str, command: Command) -> argparse.ArgumentParser:
        text = command.__doc__ or ""
        subparser = subparsers.add_parser(name, help=text.partition("\n")[0], description=text)
        subparser.set_defaults(run=command)
        if name in _REPLAYABLE:
            _add_replay_options(subparser, "masks_after")
        return subparser

    for group in (_report, _diagnosis, _culprits, _launching):
        group.add_commands(add)
    return parser


def _add_replay_options(parser: argparse.ArgumentParser, masks: str) -> None:
    # With no defaults, and a list of masks for each parser, they may stand on either side of the
    # subcommand.
    parser.add_argument(
        "--from",
        dest="snapshot",
        metavar="FILE",
        default=argparse.SUPPRESS,
        help="answer for the machine in a snapshot; - is standard input",
    )
    parser.add_argument(
        "--mask",
        dest=masks,
        metavar="NAME=VALUE",
        action="append",
        default=argparse.SUPPRESS,
        help="with --from, try another value for a mask variable",
    )


def _run(arguments: argparse.Namespace) -> int:
    """Run the chosen command, on the snapshot if there is one."""
    masks = [*getattr(arguments, "masks_before", ()), *getattr(arguments, "masks_after", ())]
    command: Command = arguments.run
    if not hasattr(arguments, "snapshot"):
        if masks:
            raise ValueError("--mask goes with --from. For this machine, set the variable itself.")
        return command(arguments)
    if arguments.subcommand not in (None, *_REPLAYABLE):
        raise ValueError(
            f"`{arguments.subcommand}` works on the real machine, so it cannot take --from. "
            f"The report and these can: {', '.join(_REPLAYABLE)}."
        )
    from .._tools.snapshots import settable, settable_names, simulate

    env, ours = _parse_masks(masks, settable_names()), settable(os.environ)
    with simulate(arguments.snapshot, env=env):
        for name, value in ours.items():
            if name not in env and os.environ.get(name) != value:
                complain(f"this shell's {name} does not apply to a snapshot; --mask sets it")
        try:
            return command(arguments)
        except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
            # The shape of an answer or a fact is known only to the code that uses it.
            raise LazyAccelError(
                f"{arguments.snapshot}: it holds an answer or a fact that this lazyaccel cannot "
                f"use ({type(error).__name__}: {error})"
            ) from error


def _parse_masks(masks: list[str], allowed: list[str]) -> dict[str, str]:
    env = {}
    for mask in masks:
        name, equals, env[name] = mask.partition("=")
        if not equals or name not in allowed:
            raise ValueError(
                f"--mask takes NAME=VALUE, not {mask!r}: choose NAME from {', '.join(allowed)}"
            )
    return env
