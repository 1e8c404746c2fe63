"""Print the backend that this process would use. With none, print nothing and exit 1."""

import argparse

from ..._detect.choice import current
from .._output import add_json_option, complain, say, say_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--package", help="count only this package's build, such as torch")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    choice = current(package=arguments.package)
    if arguments.json:
        say_json({"current": choice})
    elif choice:
        say(choice)
    else:
        complain("no backend is both built and available; run `lazyaccel doctor` to see why")
    return 0 if choice else 1
