"""Checks whether importing a module starts a runtime, and tries the cures.

The import happens in a fresh child that sees one simulated GPU: see `check_import_child`.
"""

from __future__ import annotations

import json
import math
import os
import threading
import time
from collections.abc import Callable, Container, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from ..._backends import registry
from ..._backends.base import Backend
from ..._backends.plugins import Guarded
from ..._channel import pipe
from ..._child import Child, ChildError
from ..._defer.switch import check_question
from ..._detect import probe
from ..._fork.stacks import is_library
from ..._host.files import ROOT_VARIABLE
from ..snapshots import simulated_environment
from . import cures
from .check_import_child import Import, ImportCheck, Refusal, Start, Verdict
from .watch import Line

_DEFAULT_TIMEOUT = 120.0
_MESSAGE_LIMIT = 1 << 22
_FULL_NODE = 16  # GPUs, so that a mask such as "3" shows one
_MOST_TRIALS = 6  # Each is a whole import.
_MASK = "CUDA_VISIBLE_DEVICES"
_SEVERITY = ("clean", "unknown", "refused", "started")
_KEPT = 1 << 13  # bytes, at each end of a child's output
_DRAIN_PATIENCE = 1.0  # seconds, since a daemon that the child left behind may hold the pipe open


def check_name(module: str) -> str:
    parts = module.split(".") if isinstance(module, str) else [""]
    if not all(part.replace("-", "_").isidentifier() or part.isalnum() for part in parts):
        raise ValueError(f"{module!r} is not a module's name: write it as you would after import")
    return module


def check_import(
    module: str,
    *,
    timeout: float | None = None,
    from_here: bool = False,
    defer: bool = False,
    questions: Sequence[str] = (),
) -> ImportCheck:
    """With `from_here`, the current folder is searched before `sys.path`."""
    check_name(module)
    given = list(map(check_question, questions))
    timeout = _DEFAULT_TIMEOUT if timeout is None else timeout
    if not 0 < timeout < math.inf:
        raise ValueError(f"the timeout must be a positive number of seconds, not {timeout!r}")
    defer = defer or bool(given)
    attempt = partial(_Attempt.with_each_mask, module, from_here, timeout=timeout)
    first = attempt(given if defer else None)
    check = first.check
    if not check.starts:
        return check
    # This shows whether defer() is the cure. It also finds the lines after the first, which never
    # reach the driver because a framework asks it only once.
    trial = first if defer else attempt(given)
    lines = first.starting if defer else first.starting + trial.starting + trial.asking
    cure = _questions_that_cure(trial, given, attempt)
    starts = tuple(_with_trial(each, trial, lines, cure) for each in check.starts)
    return check.replace(starts=starts)


def _questions_that_cure(
    trial: _Attempt, given: list[str], attempt: Callable[[list[str]], _Attempt]
) -> tuple[str, ...]:
    """Try the functions on the way to each start, until the import is clean or none is left."""
    chosen, untried = list(given), list(trial.candidates)
    for _ in range(_MOST_TRIALS):
        if not trial.check.starts or not untried:
            break
        candidate = untried.pop(0)
        retrial = attempt([*chosen, candidate])
        # A function that returns None is called for its side effects, which a copy would lose.
        if candidate in retrial.answered and not retrial.check.problem:
            chosen.append(candidate)
            trial, untried = retrial, [each for each in retrial.candidates if each not in chosen]
    return tuple(chosen) if trial.check.verdict == "clean" and chosen != given else ()


