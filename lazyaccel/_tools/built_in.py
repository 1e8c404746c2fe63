"""Finds what `Backend.tools()` returns, and loads only the vendor that is asked for."""

from .._backends.catalogue import CATALOGUE
from .._host.guest import load
from .vendors import BackendTools


def tools_of(backend: str) -> BackendTools:
    """A built-in backend's tools, or blank ones for a plugin to fill in."""
    if backend not in CATALOGUE:
        return BackendTools()
    small: BackendTools | None = load("_tools.vendors.others").TOOLS.get(backend)
    return small or load(f"_tools.vendors.{backend}").TOOLS
