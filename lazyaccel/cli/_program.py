"""The arguments with which `run` and `trace` are told what to run."""

import argparse

USAGE = "(SCRIPT | -m MODULE | -c CODE | COMMAND) [ARGS ...]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_mutually_exclusive_group()
    for option, text in (("-m", "run a module"), ("-c", "run a string of Python")):
        kinds.add_argument(option, dest="option", action="store_const", const=option, help=text)
    parser.add_argument("program", nargs=argparse.REMAINDER, help="what to run, and its arguments")


def command(arguments: argparse.Namespace) -> list[str]:
    from .._tools.startup import command_for

    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not words:
        raise ValueError(f"{arguments.subcommand} needs a script, -m MODULE, -c CODE or a command")
    return command_for(words, arguments.option)
