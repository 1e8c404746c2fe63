"""The child of `check_import`: it puts the stand-ins in place, imports, and tells what it saw."""

import ctypes
import faulthandler
import json
import os
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from itertools import dropwhile
from traceback import FrameSummary, StackSummary, extract_tb

from ..._child.channel import Channel
from ..._detect import registry
from ..._fork import stacks
from ..._fork.tracker import tracker
from ..watch import Line, importing as imports_under_way, watcher
from ._findings import Import, Start

_THREAD_GRACE = 0.25  # seconds
_LATER = "Move the call into a function that runs when the device is first needed"


def main(channel: Channel, argument: str) -> None:
    module, from_here = json.loads(argument)
    lock, pid, importing = threading.RLock(), os.getpid(), imports_under_way.current()

    def send(**message: object) -> None:
        if os.getpid() == pid:  # What a fork starts is not started in the importing process.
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
    if from_here:
        sys.path.insert(0, "")
    failure = _import(module)
    _wait_for_threads()
    _flush()

    doubts = [f"this platform cannot be watched: {reason}" for reason in failures.values()]
    for name, sign in tracker.look().items():
        if sign.stage != "uncertain" and not watcher.seen.get(name):
            watcher.seen[name] = True
            send(start=_describe(name, module, importing))
        elif sign.stage == "uncertain":
            doubts.append(f"{name} may have started: {sign.evidence}")
    send(failure=failure, doubt=doubts[0] if doubts else None)
    os._exit(0)  # A library's destructor would call stand-ins whose interpreter is gone.


def _import(module: str) -> str | None:
    try:
        import_module(module)
    except BaseException as error:
        what = f"the import raised {type(error).__name__}: {error}"[:2000].removesuffix(": ")
        frames = _from_the_import_on(extract_tb(error.__traceback__))
        frames = [frame for frame in frames if not frame.filename.startswith("<frozen")]
        return f"{what} (at {stacks.place(frames[-1])})" if frames else what
    return None


def _wait_for_threads() -> None:
    """An import can leave the start to a thread of its own."""
    # What Python does as it exits: it ends idle executors, and waits for all but daemon threads.
    threading._shutdown()  # type: ignore[attr-defined]
    deadline = time.monotonic() + _THREAD_GRACE
    for thread in threading.enumerate():
        with suppress(RuntimeError, AssertionError):  # this one, or one that Python did not start
            thread.join(max(0, deadline - time.monotonic()))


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
    importer = threading.main_thread().ident or 0
    if threading.get_ident() == importer:
        frames = importers_frames = _from_the_import_on(stack or [])
    else:
        importers_frames = _from_the_import_on(stacks.capture(sys._current_frames()[importer]))
        frames = list(stack or importers_frames)

    imports = tuple(_step(spec, importers_frames) for spec in tuple(importing))
    if not imports:
        imports = (Import(module, getattr(sys.modules.get(module), "__file__", None), None),)
    blamed = stacks.culprit(StackSummary(frames))
    culprit = Line.of(blamed) if blamed else Line(imports[-1].path or module)
    tops = [position for position, frame in enumerate(frames) if frame.name == "<module>"]
    called = [frame.name for frame in frames[frames.index(blamed) + 1 :]] if blamed else []
    return Start(
        name,
        certain,
        culprit,
        imports,
        tuple(map(Line.of, frames[tops[-1] if tops else 0 :])),
        stack is not None and not stack,
        _advice(name, [culprit.source or "", *called]),
    )


def _from_the_import_on(frames: list[FrameSummary]) -> list[FrameSummary]:
    """Without this child's own beginning: its `-c` command and `import_module`."""
    ours = ("<string>", import_module.__code__.co_filename, __file__)
    return list(dropwhile(lambda frame: frame.filename in ours, frames))


def _step(spec: ModuleSpec, frames: list[FrameSummary]) -> Import:
    lines = (f.lineno for f in frames if (f.filename, f.name) == (spec.origin, "<module>"))
    return Import(spec.name, spec.origin, next(lines, None) or None)


def _advice(name: str, clues: list[str]) -> str:
    known = watcher.traps[name].advice if name in watcher.traps else {}
    for clue in clues:
        for word, call in known.items():
            if word in clue.lower().replace("_", ""):
                return f"Use {call}, which starts nothing."
    return (
        f'{_LATER}, or queue it with lazyaccel.on_init("{name}", callback). To ask whether there '
        f'is a device, use lazyaccel.is_available("{name}").'
    )
