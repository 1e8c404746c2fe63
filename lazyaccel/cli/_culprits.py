"""`check-import` and `trace`, which find the line that starts a runtime."""

from __future__ import annotations

import argparse
import json
import os
import sys
import textwrap
from contextlib import suppress
from typing import TYPE_CHECKING

from . import _launching
from ._output import AddCommand, add_json_option, say, say_json

if TYPE_CHECKING:
    from .._tools.culprits.trace import Event, Trace

_HEADLINES = {
    "start": "{backend} {was} started{where}",
    "fork": "forked{where} after {backend} {was} started, so the child cannot rely on it",
    "mask": "{variable} changed{where} after {backend} {was} started, too late for this process",
}


def add_commands(add: AddCommand) -> None:
    _configure_check_import(add("check-import", _check_import))
    _configure_trace(add("trace", _trace))


def _configure_check_import(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("modules", nargs="+", metavar="MODULE")
    parser.add_argument("--strict", action="store_true", help="fail on output to stdout too")
    parser.add_argument(
        "--defer",
        action="store_true",
        help="import under lazyaccel.defer(), and fail on a call that needed a started driver too",
    )
    _launching.add_question_option(parser)
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="for each import (default: 120)"
    )
    add_json_option(parser)


def _check_import(arguments: argparse.Namespace) -> int:
    """Import modules in fresh children, and name any line that starts a runtime.

    It needs no GPU. Exits 0 if no runtime started, 1 if one did, and 2 if it could not tell.
    """
    from .._tools.culprits.check_import import check_import, check_name
    from .._tools.culprits.check_import_report import describe, describe_unwatched

    # The current folder counts, as it does for `python -c "import MODULE"`.
    from_here = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    checks = []
    for module in list(map(check_name, arguments.modules)):
        checks.append(
            check_import(
                module,
                timeout=arguments.timeout,
                from_here=from_here,
                defer=arguments.defer,
                questions=arguments.question,
            )
        )
        if not arguments.json:
            say(describe(checks[-1], strict=arguments.strict))
    if arguments.json:
        say_json({"modules": checks})
    elif unwatched := describe_unwatched(checks):
        say(unwatched)
    codes = {check.exit_code(strict=arguments.strict) for check in checks}
    return 1 if 1 in codes else max(codes)


def _configure_trace(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--json] [--defer] [--clean-workers] [--claim]\n"
    parser.usage += f"{'':23}[--question NAME] {_launching.PROGRAM_USAGE}"
    add_json_option(parser)
    parser.add_argument("--defer", action="store_true", help="trace it as `run` would run it")
    _launching.add_defer_options(parser)
    _launching.add_program_arguments(parser)


def _trace(arguments: argparse.Namespace) -> int:
    """Run a program, and report the lines that start a runtime or come too late after one.

    Its Python children are traced too. The report goes to stderr, and the exit code is the
    program's.
    """
    from .._tools.culprits.trace import Trace, end_as

    def on_event(event: Event, is_descendant: bool) -> None:
        as_json = json.dumps(event, default=vars)
        _report(as_json if arguments.json else _describe(event, is_descendant))

    command, trace = _launching.program_in(arguments), Trace(on_event)
    if arguments.defer or arguments.question or arguments.clean_workers or arguments.claim:
        os.environ.update(_launching.defer_variables(arguments))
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
