"""Captures the stack that started a runtime, and finds the line in it that someone can change."""

import dis
import os
import re
import sys
import typing  # Before traceback, which on 3.14 fails if another thread is importing this.
from collections.abc import Mapping, Sequence
from inspect import isroutine
from itertools import takewhile
from traceback import FrameSummary, StackSummary, walk_stack
from types import FrameType, FunctionType, ModuleType

from .._defer._table import TABLE, in_force
from .._words import plain

_HIDDEN = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen ")
_STANDARD_LIBRARY = os.path.dirname(walk_stack.__code__.co_filename) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
# Frameworks and bindings: their functions start a runtime because the caller asked for a device.
_GO_BETWEENS = (
    *("torch", "torch_npu", "torch_xla", "habana_frameworks", "triton"),
    *("jax", "jaxlib", "jax_plugins", "tensorflow", "paddle", "mlx", "onnxruntime"),
    *("cuda", "cupy", "cupyx", "numba", "numba_cuda", "pycuda", "pyopencl", "cffi"),
)
# Whatever in these can be deferred, the table has already.
_ASKS = r"^_?(is|has|get|list|num|detect|query)|count|available|version|capability|properties"
_NO_QUESTIONS = ("torch", "cuda", "__main__", *sys.stdlib_module_names)


def capture(frame: FrameType | None = None) -> StackSummary:
    """This thread's stack, or `frame`'s, outermost first, without lazyaccel's own frames."""
    frames = []
    for each, line in walk_stack(frame or sys._getframe()):
        path = each.f_code.co_filename
        if path == "<dynamic-code>":  # a function that cloudpickle sent here, as dask does
            path = each.f_globals.get("__file__") or path
        if not path.startswith(_HIDDEN):
            frames.append((path, line, each.f_code.co_name, None))
    # Made from plain tuples, it holds no code object and can be pickled.
    return StackSummary.from_list(frames[::-1])


def somewhere_in(path: str, reached_by: Sequence[FrameSummary]) -> StackSummary:
    """A stack that ends in a module's top level, at a line that is not known: line 0."""
    return StackSummary([*reached_by, FrameSummary(path, 0, "<module>", line="")])


def culprit(stack: StackSummary) -> FrameSummary | None:
    """The innermost line that is not inside a function of a framework or the standard library.

    A module's top level always counts, since whoever imports it has asked for nothing.
    """
    for frame in reversed(stack):
        if frame.filename == "<string>" and frame is not stack[0]:  # exec(): nothing to open
            continue
        if frame.name == "<module>" or not _is_go_between(frame.filename):
            return frame
    return stack[-1] if stack else None


def users_caller(stack: StackSummary) -> FrameSummary | None:
    """If the culprit is in an installed library, the last line on the way there that is not."""
    frame = culprit(stack)
    if frame is None or not _is_library(frame.filename):
        return None
    theirs = (each for each in reversed(stack) if not _is_library(each.filename))
    return next((each for each in theirs if each.filename != "<string>" or each is stack[0]), None)


def called(stack: StackSummary) -> list[str]:
    """The framework's function that the culprit called, such as "torch.cuda.is_available".

    A native function has no frame, so then it is the name of each call on the culprit's line.
    """
    frame = culprit(stack)
    if frame is None:
        return []
    for inner in reversed(list(takewhile(lambda each: each is not frame, reversed(stack)))):
        if module := _framework_module(inner.filename):
            return [f"{module}.{inner.name}"]
    return _calls_on(frame)


def _calls_on(frame: FrameSummary) -> list[str]:
    return re.findall(r"(\w+)\(", frame.line or "")


def is_deferrable(stack: StackSummary) -> bool:
    """Whether the culprit asked a question that `defer()`, which is still off, would answer."""
    frame = culprit(stack)
    if frame is None or in_force:
        return False
    inside = list(takewhile(lambda each: each is not frame, reversed(stack)))
    # A native function has no frame, so it is known by the innermost line's calls.
    names = {each.name for each in inside} | set(_calls_on(stack[-1]))
    packages = {(_module_in(each.filename) or "").partition(".")[0] for each in (*inside, frame)}
    for row in TABLE:
        package = row.module.partition(".")[0]
        if package in packages or (not inside and package in sys.modules):
            questions = row.names(f"{row.lasting} {row.idle} {row.fresh}")
            if names & {name.partition(":")[2] for name in questions} - {"_lazy_init"}:
                return True
    return False


