"""Run a Python program, and report the lines that start a runtime or come too late after one.

The report goes to stderr, and the exit code is the program's.
"""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from .._output import add_json_option, say

if TYPE_CHECKING:
    from ..._tools.trace import Event

_HEADLINES = {
    "start": "{backend} {was} started{where}",
    "fork": "forked{where} after {backend} {was} started, so the child cannot rely on it",
    "mask": "{variable} changed{where} after {backend} {was} started, too late for this process",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--json] (SCRIPT | -m MODULE) [ARGS ...]"
    add_json_option(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="what to run, and its arguments")


def run(arguments: argparse.Namespace) -> int:
    from ..._tools.trace import trace

    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not words:
        raise ValueError("trace needs a script to run, or -m and a module")

    def on_event(event: Event) -> None:
        _report(json.dumps(event, default=vars) if arguments.json else _describe(event))

    def on_exit(has_started: bool) -> None:
        if not has_started and not arguments.json:
            _report("lazyaccel: no runtime was started in this process")

    return trace(
        words[0], words[1:], is_module=arguments.is_module, on_event=on_event, on_exit=on_exit
    )


def _describe(event: Event) -> str:
    headline = _HEADLINES[event.event].format(
        backend=event.backend,
        variable=event.variable,
        was="was" if event.certain else "may have been",
        where=f" at {event.at}" if event.at else " (the line is not known)",
    )
    lines = [f"lazyaccel: {headline}"]
    if event.at and event.at.source:
        lines.append(f"    {event.at.source}")
    if event.reached_from:
        lines += [f"  reached from {event.reached_from}", f"    {event.reached_from.source or ''}"]
    return "\n".join(lines)


def _report(text: str) -> None:
    # The program may have redirected sys.stderr, or closed it; neither may change what it does.
    if sys.__stderr__:
        with suppress(OSError, ValueError):
            say(text, sys.__stderr__)
            sys.__stderr__.flush()
