"""`--from FILE`: runs a command on a snapshot's machine instead of this one."""

import argparse
import os
from collections.abc import Callable

from .._errors import LazyAccelError
from ._output import complain

#: The others run programs or runtimes, which would meet the real machine.
COMMANDS = ("count", "current", "doctor", "snapshot")


def add_options(parser: argparse.ArgumentParser, masks: str) -> None:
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


def run(arguments: argparse.Namespace) -> int:
    """Run the chosen command, on the snapshot if there is one."""
    masks = [*getattr(arguments, "masks_before", ()), *getattr(arguments, "masks_after", ())]
    command: Callable[[argparse.Namespace], int] = arguments.run
    if not hasattr(arguments, "snapshot"):
        if masks:
            raise ValueError("--mask goes with --from. For this machine, set the variable itself.")
        return command(arguments)
    if arguments.subcommand not in (None, *COMMANDS):
        raise ValueError(
            f"`{arguments.subcommand}` works on the real machine, so it cannot take --from. "
            f"The report and these can: {', '.join(COMMANDS)}."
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
