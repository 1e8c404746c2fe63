"""Finds the line that starts a runtime in this process."""

from . import importing, watcher
from ._forbid import forbid_init
from ._line import Line
from .watcher import watch

__all__ = ["Line", "forbid_init", "importing", "watch", "watcher"]
