"""Decides what a template holds, by reading the program's own modules without running them.

A module that is imported once shares its files, generators and timers with every worker. So each
worker runs the program's own modules itself, and the template holds what they import:

    preload=["dataset"]     dataset.py: import torch, labels     template: torch, json
                            labels.py:  import json              worker:   dataset
"""

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name

from .._host import PACKAGE
from .sending import main_script

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# Code that can change what a later import does, as setting KERAS_BACKEND does.
_CONFIGURES = re.compile(
    r"environ\[.*\] \+?= |environ\.(setdefault|update|pop)|putenv|dotenv"
    r"|sys\.(path|meta_path)\b|sys\.modules\[.*\] = |addsitedir|monkey"
)


class Plan:
    """Which modules a template imports, and which are left to each worker."""

    def __init__(self, preload: Sequence[str], import_once: Sequence[str] = ()) -> None:
        #: For the template, in order. Each module has the names that are imported from it.
        self.held: dict[str, list[str]] = {name: [] for name in import_once}
        self.import_once, self.named = import_once, {*preload, *import_once}
        self.path, self._seen, self._has_stopped = search_path(), {*import_once}, False
        for name in preload:
            if name != "__main__":
                self._follow(name)
            elif (script := main_script()) and name not in import_once:
                self._read(name, script, getattr(sys.modules[name], "__package__", None))
        self.for_workers = [name for name in preload if name not in self.held]

    def add_what_is_imported(self) -> None:
        """Also hold the installed packages that this process has imported."""
        for name in list(sys.modules):
            if "." not in name and not name.startswith("_"):
                spec = _find(name)
                if spec and spec.name == name and _is_installed(spec):
                    self.held.setdefault(name, [])

    def _follow(self, module: str, names: Sequence[str] = ()) -> None:
        """Take note of `from module import names`."""
        spec, parts = None, module.split(".")
        for depth, part in enumerate(parts, 1):
            if self._has_stopped or not (spec := _find(part, spec)):
                return
            if _is_installed(spec):
                self.held.setdefault(module, []).extend(names)
                return
            is_package = spec.submodule_search_locations is not None
            package = ".".join(parts[: depth if is_package else depth - 1])
            self._read(".".join(parts[:depth]), spec.origin, package)
        for name in names:
            self._follow(f"{module}.{name}")

    def _read(self, module: str, path: str | None, package: str | None) -> None:
        if module in self._seen:
            return
        self._seen.add(module)
        for statement in _unconditional(parse(path).body):
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    self._follow(alias.name)
            elif isinstance(statement, ast.ImportFrom):
                with suppress(ImportError):  # The worker reports a relative import that is wrong.
                    name = resolve_name("." * statement.level + (statement.module or ""), package)
                    self._follow(name, [alias.name for alias in statement.names])
            # If it has run here, then the template starts with the variables and path that it set.
            elif module not in sys.modules and _CONFIGURES.search(ast.unparse(statement)):
                self._has_stopped = True


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def parse(path: str | None) -> ast.Module:
    """A source file's tree. It is empty if the file is something else, or cannot be read."""
    unreadable = (FileNotFoundError, NotADirectoryError, PermissionError, SyntaxError, ValueError)
    if path and not path.endswith(".so"):
        with suppress(*unreadable), open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are for whoever compiles it.
            return ast.parse(file.read())
    return ast.Module([], [])


def _unconditional(statements: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        if isinstance(statement, ast.Try | ast.With):
            yield from _unconditional(statement.body)
        yield statement


def _find(name: str, package: ModuleSpec | None = None) -> ModuleSpec | None:
    """Find a module by the last part of its name, without importing its package."""
    if package:
        return PathFinder.find_spec(name, list(package.submodule_search_locations or ()))
    try:
        return find_spec(name)
    except ValueError:  # It is in sys.modules, but was made by hand.
        return None


def _is_installed(spec: ModuleSpec) -> bool:
    program = getattr(sys.modules["__main__"], "__package__", None) or ""
    if spec.name == PACKAGE or spec.origin in ("built-in", "frozen"):
        return True
    if spec.name == program.partition(".")[0]:  # as in `python -m program.train`
        return False
    paths = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    return all(is_in_a_package_folder(path) or is_standard(path) for path in paths)


def is_in_a_package_folder(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_standard(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY)
