"""Print how many devices this process can see."""

import argparse

from ..._detect.queries import device_count
from .._output import add_json_option, say, say_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", nargs="?", help="default: the one this process would use")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    count = device_count(arguments.backend)
    if arguments.json:
        say_json({"count": count})
    else:
        say(str(count))
    return 0
