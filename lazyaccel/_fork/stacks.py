"""Captures the stack that started a runtime, and finds the line in it that someone can change."""

import os
import sys
import typing  # noqa: F401  # On 3.14, traceback fails to load while another thread imports this.
from collections.abc import Callable, Iterable
from traceback import FrameSummary, StackSummary, walk_stack
from types import FrameType

from .._words import plain

#: Each adds a line to an error's account of a culprit that is in an installed package.
explainers: list[Callable[[StackSummary], str]] = []
#: Frameworks and bindings: their functions start a runtime because the caller asked for a device.
GO_BETWEENS = (
    *("torch", "torch_npu", "torch_xla", "habana_frameworks", "triton"),
    *("jax", "jaxlib", "jax_plugins", "tensorflow", "paddle", "mlx", "onnxruntime"),
    *("cuda", "cupy", "cupyx", "numba", "numba_cuda", "pycuda", "pyopencl", "cffi"),
)
_HIDDEN = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen ")
_STANDARD_LIBRARY = os.path.dirname(walk_stack.__code__.co_filename) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def capture(frame: FrameType | None = None) -> StackSummary:
    """This thread's stack, or `frame`'s."""
    return summarize(walk_stack(frame or sys._getframe()))


def summarize(walk: Iterable[tuple[FrameType, int]]) -> StackSummary:
    """The stack that `walk_stack` gave, outermost first and without lazyaccel's own frames."""
    frames = []
    for each, line in walk:
        path = each.f_code.co_filename
        if path == "<dynamic-code>":  # a function that cloudpickle sent here, as dask does
            path = each.f_globals.get("__file__") or path
        if not path.startswith(_HIDDEN):
            frames.append((path, line, each.f_code.co_name, None))
    # Made from plain tuples, it holds no code object and can be pickled.
    return StackSummary.from_list(frames[::-1])


def culprit(stack: StackSummary) -> FrameSummary | None:
    """The innermost line that is not inside a function of a framework or the standard library."""
    for frame in _editable(stack):
        is_standard = is_library(frame.filename) and not is_installed(frame.filename)
        is_go_between = is_standard or module_in(frame.filename).split(".")[0] in GO_BETWEENS
        if frame.name == "<module>" or not is_go_between:  # An importer has asked for nothing.
            return frame
    return stack[-1] if stack else None


def users_caller(stack: StackSummary) -> FrameSummary | None:
    """If the culprit is in a library, the last line on the way there that is not."""
    if (frame := culprit(stack)) is None or not is_library(frame.filename):
        return None
    return next((each for each in _editable(stack) if not is_library(each.filename)), None)


def _editable(stack: StackSummary) -> list[FrameSummary]:
    """The frames, innermost first, but for those of exec(), which have no file to open."""
    return [each for each in reversed(stack) if each.filename != "<string>" or each is stack[0]]


def account(stack: StackSummary) -> list[str]:
    """An error's lines on the culprit. Its reader cannot edit one in an installed package."""
    is_theirs = (frame := culprit(stack)) is not None and is_installed(frame.filename)
    notes = [explain(stack) for explain in explainers if is_theirs]
    return [f"    {line}" for line in (f"started at {blame(stack)}", *notes)]


def blame(stack: StackSummary) -> str:
    """The line to change, as `path:line`; if a library's, also the user's that led there."""
    frames = filter(None, (culprit(stack), users_caller(stack)))
    return ", reached from ".join(map(place, frames)) or "a thread with no Python code"


def place(frame: FrameSummary) -> str:
    """As `path:line`, and with the source if there is no file to open, as for a notebook's cell."""
    where = f"{frame.filename}:{frame.lineno}" if frame.lineno else frame.filename
    if frame.line and frame.filename != "<string>" and not os.path.exists(frame.filename):
        return f"{where} (`{plain(frame.line)}`)"
    return where


def is_installed(path: str) -> bool:
    return any(mark in path for mark in _INSTALLED)


def is_library(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or is_installed(path)


def module_in(path: str) -> str:
    """The name of the module in a file of an installed package or a framework's checkout, or ""."""
    inside = [path.rpartition(mark)[2] for mark in _INSTALLED if mark in path]
    for name in GO_BETWEENS:
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        if (home := file.removesuffix("__init__.py")) != file and path.startswith(home):
            inside.append(os.path.join(name, path.removeprefix(home)))
    parts = os.path.splitext(inside[0])[0].split(os.sep) if inside else []
    return ".".join(parts).removesuffix(".__init__") if len(parts) > 1 else ""
