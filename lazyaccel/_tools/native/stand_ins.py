"""Puts libraries made of Python functions in the place of a vendor's. For a disposable child."""

import _imp
import ctypes
import ctypes.util
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from . import elf

_sonames: dict[str, str] = {}  # by stem: {"libcuda": "libcuda.so.1"}
_fallbacks: dict[str, int] = {}  # by how the names of a library's functions begin
_supplied: set[str] = set()


def provide(stem: str, symbols: Mapping[str, int], prefix: str, fallback: int) -> None:
    """Stand in for `<stem>.so.1`, whether it is linked to, searched for or opened by its path.

    A module that links to a function that is not in `symbols`, and whose name begins with
    `prefix`, gets the one at `fallback`.
    """
    for soname in (f"{stem}.so.1", f"{stem}.so"):
        elf.load(soname, symbols)
    if not _sonames:
        _redirect_loading()
    _sonames[stem] = f"{stem}.so.1"
    _fallbacks[prefix] = fallback


def _redirect_loading() -> None:
    create_module, search = _imp.create_dynamic, ctypes.util.find_library
    dlopen = ctypes._dlopen  # type: ignore[attr-defined]

    def open_library(path: Any, *mode: int) -> Any:
        stem = os.path.basename(os.fsdecode(path or "")).partition(".so")[0]
        return _linked(dlopen, _sonames.get(stem, path), *mode)

    ctypes._dlopen = open_library  # type: ignore[attr-defined]
    ctypes.util.find_library = lambda name: _sonames.get(f"lib{name}") or search(name)
    _imp.create_dynamic = lambda *spec: _linked(create_module, *spec)


def _linked(load: Callable[..., Any], *arguments: Any) -> Any:
    """Load, supplying each function that the loader misses. A failed load has run no code."""
    while True:
        try:
            return load(*arguments)
        except (ImportError, OSError) as error:
            missing = re.search(r"undefined symbol: (([a-z]+)[A-Z]\w*)", str(error))
            if not missing or missing[2] not in _fallbacks or missing[1] in _supplied:
                raise
        _supplied.add(missing[1])
        elf.load(elf.NOWHERE + missing[1], {missing[1]: _fallbacks[missing[2]]}, is_global=True)
