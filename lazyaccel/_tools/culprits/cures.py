"""What a culprit asked, whether `defer()` would cure it, and the advice that follows.

All of it is read from a stack. Only check-import tries a cure before it suggests one.
"""

import dis
import re
import sys
from collections.abc import Mapping, Sequence
from inspect import isroutine
from itertools import takewhile
from traceback import FrameSummary, StackSummary
from types import FunctionType, ModuleType
from typing import cast

from ..._defer._table import TABLE
from ..._defer.switch import is_on
from ..._fork import advice, stacks

_ASKS = r"^_?(is|has|get|list|num|detect|query)|count|available|version|capability|properties"
# Whatever in these can be deferred, the table has already.
_NO_QUESTIONS = ("torch", "cuda", "__main__", *sys.stdlib_module_names)
_MOVES_A_MODEL = ("torch.nn.modules.module.to", "torch.nn.modules.module.cuda")


def called(stack: StackSummary) -> list[str]:
    """The framework's function that the culprit called, such as "torch.cuda.is_available".

    A native function has no frame, so then it is the name of each call on the culprit's line.
    """
    for frame in _inside(stack):
        if (module := stacks.module_in(frame.filename)).split(".")[0] in stacks.GO_BETWEENS:
            return [f"{module}.{frame.name}"]
    return _calls_on(stacks.culprit(stack))


def _inside(stack: StackSummary) -> list[FrameSummary]:
    """The frames that the culprit's line led to, outermost first."""
    culprit = stacks.culprit(stack)
    return list(takewhile(lambda each: each is not culprit, reversed(stack)))[::-1]


def _calls_on(frame: FrameSummary | None) -> list[str]:
    return re.findall(r"(\w+)\(", frame.line or "") if frame else []


def guess(stack: StackSummary) -> tuple[str, bool]:
    """What is known of `defer()` as a cure without trying it, and whether it is one."""
    if not is_on() and _is_in_the_table(stack):
        return f"lazyaccel.defer() answers that question without starting anything. {how()}", True
    if not is_on() and any(name in _MOVES_A_MODEL for name in called(stack)):
        return f"lazyaccel.defer() has a model wait until a worker needs it. {how()}", True
    for name in possible_questions(stack):
        if re.search(_ASKS, name.partition(":")[2], re.I):  # Others may use the device.
            said = f'lazyaccel.defer("{name}") should cure this, if that only returns plain data.'
            return f"{said} {how([name])}", True
    if is_on():
        return "lazyaccel.defer() is on: it does not cure this, or was called after it.", False
    return "lazyaccel.defer() is not known to cure this; `lazyaccel trace --defer` tries.", False


stacks.explainers.append(lambda stack: guess(stack)[0])


def how(questions: Sequence[str] = ()) -> str:
    options = "".join(f" --question {each}" for each in questions)
    return f"Call it before the import, or start the program with `lazyaccel run{options}`."


def advise(path: str, instead: str | None, on_defer: str, *, is_cure: bool) -> str:
    """What to do about a culprit in the file `path`.

    `instead` is a call that would end the fault in its place, and `on_defer` says whether `defer()`
    is a cure. For an installed package that comes first, since the reader cannot edit the line.
    """
    is_theirs = stacks.is_installed(path)
    if instead and not is_theirs:
        edit = f"Use {instead}, which starts nothing."
        return f"{edit} Or leave the line: {on_defer}" if is_cure else edit
    if not is_cure:
        move = "Import it" if is_theirs else "Run that line, and any later use of the device,"
        on_defer = f"{on_defer} {move} only in the workers, or {advice.AFRESH}"
    return f"{on_defer} The package itself could use {instead}." if instead else on_defer


def _is_in_the_table(stack: StackSummary) -> bool:
    """Whether the culprit asked a question that `defer()` knows."""
    if (culprit := stacks.culprit(stack)) is None:
        return False
    inside = _inside(stack)
    # A native function has no frame, so it is known by the innermost line's calls.
    names = {*(each.name for each in inside), *_calls_on(stack[-1])} - {"_lazy_init"}
    packages = {stacks.module_in(each.filename).partition(".")[0] for each in (*inside, culprit)}
    return any(
        name.partition(":")[2] in names
        for row in TABLE
        if row.module.partition(".")[0] in (packages if inside else {*packages, *sys.modules})
        for name in row.question_names()
    )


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
            owner, value = None, cast(object, home)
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


def _namespace(value: object) -> Mapping[str, object]:
    """A module's names, read so that a lazy one imports nothing."""
    return object.__getattribute__(value, "__dict__") if issubclass(type(value), ModuleType) else {}
