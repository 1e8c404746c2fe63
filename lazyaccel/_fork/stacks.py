"""Captures the stack that started a runtime, and finds the line in it that someone can change."""

import os
import re
import sys
from collections.abc import Sequence
from itertools import takewhile
from traceback import FrameSummary, StackSummary, walk_stack
from types import FrameType

from .._words import plain
from . import defer

HOW_TO_DEFER = "Call it before the import, or start the program with `lazyaccel run`."
_HIDDEN = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen ")
_STANDARD_LIBRARY = os.path.dirname(walk_stack.__code__.co_filename) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
# Frameworks and bindings: their functions start a runtime because the caller asked for a device.
_GO_BETWEENS = (
    *("torch", "torch_npu", "torch_xla", "habana_frameworks", "triton"),
    *("jax", "jaxlib", "jax_plugins", "tensorflow", "paddle", "mlx", "onnxruntime"),
    *("cuda", "cupy", "cupyx", "numba", "numba_cuda", "pycuda", "pyopencl", "cffi"),
)
# The calls that `defer()` answers, by where they are defined, or by name alone if they are native.
_DEFERRED = (
    *("torch.cuda.is_available", "torch.cuda.device_count", "torch.cuda.current_device"),
    *("torch.cuda.get_device_capability", "torch.cuda.get_device_name", "torch.cuda.get_arch_list"),
    *("torch.cuda.get_device_properties", "torch.cuda.is_bf16_supported"),
    *("torch.accelerator.is_available", "torch.accelerator.device_count"),
    *("torch.get_device_module", "torch.__config__.show", "torch.utils._triton.has_triton"),
    *("triton.backends.nvidia.driver.get_current_target", "getDeviceCount"),
    *("cupy.is_available", "cupy.cuda.is_available"),
)


def capture(frame: FrameType | None = None) -> StackSummary:
    """This thread's stack, or `frame`'s, outermost first, without lazyaccel's own frames."""
    frames = []
    for each, line in walk_stack(frame or sys._getframe()):
        path = each.f_code.co_filename
        if path == "<dynamic-code>":  # a function that cloudpickle sent here, as dask does
            path = each.f_globals.get("__file__") or path
        if not path.startswith(_HIDDEN):
            frames.append((path, line, each.f_code.co_name, None))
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


def called(stack: StackSummary) -> list[str]:
    """The framework's function that the culprit called, such as "torch.cuda.is_available".

    A native function has no frame, so then it is the name of each call on the culprit's line.
    """
    frame = culprit(stack)
    if frame is None:
        return []
    for inner in reversed(list(takewhile(lambda each: each is not frame, reversed(stack)))):
        if module := _framework_module(inner.filename):
            return [f"{module}.{inner.name}"]
    return re.findall(r"(\w+)\(", frame.line or "")


def is_deferrable(stack: StackSummary) -> bool:
    """Whether the culprit asked a question that `defer()`, which is still off, would answer."""
    return any(name in _DEFERRED for name in called(stack)) and not defer.is_on()


def on_defer(stack: StackSummary) -> str:
    """Says whether `defer()` cures the culprit, as far as that is known without trying it."""
    if is_deferrable(stack):
        return "lazyaccel.defer() answers that call without starting anything."
    if defer.is_on():
        return "lazyaccel.defer() is on: it does not cure this, or was called after it."
    return "lazyaccel.defer() is not known to cure this; `lazyaccel check-import --defer` tries."


def account(stack: StackSummary) -> list[str]:
    """An error's lines on the culprit. Its reader cannot edit one in an installed package."""
    lines, frame = [f"    started at {blame(stack)}"], culprit(stack)
    if frame is not None and is_installed(frame.filename):
        lines.append(f"    {on_defer(stack)}" + f" {HOW_TO_DEFER}" * is_deferrable(stack))
    return lines


def blame(stack: StackSummary) -> str:
    """The line to change, as `path:line`; if a library's, also the user's that led there."""
    frame = culprit(stack)
    if frame is None:
        return "a thread with no Python code"
    caller = users_caller(stack)
    return f"{place(frame)}, reached from {place(caller)}" if caller else place(frame)


def place(frame: FrameSummary) -> str:
    """As `path:line`, and with the source if there is no file to open, as for a notebook's cell."""
    where = f"{frame.filename}:{frame.lineno}" if frame.lineno else frame.filename
    if frame.line and frame.filename != "<string>" and not os.path.exists(frame.filename):
        return f"{where} (`{plain(frame.line)}`)"
    return where


def is_installed(path: str) -> bool:
    return any(mark in path for mark in _INSTALLED)


def _is_library(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or is_installed(path)


def _is_go_between(path: str) -> bool:
    return bool(_framework_module(path)) or (_is_library(path) and not is_installed(path))


def _framework_module(path: str) -> str | None:
    """The name of the module in this file, if it is part of a framework or a binding."""
    inside = [path.rpartition(mark)[2] for mark in _INSTALLED if mark in path]
    if not inside:  # A framework can also run from its own checkout.
        for name in _GO_BETWEENS:
            file = getattr(sys.modules.get(name), "__file__", None) or ""
            home = file.removesuffix("__init__.py")
            if home != file and path.startswith(home):
                inside.append(os.path.join(name, path.removeprefix(home)))
    parts = os.path.splitext(inside[0])[0].split(os.sep) if inside else [""]
    is_framework = parts[0] in _GO_BETWEENS and len(parts) > 1
    return ".".join(parts).removesuffix(".__init__") if is_framework else None
