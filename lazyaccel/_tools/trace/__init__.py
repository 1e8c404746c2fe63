"""Runs a program, and tells of the starts in all its Pythons and of what came too late.

Each Python writes to a journal, and this process reads it. So the report does not depend on
what the program does with its stderr.
"""

from ._follow import Trace
from ._journal import Event
from ._supervise import end_as

__all__ = ["Event", "Trace", "end_as"]
