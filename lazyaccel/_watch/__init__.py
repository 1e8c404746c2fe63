"""Finds the line that starts a runtime: in this process, in a traced program, or in an import."""

from ._forbid import forbid_init
from ._watcher import watch

__all__ = ["forbid_init", "watch"]
