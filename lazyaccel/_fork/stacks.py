"""Captures the stack that started a runtime, and finds the line in it that someone can change."""

import os
import sys
from collections.abc import Sequence
from traceback import FrameSummary, StackSummary, walk_stack
from types import FrameType

_HIDDEN = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen ")
# What called a traced program is no part of it.
_RUNNER = os.path.join(_HIDDEN[0], "_tools", "trace", "_program.py")
_STANDARD_LIBRARY = os.path.dirname(walk_stack.__code__.co_filename) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
# Frameworks and bindings: their functions start a runtime because the caller asked for a device.
_GO_BETWEENS = (
    *("torch", "torch_npu", "torch_xla", "habana_frameworks", "triton"),
    *("jax", "jaxlib", "jax_plugins", "tensorflow", "paddle", "mlx", "onnxruntime"),
    *("cuda", "cupy", "cupyx", "numba", "numba_cuda", "pycuda", "pyopencl", "cffi"),
)


def capture(frame: FrameType | None = None) -> StackSummary:
    """This thread's stack, or `frame`'s, outermost first, without lazyaccel's own frames."""
    frames = []
    for each, line in walk_stack(frame or sys._getframe()):
        if each.f_code.co_filename == _RUNNER:
            break
        if not each.f_code.co_filename.startswith(_HIDDEN):
            frames.append((each.f_code.co_filename, line, each.f_code.co_name, None))
    # Made from plain tuples, it holds no code object and can be pickled.
    return StackSummary.from_list(frames[::-1])


def somewhere_in(path: str, reached_by: Sequence[FrameSummary]) -> StackSummary:
    """A stack that ends in a module's top level, at a line that is not known: line 0."""
    return StackSummary([*reached_by, FrameSummary(path, 0, "<module>", line="")])


def culprit(stack: StackSummary) -> FrameSummary | None:
    """The innermost line that is not inside a function of a framework or the standard library.

    A module's top level always counts, since whoever imports it has asked for nothing.
    """
    for frame in reversed(stack):
        if frame.filename == "<string>" and frame is not stack[0]:  # exec(): nothing to open
            continue
        if frame.name == "<module>" or not _is_go_between(frame.filename):
            return frame
    return stack[-1] if stack else None


def users_caller(stack: StackSummary) -> FrameSummary | None:
    """If the culprit is in an installed library, the last line on the way there that is not."""
    frame = culprit(stack)
    if frame is None or not _is_library(frame.filename):
        return None
    theirs = (each for each in reversed(stack) if not _is_library(each.filename))
    return next((each for each in theirs if each.filename != "<string>" or each is stack[0]), None)


def blame(stack: StackSummary) -> str:
    """The line to change, as `path:line`; if a library's, also the user's that led there."""
    frame = culprit(stack)
    if frame is None:
        return "a thread with no Python code"
    caller = users_caller(stack)
    return f"{place(frame)}, reached from {place(caller)}" if caller else place(frame)


def place(frame: FrameSummary) -> str:
    return f"{frame.filename}:{frame.lineno}" if frame.lineno else frame.filename


def _is_library(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or any(mark in path for mark in _INSTALLED)


def _is_go_between(path: str) -> bool:
    for mark in _INSTALLED:
        if mark in path:
            return path.rpartition(mark)[2].partition(os.sep)[0] in _GO_BETWEENS
    # A framework can also run from its own checkout.
    modules = (getattr(sys.modules.get(name), "__file__", None) for name in _GO_BETWEENS)
    homes = (os.path.dirname(file) for file in modules if file and file.endswith("__init__.py"))
    return path.startswith((_STANDARD_LIBRARY, *(home + os.sep for home in homes)))
