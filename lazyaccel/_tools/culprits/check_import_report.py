"""Puts the result of `check_import` into words."""

import textwrap
from collections.abc import Iterable, Iterator

from .check_import_child import ImportCheck, Start
from .watch import Line

_QUOTED_LINES, _WIDTH = 8, 88
_ALREADY_DEFERRED = (
    "defer() was on before the import, from sitecustomize or a .pth file. Without it, the import "
    "may start a runtime."
)
_REFUSED = (
    "The import expects the driver to have started, and may take its error for an answer. Import "
    "it without defer(), after the fork."
)


def describe(check: ImportCheck, *, strict: bool) -> str:
    started = " and ".join(start.backend for start in check.starts)
    verb = "starts" if any(start.certain for start in check.starts) else "can start"
    headline = {"clean": "clean", "started": f"{verb} {started}", "unknown": "could not tell"}
    headline["refused"] = "goes wrong under defer()"
    lines = [f"{check.module}: {headline[check.verdict]}"]
    if check.verdict == "clean" and check.stdout_size:
        lines = [f"{check.module}: starts no runtime, but prints"]
    if check.already_deferred:
        lines += _field("note", textwrap.wrap(_ALREADY_DEFERRED, _WIDTH))
    for start in check.starts:
        lines += _start(start)
    for refusal in check.refusals:
        said = f'{refusal.call} failed with "not initialized" at'
        lines += _field("refused", [said, *_quoted(refusal.at)])
    if check.verdict == "refused":
        lines += _field("fix", textwrap.wrap(_REFUSED, _WIDTH))
    if check.problem and check.verdict != "unknown":
        lines += _field(
            "after", ["with only a stand-in for the driver,", *check.problem.splitlines()]
        )
    elif check.problem:
        lines += _field("reason", check.problem.splitlines())
        lines += _field("stderr", check.stderr.strip().splitlines()[-_QUOTED_LINES:])
    if check.stdout_size:
        warning = "an error under --strict" if strict else "which can corrupt a worker's protocol"
        quoted = map(repr, check.stdout.splitlines()[:_QUOTED_LINES])
        lines += _field("stdout", [f"{check.stdout_size} bytes, {warning}", *quoted])
    return "\n".join(lines)


def describe_unwatched(checks: Iterable[ImportCheck]) -> str:
    by_reason: dict[str, dict[str, None]] = {}
    for check in checks:
        for name, reason in check.unwatched.items():
            by_reason.setdefault(reason, {})[name] = None
    return "\n".join(
        f"Not watched on this machine: {', '.join(names)} ({reason})."
        for reason, names in by_reason.items()
    )


def _start(start: Start) -> Iterator[str]:
    culprit = _quoted(start.culprit)
    if start.native_thread:
        culprit.append("(a native thread made the call while this ran)")
    elif start.culprit.line is None:
        culprit.append("(somewhere in this module)")
    if not start.certain:
        culprit.append("(with some drivers, this call already starts the runtime)")
    yield from _field("backend", [start.backend])
    width = max(len(step.module) for step in start.imports)
    steps = (
        f"{step.module:{width}}  {Line(step.path or '', step.line)}".rstrip()
        for step in start.imports
    )
    yield from _field("imports", steps)
    if len(start.calls) > 1:
        yield from _field("calls", map(str, start.calls))
    yield from _field("culprit", culprit)
    yield from _field("also", (text for line in start.other_lines for text in _quoted(line)))
    advice = textwrap.wrap(start.advice, _WIDTH, break_long_words=False, break_on_hyphens=False)
    yield from _field("fix", advice)


def _quoted(line: Line) -> list[str]:
    return [str(line), *filter(None, [line.source])]


def _field(label: str, lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        yield f"  {label:9}{line}"
        label = ""
