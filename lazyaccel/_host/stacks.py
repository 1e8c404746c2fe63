"""Captures and prints the stack that started a runtime."""

from __future__ import annotations

import os
import sys
from traceback import StackSummary, walk_stack

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def capture() -> StackSummary:
    """The calling thread's stack, outermost first, without lazyaccel's own frames."""
    frames = [
        (frame.f_code.co_filename, line, frame.f_code.co_name, None)
        for frame, line in walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith(_PACKAGE)
    ]
    # Made from plain tuples, it holds no code object and can be pickled.
    return StackSummary.from_list(frames[::-1])


def blame(stack: StackSummary) -> str:
    """The line to change, as `path:line`."""
    return f"{stack[-1].filename}:{stack[-1].lineno}" if stack else "a thread with no Python code"
