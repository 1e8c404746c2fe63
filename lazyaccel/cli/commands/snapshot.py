"""Write what detection sees as one JSON file, for a bug report.

It has no real UUID, user name or host name. `lazyaccel --from FILE` replays it.
"""

import argparse

from .._output import add_json_option, say_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..._tools.snapshots import save, take

    snapshot = take()
    if arguments.output in (None, "-"):
        say_json(snapshot)
    else:
        save(snapshot, arguments.output)
    return 0
