"""Runs each adapter when its module has been imported, and before anyone else can use that."""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from ..._host import hints, no_fork


def is_on() -> bool:
    return any(isinstance(finder, _Finder) for finder in sys.meta_path)


def adapt_on_import(adapters: Mapping[str, str]) -> None:
    with no_fork:
        if is_on():
            return
        sys.meta_path.insert(0, _Finder(adapters))
    for name, adapter in adapters.items():
        if sys.modules.get(name) is not None:
            _adapt(import_module(name), adapter)  # That waits for a thread that is importing it.


def _adapt(module: ModuleType, adapter: str) -> None:
    adapt = import_module(f".{adapter}", __package__).adapt
    try:
        adapt(module)
    except AttributeError:  # A version of another shape answers for itself.
        pass


class _Finder:
    def __init__(self, adapters: Mapping[str, str]) -> None:
        self.adapters = adapters

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.adapters:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self.adapters[name])  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: "hints.Any", adapter: str) -> None:
        self.loader, self.adapter = loader, adapter

    def __getattr__(self, name: str) -> object:
        return getattr(self.loader, name)

    def exec_module(self, module: "hints.Any") -> None:
        module.__loader__ = module.__spec__.loader = self.loader  # The module sees nothing of this.
        self.loader.exec_module(module)
        _adapt(module, self.adapter)