def _with_trial(
    start: Start, trial: _Attempt, lines: list[tuple[str, Line]], questions: tuple[str, ...]
) -> Start:
    """Blame the line that matters most, and advise only what would end the fault."""
    found = trial.check
    cured = False if found.starts or found.refusals else None if found.problem else True
    known = {start.culprit, *(line for name, line in lines if name == start.backend)}
    left = [each for each in found.starts if each.backend == start.backend and not questions]
    to_edit = _as_the_users(left[0]) if left else start
    if left:
        known = known - {left[0].culprit} | {to_edit.culprit}
    if is_library(start.culprit.path):  # Its question matters less than what defer() leaves.
        start = to_edit
    others = sorted(known - {start.culprit}, key=lambda each: (each.path, each.line or 0))
    # Another call in the place of one line is no fix if a second line starts the runtime too.
    instead = None if others or found.refusals else to_edit.replacement
    on_defer = _on_defer(found, questions)
    advice = cures.advise(to_edit.culprit.path, instead, on_defer, is_cure=bool(cured or questions))
    if left and others and trial.asking:
        advice += " If you move it, use `lazyaccel run` too, for the lines that only ask."
    return start.replace(
        advice=advice, other_lines=tuple(others), cured_by_defer=cured, questions=questions
    )


def _as_the_users(start: Start) -> Start:
    """If a library's function uses the device for the user's line, blame that line."""
    if start.replacement or not is_library(start.culprit.path):
        return start
    callers = takewhile(lambda line: line != start.culprit, start.calls)
    own = [line for line in callers if not is_library(line.path)]
    return start.replace(culprit=own[-1]) if own else start


def _on_defer(trial: ImportCheck, questions: tuple[str, ...]) -> str:
    """What the import under `defer()` showed."""
    call = f"lazyaccel.defer({', '.join(map(json.dumps, questions))})"
    cured = f"{call} cures this: under it, the same import started nothing."
    if questions:
        return (
            f"{cured} First check that nothing relies on what such a function changes, since that "
            f"ends with the copy. {cures.how(questions)}"
        )
    starts = map(_as_the_users, trial.starts)
    still = [f"{each.backend} is started at {each.culprit}" for each in starts]
    still += (f"the driver refuses {each.call} at {each.at}" for each in trial.refusals)
    if still:
        return f"{call} does not cure this: under it, {still[0]}."
    if trial.problem:
        return f"Whether {call} cures this is not known: under it, {trial.problem}."
    return f"{cured} {cures.how()}"