def possible_questions(stack: StackSummary) -> list[str]:
    """The functions on the way to a start that `defer()` could be told of, innermost first.

    One that sets a global variable is called for that effect, which a copy would lose.
    """
    files = {_namespace(each).get("__file__"): each for each in sys.modules.copy().values()}
    unfinished = {frame.filename for frame in stack if frame.name == "<module>"}
    found: list[str] = []
    for frame in reversed(stack):
        home = files.get(frame.filename)
        for path in re.findall(r"([\w.]+)\(", frame.line or "") if home else ():
            owner, value = None, typing.cast(object, home)
            for name in path.split("."):
                owner, value = value, _namespace(value).get(name)
            if isinstance(value, FunctionType):
                if _changes_a_global(value):
                    return found
                owner, name = sys.modules.get(value.__module__), value.__qualname__
            elif owner is home:  # A native function was imported by name.
                owner = sys.modules.get(getattr(value, "__module__", ""))
            if isroutine(value) and isinstance(owner, ModuleType) and name.isidentifier():
                module = owner.__name__
                # defer() takes a function over when its module has been imported, and no sooner.
                is_imported = _namespace(owner).get("__file__") not in unfinished
                if is_imported and module.split(".")[0] not in _NO_QUESTIONS:
                    found.append(f"{module}:{name}")
        if frame.name == "<module>":
            break
    return found


def _changes_a_global(function: FunctionType) -> bool:
    steps = " ".join(each.opname for each in dis.get_instructions(function))
    return bool(re.search(r"STORE_GLOBAL|LOAD_GLOBAL (STORE_ATTR|\w+ STORE_SUBSCR)", steps))


def likely_question(stack: StackSummary) -> str | None:
    """One to suggest untried, going by its name. A function that uses the device is none."""
    names = possible_questions(stack)
    return next((name for name in names if re.search(_ASKS, name.partition(":")[2], re.I)), None)


def _namespace(value: object) -> Mapping[str, object]:
    """A module's names, read so that a lazy one imports nothing."""
    return object.__getattribute__(value, "__dict__") if issubclass(type(value), ModuleType) else {}


def on_defer(stack: StackSummary) -> str:
    """Says whether `defer()` cures the culprit, as far as that is known without trying it."""
    if is_deferrable(stack):
        return "lazyaccel.defer() answers that question without starting anything."
    if question := likely_question(stack):
        return f'lazyaccel.defer("{question}") should cure this, if that only returns plain data.'
    if in_force:
        return "lazyaccel.defer() is on: it does not cure this, or was called after it."
    return "lazyaccel.defer() is not known to cure this; `lazyaccel check-import --defer` tries."


def how_to_cure(stack: StackSummary) -> str | None:
    """How to turn on the cure that `on_defer` names, if it names one."""
    if is_deferrable(stack):
        return how_to_defer()
    question = likely_question(stack)
    return how_to_defer([question]) if question else None


def how_to_defer(questions: Sequence[str] = ()) -> str:
    options = "".join(f" --question {each}" for each in questions)
    return f"Call it before the import, or start the program with `lazyaccel run{options}`."


def account(stack: StackSummary) -> list[str]:
    """An error's lines on the culprit. Its reader cannot edit one in an installed package."""
    lines, frame = [f"    started at {blame(stack)}"], culprit(stack)
    if frame is not None and is_installed(frame.filename):
        lines.append(f"    {on_defer(stack)} {how_to_cure(stack) or ''}".rstrip())
    return lines


def blame(stack: StackSummary) -> str:
    """The line to change, as `path:line`; if a library's, also the user's that led there."""
    frame = culprit(stack)
    if frame is None:
        return "a thread with no Python code"
    caller = users_caller(stack)
    return f"{place(frame)}, reached from {place(caller)}" if caller else place(frame)


def place(frame: FrameSummary) -> str:
    """As `path:line`, and with the source if there is no file to open, as for a notebook's cell."""
    where = f"{frame.filename}:{frame.lineno}" if frame.lineno else frame.filename
    if frame.line and frame.filename != "<string>" and not os.path.exists(frame.filename):
        return f"{where} (`{plain(frame.line)}`)"
    return where


def is_installed(path: str) -> bool:
    return any(mark in path for mark in _INSTALLED)


def _is_library(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or is_installed(path)


def _is_go_between(path: str) -> bool:
    return bool(_framework_module(path)) or (_is_library(path) and not is_installed(path))


def _framework_module(path: str) -> str | None:
    """The name of the module in this file, if it is part of a framework or a binding."""
    module = _module_in(path)
    return module if module and module.partition(".")[0] in _GO_BETWEENS else None


def _module_in(path: str) -> str | None:
    """The name of the module in an installed package's file."""
    inside = [path.rpartition(mark)[2] for mark in _INSTALLED if mark in path]
    if not inside:  # A framework can also run from its own checkout.
        for name in _GO_BETWEENS:
            file = getattr(sys.modules.get(name), "__file__", None) or ""
            home = file.removesuffix("__init__.py")
            if home != file and path.startswith(home):
                inside.append(os.path.join(name, path.removeprefix(home)))
    parts = os.path.splitext(inside[0])[0].split(os.sep) if inside else [""]
    return ".".join(parts).removesuffix(".__init__") if len(parts) > 1 else None
