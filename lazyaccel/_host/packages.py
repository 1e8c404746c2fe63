"""Finds installed packages as `import` would, without importing them."""

import os
import sys
from _collections_abc import Callable

from . import files
from .cache import cached, forget_answers
from .guest import hints, swallow


def is_installed(name: str) -> bool:
    """Whether `import name` would find a top-level module or package."""
    return files.machine().recall("modules", name, lambda: _is_installed(name))


def fact(name: str, find_out: "Callable[[], hints.Value]") -> "hints.Value | None":
    """Something else about the installed packages. It is None under a snapshot that lacks it."""
    return files.machine().recall("packages", name, find_out)


def origin(name: str) -> str | None:
    """The file that `import name` would load."""
    spec = _find(name)
    return spec.origin if spec else None


def folders(name: str) -> list[str]:
    """Where a top-level package's files lie: several places for some editable installs."""
    spec = _find(name)
    return list(spec.submodule_search_locations or ()) if spec else []


def read(name: str, path: str) -> str:
    """The text of a file inside a package, or ""."""
    texts = (files.read_real(f"{folder}/{path}") for folder in folders(name))
    return next(filter(None, texts), "")


def entries(name: str, path: str = "") -> list[str]:
    """The names in a folder inside a package."""
    return [entry for folder in folders(name) for entry in files.names_real(f"{folder}/{path}")]


def distributions_beside(name: str) -> list[str]:
    """The distributions installed in the same place as a package, as `cupy_cuda12x-14.3.0`."""
    return [
        entry.removesuffix(".dist-info").lower()
        for folder in folders(name)
        for entry in files.names_real(os.path.dirname(folder))
        if entry.endswith(".dist-info")
    ]


def entry_points(group: str, *, beside: str, named: str) -> list[str]:
    """A group's lines, from the distributions beside a package that have a word in their names."""
    lines = []
    for site in map(os.path.dirname, folders(beside)):
        for entry in files.names_real(site):
            if named in entry and entry.endswith("-info"):
                text = files.read_real(f"{site}/{entry}/entry_points.txt") or ""
                lines += text.partition(f"[{group}]")[2].partition("\n[")[0].splitlines()
    return [line for line in lines if "=" in line]


def parse_setting(source: str, name: str) -> str | None:
    """A top-level constant's value without quotes; None if it is missing or says no."""
    # cuda: Optional[str] = '13.0'
    # cuda_version     = 'False'
    for line in source.split("\n"):
        if line.startswith(name):
            target, _, value = line.partition("=")
            if target.partition(":")[0].strip() == name:
                value = value.partition("#")[0].strip().strip("'\"")
                return None if value in ("", "None", "False", "OFF") else value
    return None


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and os.uname().machine == "arm64"


def _is_installed(name: str) -> bool:
    spec = _find(name)
    # A bare folder of that name, such as a data folder, is an empty namespace package.
    return spec is not None and (
        spec.has_location or any(map(_holds_code, spec.submodule_search_locations or ()))
    )


def _holds_code(folder: str) -> bool:
    return any(
        entry.endswith((".py", ".so", ".pyd")) or files.exists_real(f"{folder}/{entry}/__init__.py")
        for entry in files.names_real(folder)
    )


@cached
def _find(name: str) -> "hints.ModuleSpec | None":
    # What importlib.util.find_spec does, without the milliseconds that it takes to import.
    if name in sys.modules:
        module = sys.modules[name]
        if module is None:
            return None
        try:  # Not getattr: that would make a lazily loaded module run.
            spec: hints.ModuleSpec | None = object.__getattribute__(module, "__spec__")
        except AttributeError:  # a placeholder
            spec = None
        if spec is not None:
            return spec
    for finder in sys.meta_path:
        try:
            spec = finder.find_spec(name, None)
        except AttributeError:  # a finder from before find_spec
            continue
        except OSError:  # It may pass, so nothing may be kept.
            forget_answers()
            raise
        except Exception as error:  # a blocker, which would stop the import too
            swallow(error, strict=True)
            return None
        if spec is not None:
            return spec
    return None
