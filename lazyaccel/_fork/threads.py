"""Finds the thread pools that a forked child would lack, and yet wait for."""

import gc
import os
import sys
from _collections_abc import Iterator

from .._host import forks
from .._host.guest import is_shortage, swallow
from .._host.process import Process
from . import openmp

# Libraries that never replace their threads in a forked child, by how those threads' names begin.
_OWNERS = {"tf_XLA": "XLA", "tf_": "TensorFlow", "PTThreadPool": "torch's inter-op pool"}
_LONGEST_NAME = 15


def obstacle() -> str | None:
    """Why a child that was forked now could hang, though no device runtime has started."""
    try:
        owner = min(forks.lost_pools() or _pools(may_wait=True), default=None)
    except OSError as error:  # What cannot be read cannot be vouched for.
        swallow(error, strict=True)
        return f"a library may have started threads ({error})"
    if owner is None and _has_threaded_session():
        owner = "onnxruntime"
    return owner and f"{owner} has started threads"


def before_fork() -> None:
    """Release what we can, and note the rest for the child, which may outlive this process."""
    if forks.is_deferring:
        openmp.release()
    try:
        forks.pools[os.getpid()] = _pools(may_wait=False)
    except OSError as error:
        swallow(error, strict=True)
        if is_shortage(error):  # That passes, and the child can then look at this process.
            raise
        forks.pools[os.getpid()] = {"For all we know, a library", openmp.NAME}


def _pools(*, may_wait: bool) -> set[str]:
    """Their owners. OSError if such a library is loaded, and the threads cannot be examined."""
    process, owners = Process(fork_was_seen=forks.was_seen()), set[str]()
    if may_wait and sys.modules.keys() & forks.POOLING:
        _let_threads_settle(process)
    try:
        owners.update(_named_pools(process))
    except OSError as error:
        swallow(error, strict=True)
        if sys.modules.keys() & forks.POOLING:
            raise
    return owners | {openmp.NAME} if openmp.would_hang(process, may_wait=may_wait) else owners


def _let_threads_settle(process: Process) -> None:
    """A new thread has no name of its own until it has run."""
    try:
        list(process.native_waits(openmp.PATIENCE))
    except OSError as error:  # After setuid, only the names can be read.
        swallow(error, strict=True)


def _named_pools(process: Process, child: Process | None = None) -> Iterator[str]:
    owners = dict(_OWNERS)
    if "polars" in sys.modules:  # It reads files on Tokio's threads, and computes on numbered ones.
        stem = os.environ.get("POLARS_THREAD_NAME", "polars")
        numbered = (f"{stem}-{digit}"[:_LONGEST_NAME] for digit in range(10))
        owners |= dict.fromkeys(("tokio-", *numbered), "Polars")
    for name in process.thread_names(older_than=child):
        if prefix := next(filter(name.startswith, owners), None):
            yield owners[prefix]
    if parent := process.forked_from():
        yield from _named_pools(parent, process)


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
