"""How `exec`, `run` and `trace` are told what to run, and how a command becomes it."""

import argparse

from ._output import complain

_CANNOT_RUN, _NOT_FOUND = 126, 127
USAGE = "(SCRIPT | -m MODULE | -c CODE | COMMAND) [ARGS ...]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_mutually_exclusive_group()
    for option, text in (("-m", "run a module"), ("-c", "run a string of Python")):
        kinds.add_argument(option, dest="option", action="store_const", const=option, help=text)
    parser.add_argument("program", nargs=argparse.REMAINDER, help="what to run, and its arguments")


def command(arguments: argparse.Namespace) -> list[str]:
    from .._tools.startup import command_for

    words = without_dashes(arguments.program)
    if not words:
        raise ValueError(f"{arguments.subcommand} needs a script, -m MODULE, -c CODE or a command")
    return command_for(words, arguments.option)


def without_dashes(words: list[str]) -> list[str]:
    return words[1:] if words[:1] == ["--"] else words


def become(command: list[str]) -> int:
    """Replace this process. Only if that fails does it return, with a shell's exit code."""
    from .._workers.launch import replace_with

    try:
        replace_with(command)
    except OSError as error:
        complain(f"cannot run {command[0]!r}: {error.strerror}")
        is_missing = isinstance(error, (FileNotFoundError, NotADirectoryError))
        return _NOT_FOUND if is_missing else _CANNOT_RUN
