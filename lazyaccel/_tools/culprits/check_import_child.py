"""The child of `check_import`: it puts the stand-ins in place, imports, and reports what it saw."""

import ctypes
import faulthandler
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from itertools import dropwhile
from traceback import FrameSummary, StackSummary, extract_tb, walk_stack
from typing import Literal

from ..._backends import registry
from ..._channel import Channel
from ..._defer import importing as imports_under_way
from ..._defer._questions import listeners
from ..._defer.switch import defer, is_on
from ..._fork import stacks
from ..._fork.tracker import tracker
from ..._host.forks import may_import
from ..._host.guest import PACKAGE
from ..._host.process import Process
from ..._records import Record
from ..run import startup
from . import cures, stand_in_machine
from .watch import Line, replacement, watcher

Verdict = Literal["clean", "started", "refused", "unknown"]

_THREAD_GRACE = 0.25  # seconds


class Import(Record):
    """A module that was being imported, and the line that it had reached."""

    module: str
    path: str | None
    line: int | None


class Start(Record):
    """A runtime that an import started."""

    backend: str
    certain: bool  # If not, the call starts it on some machines only.
    culprit: Line
    imports: tuple[Import, ...]  # outermost first
    calls: tuple[Line, ...]  # from the last import's top level down to the runtime
    native_thread: bool  # The culprit is only the line that was running meanwhile.
    advice: str
    replacement: str | None = None  # a call that answers the same question
    other_lines: tuple[Line, ...] = ()  # Each would start it too.
    cured_by_defer: bool | None = None  # None if the trial could not tell
    questions: tuple[str, ...] = ()  # what defer() must be told of, if it is no cure alone


class Refusal(Record):
    """A call that the driver refused under `defer()`, because nobody had started it."""

    call: str
    at: Line


class ImportCheck(Record):
    """What importing one module does."""

    module: str
    verdict: Verdict
    problem: str | None  # why the import did not finish, or could not be judged
    starts: tuple[Start, ...]
    stdout: str  # its beginning
    stdout_size: int
    stderr: str  # its end, and only if the import did not finish
    unwatched: dict[str, str]  # why not, for each backend whose start could go unseen here
    refusals: tuple[Refusal, ...] = ()
    already_deferred: bool = False  # sitecustomize or a .pth file had turned defer() on

    def exit_code(self, *, strict: bool) -> int:
        if self.verdict in ("started", "refused") or (strict and self.stdout_size):
            return 1
        return 0 if self.verdict == "clean" else 2


def main(
    channel: Channel, module: str, from_here: bool, questions: list[str] | None, masks: list[str]
) -> None:
    lock, pid, importing = threading.RLock(), os.getpid(), imports_under_way.current()

    def send(**message: object) -> None:
        if os.getpid() == pid:  # A start in a forked child does not harm the importing process.
            with lock, suppress(EOFError):
                channel.send(json.dumps(message, default=vars).encode())

    faulthandler.enable()
    failures = watcher.begin(main, stand_in=True)
    trapped = sorted(watcher.traps.keys() - failures.keys())
    send(backends=registry.backends(), trapped=trapped, trap_failures=failures)
    if early := ", ".join(watcher.seen):
        send(failure=f"{early} had started before the import, from sitecustomize or a .pth file")
        return

    watcher.listeners.append(lambda name: send(start=_describe(name, module, importing)))
    watcher.repeat_listeners.append(lambda name: send(line=[name, _here(module)]))
    _on_reading(masks, lambda: send(has_read_mask=True))
    send(already_deferred=is_on())
    if questions is not None:
        watcher.listeners.append(
            lambda name: send(candidates=cures.possible_questions(stacks.capture()))
        )
        listeners.append(
            lambda name, answer: send(question=_here(module), answered=answer is not None and name)
        )
        for trap in watcher.traps.values():
            trap.refused = lambda call: send(refusal=Refusal(call, _here(module)))
        defer(*questions)
    machine = None if failures else stand_in_machine.show()
    if from_here:
        sys.path.insert(0, "")
    failure = _import(module)
    _wait_for_threads()
    _flush()

    doubts = [f"this platform cannot be watched: {reason}" for reason in failures.values()]
    doubts += stand_in_machine.doubts(machine) if machine else []
    for name, sign in tracker.look().items():
        if sign.stage != "uncertain" and not watcher.seen.get(name):
            watcher.seen[name] = True
            send(start=_describe(name, module, importing))
        elif sign.stage == "uncertain":
            doubts.append(f"{name} may have started: {sign.evidence}")
    send(failure=failure, doubt=doubts[0] if doubts else None)
    os._exit(0)  # A library's destructor would call stand-ins whose interpreter is gone.


