"""Reads the main script, for what a clean worker's copy of it lacks.

That copy skips the guard. An unedited program counts on a fork, whose workers would see `scale`:

    scale = 1
    def job(x): return x * scale
    if __name__ == "__main__":
        scale = 10

So a worker is sent the globals that its code uses and that the rest of the script may have changed.
"""

import ast
import dis
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from types import CodeType

from .preloading import parse

# A script that has none of these words cannot tell that it is a worker's copy.
_GUARD_WORDS = {"__main__", "__mp_main__", "parent_process", "current_process"}
_GUARD = "<guard>"
_USES_A_GLOBAL = {"LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME", "STORE_NAME"}
_FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef


@cache
class Script:
    def __init__(self, path: str | None) -> None:
        tree = parse(path)
        self.has_a_guard = not tree.body or _mentions_a_guard(tree)
        #: The globals that the guard's block assigns, and those that a function does.
        self.guarded: set[str] = set()
        self.assigned: set[str] = set()
        self._code: dict[str, set[str]] = defaultdict(set)  # the globals that each definition uses
        self._made_from: dict[str, set[str]] = defaultdict(set)  # the same, for any global
        for statement in tree.body:
            if isinstance(statement, ast.If) and _mentions_a_guard(statement.test):
                self.guarded.update(*map(_names_defined, statement.body))
                self._code[_GUARD] |= self._globals_in(statement)
                continue
            used, defined = self._globals_in(statement), _names_defined(statement)
            for name in defined:
                self._made_from[name] |= used.difference(defined)
            for definition in _definitions(statement):
                self._code[definition.name] |= used
        #: The functions and classes that a pool may be given later.
        self.jobs = self._code.keys() & _handed_on(tree)

    def globals_for(self, definition: str) -> set[str]:
        """What a function or class uses, and some code that it never calls does too."""
        reached: set[str] = set()
        waiting = {definition}
        while waiting:
            reached |= waiting
            waiting = {name for each in waiting for name in self._made_from[each]} - reached
        others = {name for each in self._code.keys() - reached for name in self._code[each]}
        return (reached & others) - (self._code.keys() - self.guarded - self.assigned)

    def _globals_in(self, statement: ast.stmt) -> set[str]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has given them already.
            steps = list(_instructions(compile(ast.Module([statement], []), "", "exec")))
        self.assigned.update(step.argval for step in steps if step.opname == "STORE_GLOBAL")
        return {step.argval for step in steps if step.opname in _USES_A_GLOBAL}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _mentions_a_guard(tree: ast.AST) -> bool:
    values = (value for node in ast.walk(tree) for _, value in ast.iter_fields(node))
    return any(isinstance(value, str) and value in _GUARD_WORDS for value in values)


def _definitions(node: ast.AST) -> list[ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef]:
    if isinstance(node, _FUNCTION | ast.ClassDef):
        return [node]
    return [each for child in ast.iter_child_nodes(node) for each in _definitions(child)]


def _names_defined(node: ast.AST) -> list[str]:
    """The global names that a statement defines or assigns."""
    if isinstance(node, _FUNCTION | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    return [name for child in ast.iter_child_nodes(node) for name in _names_defined(child)]


def _handed_on(tree: ast.Module) -> set[str]:
    """Every name but those of functions, like main(), that are only called outside any closure."""
    nodes = list(ast.walk(tree))
    calls = {node.func for node in nodes if isinstance(node, ast.Call)}
    for node in nodes:
        if isinstance(node, _FUNCTION | ast.Lambda) and node not in tree.body:
            calls.difference_update(ast.walk(node))
    names = {node.id for node in nodes if isinstance(node, ast.Name) and node not in calls}
    return names | {node.name for node in nodes if isinstance(node, ast.ClassDef)}
