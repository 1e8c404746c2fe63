"""Finds the thread pools that a forked child would lack, and yet wait for."""

import gc
import sys

from .._host import swallow
from .._host.process import Process
from . import openmp

# Libraries that never replace their threads in a forked child, by how those threads' names begin.
_OWNERS = {"tf_XLA": "XLA", "tf_": "TensorFlow", "polars-0": "Polars"}
_THEIR_MODULES = ("jaxlib", "tensorflow", "torch_xla", "polars")


def obstacle() -> str | None:
    """Why a child that was forked now could hang, though no device runtime has started."""
    try:
        if owner := pool_owner():
            return f"{owner} has started threads"
        if openmp.would_hang(Process()):
            return "GNU OpenMP has started threads, as it does in a CPU operation of torch's"
    except OSError as error:  # What cannot be read cannot be vouched for.
        swallow(error)
        return f"a library may have started threads ({error})"
    return None


def pool_owner() -> str | None:
    """The library, if any, that would wait in a forked child for threads that it has started."""
    try:
        owner = _owner_by_name()
    except OSError as error:
        swallow(error)
        if any(module in sys.modules for module in _THEIR_MODULES):
            raise
        owner = None
    return owner or ("onnxruntime" if _has_threaded_session() else None)


def _owner_by_name() -> str | None:
    process: Process | None = Process()
    child = None
    while process is not None:  # The threads that an ancestor had at its fork are missing already.
        for name in process.thread_names(older_than=child):
            for prefix, owner in _OWNERS.items():
                if name.startswith(prefix):
                    return owner
        process, child = process.forked_from(), process
    return None


def _has_threaded_session() -> bool:
    """onnxruntime's threads have no names, so look for the sessions that own them."""
    kind = Process().flag("onnxruntime", "InferenceSession")
    if not isinstance(kind, type):
        return False
    objects = gc.get_objects()
    if not any(each is kind for each in objects):  # It is frozen, so its sessions may be too.
        return True
    sessions = (each for each in objects if issubclass(type(each), kind))
    return any(
        (options := getattr(session, "_sess_options", None)) is None  # It is being made.
        or (options.intra_op_num_threads, int(options.execution_mode)) != (1, 0)
        for session in sessions
    )
