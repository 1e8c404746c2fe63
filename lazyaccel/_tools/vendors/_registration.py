"""Tells the backends where their tools are."""

from importlib import import_module

from ... import _backends
from ._contract import BackendTools


def tools_of(name: str) -> BackendTools:
    """A vendor's tools are loaded on first use, since `watch` runs in the user's own process."""
    if name not in _backends.CATALOGUE:
        return BackendTools()
    small: BackendTools | None = import_module(".others", __package__).TOOLS.get(name)
    return small or import_module(f".{name}", __package__).TOOLS