class _Attempt:
    """One import in one child."""

    def __init__(
        self,
        module: str,
        from_here: bool,
        questions: list[str] | None,  # None leaves defer() off.
        timeout: float,
        mask: dict[str, str],
        gpus: int = 1,
    ) -> None:
        #: Each line that started a runtime, with its backend.
        self.starting: list[tuple[str, Line]] = []
        #: Each that would have, but for defer().
        self.asking: list[tuple[str, Line]] = []
        #: The functions that defer() could be told of, and those that gave an answer.
        self.candidates: list[str] = []
        self.answered: set[str] = set()
        self._starts: dict[str, Start] = {}
        self._refusals: dict[Refusal, None] = {}
        heard: dict[str, Any] = {}
        stdout, stderr = _Output(), _Output()
        self._callers_masks: dict[str, str] = {}
        try:
            with stdout, stderr, simulated_environment(None, None, mask, {"cuda": gpus}) as machine:
                changed = os.environ.keys() & machine.keys() - {ROOT_VARIABLE}
                self._callers_masks = {name: os.environ[name] for name in changed}
                with Child(
                    f"{__package__}.check_import_child:main",
                    module,
                    from_here,
                    questions,
                    [_MASK, *changed],
                    env={**machine, "PYTHONUNBUFFERED": "1"},  # A crash must not lose its output.
                    stdout=stdout.descriptor,
                    stderr=stderr.descriptor,
                ) as child:
                    self._listen(child, heard, timeout)
        except ChildError as error:
            heard["failure"] = f"the process {error}"
        except OSError as error:
            heard["failure"] = f"the check could not be set up: {error}"

        problem = heard["failure"] or heard.get("doubt")
        self._has_read_mask = "has_read_mask" in heard
        verdict: Verdict = "unknown" if problem else "clean"
        if self._starts or self._refusals:
            verdict = "started" if self._starts else "refused"
        self.check = ImportCheck(
            module,
            verdict,
            problem,
            tuple(self._starts.values()),
            stdout.head.decode(errors="backslashreplace"),
            stdout.size,
            stderr.tail.decode(errors="backslashreplace") if heard["failure"] else "",
            _unwatched(heard, self._starts),
            tuple(self._refusals),
            heard.get("already_deferred", False),
        )

    @classmethod
    def with_each_mask(
        cls, module: str, from_here: bool, questions: list[str] | None, timeout: float
    ) -> _Attempt:
        """An import that reads a mask may depend on it, so try ours, the caller's and none."""
        ours = {_MASK: "0"}
        masked = cls(module, from_here, questions, timeout, ours)
        if masked.check.exit_code(strict=False) == 1 or not masked._has_read_mask:
            return masked
        if masked._callers_masks not in ({}, ours):
            # The caller's mask is for another machine, so only a start counts, and no failure.
            theirs = cls(module, from_here, questions, timeout, masked._callers_masks, _FULL_NODE)
            if theirs.check.exit_code(strict=False) == 1:
                return theirs
        unmasked = cls(module, from_here, questions, timeout, {})
        return max(masked, unmasked, key=lambda each: _SEVERITY.index(each.check.verdict))

    def _listen(self, child: Child, heard: dict[str, Any], timeout: float) -> None:
        """Each start is sent as it happens, so that a later crash or hang cannot hide it."""
        deadline = time.monotonic() + timeout
        while "failure" not in heard:
            try:
                message = json.loads(child.receive(_MESSAGE_LIMIT, deadline - time.monotonic()))
            except ChildError:
                if time.monotonic() < deadline:
                    raise
                message = {"failure": f"the import did not finish in {timeout:g} s"}
            if fields := message.get("start"):
                start = self._starts[fields["backend"]] = _as_start(fields)
                if start.certain:
                    self.starting.append((start.backend, start.culprit))
            elif fields := message.get("line"):
                self.starting.append((fields[0], Line(**fields[1])))
            elif fields := message.get("question"):
                self.asking.append(("cuda", Line(**fields)))  # the only GPU that the child sees
                self.answered.add(message["answered"])
            elif "candidates" in message:
                self.candidates += message["candidates"]
            elif fields := message.get("refusal"):
                self._refusals[Refusal(fields["call"], Line(**fields["at"]))] = None
            else:
                heard.update(message)


def _as_start(fields: dict[str, Any]) -> Start:
    return Start(**fields).replace(
        culprit=Line(**fields["culprit"]),
        imports=tuple(Import(**each) for each in fields["imports"]),
        calls=tuple(Line(**each) for each in fields["calls"]),
    )


def _unwatched(heard: dict[str, Any], started: Container[str]) -> dict[str, str]:
    if "backends" not in heard:  # The child never got as far as watching.
        return {}
    reasons = {}
    for name in registry.backends():
        if name in started or name in heard["trapped"]:
            continue
        if name in heard["trap_failures"]:
            reasons[name] = heard["trap_failures"][name]
        elif name not in heard["backends"]:
            reasons[name] = "it is registered only in the checking process"
        elif probe(name).state != "available":
            reasons[name] = "no such device here for an import to start"
        elif not _has_signs(registry.get(name)):
            reasons[name] = "its backend defines no signs"
    return reasons


def _has_signs(backend: Backend) -> bool:
    own = backend.backend if isinstance(backend, Guarded) else backend
    return type(own).signs is not Backend.signs


class _Output:
    """Collects what a child prints to `descriptor`. Read it once the `with` block has ended."""

    def __init__(self) -> None:
        self.size = 0
        self.head = self.tail = b""

    def __enter__(self) -> _Output:
        reader, self.descriptor = pipe()
        self._thread = threading.Thread(target=self._drain, args=(reader,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self.descriptor)
        self._thread.join(_DRAIN_PATIENCE)

    def _drain(self, reader: int) -> None:
        with open(reader, "rb", buffering=0) as stream:
            while chunk := stream.read(1 << 16):
                self.size += len(chunk)
                self.head += chunk[: _KEPT - len(self.head)]
                self.tail = (self.tail + chunk)[-_KEPT:]