def _on_reading(variables: list[str], tell: Callable[[], None]) -> None:
    """Call `tell` when one of these is read. Every look-up in os.environ encodes the name first."""
    encode = os.environ.encodekey

    def encode_watched(name: str) -> str:
        if name in variables and not _is_an_idle_look_up():
            os.environ.encodekey = encode
            tell()
        return encode(name)

    os.environ.encodekey = encode_watched


def _is_an_idle_look_up() -> bool:
    """Whether the reader is lazyaccel, or tqdm, which goes through every variable on import."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(sys._getframe(2)))
    reader = next((name for name in modules if name not in ("os", "collections.abc")), "")
    return reader.startswith((f"{PACKAGE}.", "tqdm."))


def _import(module: str) -> str | None:
    """Returns why the module's code did not run to its end."""
    package = module.partition(".")[0]
    startup.unshadow(sys.path)
    if module in sys.modules and not may_import(module):  # It ran before anyone was watching.
        startup.forget(package)
    try:
        spec = getattr(import_module(module), "__spec__", None)
    except BaseException as error:
        what = f"the import raised {type(error).__name__}: {error}"[:2000].removesuffix(": ")
        frames = _from_the_import_on(extract_tb(error.__traceback__))
        hidden = ("<frozen", stand_in_machine.__file__)
        frames = [frame for frame in frames if not frame.filename.startswith(hidden)]
        return f"{what} (at {stacks.place(frames[-1])})" if frames else what
    origin, folders = (getattr(spec, key, None) for key in ("origin", "submodule_search_locations"))
    if origin is None and folders:
        return (
            f"{next(iter(folders))} is a folder without __init__.py, so importing it runs no "
            "code: name a module inside it"
        )
    if origin in ("built-in", "frozen") and (file := startup.users_file(package, sys.path)):
        return f"{file} did not run, because Python has a module of that name built in"
    return None


def _wait_for_threads() -> None:
    """An import can leave the start to a thread, which `threading` may know nothing of."""
    # What Python does as it exits: it ends idle executors, and waits for all but daemon threads.
    threading._shutdown()  # type: ignore[attr-defined]
    time.sleep(0)  # eventlet's and gevent's threads run only while this one sleeps.
    deadline = time.monotonic() + _THREAD_GRACE
    while time.monotonic() < deadline and len(list(Process().thread_names())) != 1:
        time.sleep(0.005)


def _flush() -> None:
    for stream in (sys.stdout, sys.__stdout__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)


def _describe(name: str, module: str, importing: list[ModuleSpec]) -> Start | None:
    certain = watcher.seen[name]
    if not certain and name not in watcher.traps:  # Signs that cannot tell are judged at the end.
        return None
    stack = tracker.origins.get(name)
    if is_native := stack is not None and not stack:
        stack = stacks.capture(sys._current_frames()[threading.main_thread().ident or 0])
    frames = _from_the_import_on(stack or [])
    imports = tuple(_step(spec, frames) for spec in tuple(importing))
    if not imports:
        imports = (Import(module, getattr(sys.modules.get(module), "__file__", None), None),)
    blamed = stacks.culprit(StackSummary(frames))
    culprit = Line.of(blamed) if blamed else Line(imports[-1].path or module)
    tops = [position for position, frame in enumerate(frames) if frame.name == "<module>"]
    return Start(
        name,
        certain,
        culprit,
        imports,
        tuple(map(Line.of, frames[tops[-1] if tops else 0 :])),
        is_native,
        "",  # The parent gives it, once it has tried defer().
        replacement(name, StackSummary(frames)),
    )


def _here(module: str) -> Line:
    blamed = stacks.culprit(StackSummary(_from_the_import_on(stacks.capture())))
    return Line.of(blamed) if blamed else Line(module)


def _from_the_import_on(frames: list[FrameSummary]) -> list[FrameSummary]:
    """The frames without those that led to the import, such as this child's `-c` command."""
    ours = ("<string>", import_module.__code__.co_filename, __file__)
    return list(dropwhile(lambda frame: frame.filename in ours, frames))


def _step(spec: ModuleSpec, frames: list[FrameSummary]) -> Import:
    lines = (f.lineno for f in frames if (f.filename, f.name) == (spec.origin, "<module>"))
    return Import(spec.name, spec.origin, next(lines, None) or None)
