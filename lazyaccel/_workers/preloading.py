"""Decides what a template holds, by reading the program's own modules without running them.

A module that is imported once shares its files, generators and timers with every worker. So each
worker runs the program's own modules itself, and the template holds what they import:

    preload=["dataset"]     dataset.py: import torch, labels     template: torch, json
                            labels.py:  import json              worker:   dataset

Whether that was too early for a package shows only when they run: see `import_watch`.
"""

import ast
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from itertools import dropwhile

from .._host.guest import PACKAGE
from .import_watch import with_packages
from .sending import is_in_a_package_folder, is_standard, main_script


class Plan:
    """Which modules a template imports, and which are left to each worker."""

    def __init__(self, preload: Sequence[str], import_once: Sequence[str] = ()) -> None:
        #: For the template, in order. `from module import name` adds "module.name".
        self.held = dict.fromkeys(import_once)
        #: Each worker imports these, which takes no time for those that are held.
        self.for_workers = list(preload)
        self.import_once, self.path, self._seen = import_once, search_path(), {*import_once}
        for name in preload:
            if name != "__main__":
                self._follow(name)
            else:
                self._read(name, main_script(), getattr(sys.modules[name], "__package__", None))

    def add_what_is_imported(self) -> None:
        """Also hold the installed packages that this process has imported."""
        for name in list(sys.modules):
            if "." not in name and not name.startswith("_"):
                spec = _find(name)
                if spec and spec.name == name and self._is_a_library(spec):
                    self.held.setdefault(name)

    def leave_out(self, module: str) -> bool:
        """Do without a module and its parts, and say whether it was held."""
        parts = [name for name in list(self.held) if module in with_packages(name)]
        for name in parts:
            self.held.pop(name, None)
        return bool(parts)

    def end_before(self, modules: Sequence[str]) -> None:
        """Leave to the workers the first of these modules, and all that come after it."""
        for name in list(dropwhile(lambda name: name not in modules, list(self.held))):
            self.held.pop(name, None)

    def _follow(self, module: str) -> None:
        spec = None
        for name in with_packages(module):
            if not (spec := _find(name.rpartition(".")[2], spec)):
                return
            if self._is_a_library(spec):
                self.held.update(dict.fromkeys(with_packages(module)[name.count(".") :]))
                return
            is_package = spec.submodule_search_locations is not None
            self._read(name, spec.origin, name if is_package else name.rpartition(".")[0])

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
                    for alias in statement.names:
                        self._follow(f"{name}.{alias.name}")

    def _is_a_library(self, spec: ModuleSpec) -> bool:
        if spec.name == PACKAGE or spec.origin in ("built-in", "frozen"):
            return True
        paths = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
        return all(
            os.path.abspath(path) not in self._installed_program
            if is_in_a_package_folder(path)
            else is_standard(path)
            for path in paths
        )

    @cached_property
    def _installed_program(self) -> set[str]:
        """The files and folders in site-packages that are the program's own."""
        main = sys.modules["__main__"]
        script = os.path.realpath(getattr(main, "__file__", None) or main_script() or "")
        found: set[str] = set()
        for distribution in metadata.distributions(path=self.path):
            if _is_the_program(distribution, script):
                for file in distribution.files or ():
                    found.update(str(distribution.locate_file(p)) for p in (file, *file.parents))
        if package := _find((getattr(main, "__package__", None) or "").partition(".")[0]):
            found.update([package.origin or "", *(package.submodule_search_locations or ())])
        return found


def _is_the_program(distribution: metadata.Distribution, script: str) -> bool:
    """Whether it has installed the running script, or is Python code that no index supplied.

    Compiled code from a folder or URL is rather a library, like a torch that was built here.
    """
    url, installer, wheel, record = (
        distribution.read_text(name) or ""
        for name in ("direct_url.json", "INSTALLER", "WHEEL", "RECORD")
    )
    # A conda package keeps the URL of the folder that it was built from.
    if url and "conda" not in installer and "Root-Is-Purelib: true" in wheel:
        return True
    name = os.path.basename(script)
    if f"/{name}," not in record:  # Listing the files is slow.
        return False
    files = (file.locate() for file in distribution.files or () if file.name == name)
    return script in map(os.path.realpath, files)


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
    except ValueError:  # It has no name, or is in sys.modules but was made by hand.
        return None
