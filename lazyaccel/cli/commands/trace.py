"""Run a program, and report the lines that start a runtime or come too late after one.

Its Python children are traced too. The report goes to stderr, and the exit code is the program's.
"""

from __future__ import annotations

import argparse
import json
import sys
import textwrap
from contextlib import suppress
from typing import TYPE_CHECKING

from .. import _program
from .._output import add_json_option, say

if TYPE_CHECKING:
    from ..._tools.trace import Event, Trace

_HEADLINES = {
    "start": "{backend} {was} started{where}",
    "fork": "forked{where} after {backend} {was} started, so the child cannot rely on it",
    "mask": "{variable} changed{where} after {backend} {was} started, too late for this process",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [-h] [--json] {_program.USAGE}"
    add_json_option(parser)
    _program.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..._tools.trace import Trace, end_as

    def on_event(event: Event, is_descendant: bool) -> None:
        as_json = json.dumps(event, default=vars)
        _report(as_json if arguments.json else _describe(event, is_descendant))

    command, trace = _program.command(arguments), Trace(on_event)
    try:
        returncode = trace.run(command)
    except OSError as error:
        raise ValueError(f"cannot run {command[0]!r}: {error.strerror or error}") from None
    if not arguments.json:
        for line in _conclusion(trace):
            _report(f"lazyaccel: {line}")
    return end_as(returncode)


def _describe(event: Event, is_descendant: bool) -> str:
    headline = _HEADLINES[event.event].format(
        backend=event.backend,
        variable=event.variable,
        was="was" if event.certain else "may have been",
        where=f" at {event.at}" if event.at else " (the line is not known)",
    )
    lines = [f"lazyaccel: {f'in process {event.pid}, ' * is_descendant}{headline}"]
    if event.at and event.at.source:
        lines.append(f"    {event.at.source}")
    if event.reached_from:
        lines.append(f"  reached from {event.reached_from}")
        if event.reached_from.source:
            lines.append(f"    {event.reached_from.source}")
    if event.advice:
        lines += (f"  {line}" for line in textwrap.wrap(event.advice, 98, break_on_hyphens=False))
    return "\n".join(lines)


def _conclusion(trace: Trace) -> list[str]:
    """What the trace may have missed. Only with nothing to say there is it an all-clear."""
    lines = [
        f"not traced, since its flags or variables shut lazyaccel out: {command[:200]}"
        for command in trace.escaped
    ]
    if trace.left_running:
        lines.append("the program left processes running, which are traced no further")
    if trace.has_started:
        return lines
    lines += (f"process {pid} ended before it could be checked" for pid in trace.unchecked())
    if not trace.pids:
        return [*lines, "no Python process was traced"]
    count = len(trace.pids)
    where = "this process" if count == 1 else f"any of the {count} Python processes"
    return lines or [f"no runtime was started in {where}"]


def _report(text: str) -> None:
    if sys.stderr:
        with suppress(OSError):  # Whoever read it has gone, and the program must go on.
            say(text, sys.stderr)
            sys.stderr.flush()
