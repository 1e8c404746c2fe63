"""`defer(claim=True)`: each process claims a device just before it starts the runtime.

Such a claim is provisional until the runtime is seen to start, since the call may start nothing.
A child takes back its parent's provisional pin, or all of a server's workers would inherit it.

Every Python under `lazyaccel run --claim` imports this, so the claim's own modules load late.
"""

import os
import sys

from .._defer import importing, starts
from .._errors import LazyAccelError
from .._host.forks import before_init

#: It holds the claimer's pid, the backend, and each changed variable's old and new values.
_PROVISIONAL = "_LAZYACCEL_PROVISIONAL"
# These start the runtime from native code, where defer() cannot see it coming, and some do so as
# they are imported. So a process claims as soon as it has one of them, or is about to.
_UNSEEN = frozenset(
    ("ctranslate2", "cupy", "faiss", "llama_cpp", "onnxruntime", "paddle", "pycuda", "tensorrt")
)


def claim_at_start() -> None:
    """From now on, call `claim(share=True)` before each start of a runtime."""
    if _claim not in starts.before:
        starts.before.append(_claim)
        before_init.append(_claim)
        starts.after.append(_make_final)
        for package in _UNSEEN:
            importing.before_import(package, _claim_early)
        if sys.platform != "win32":  # Not after_fork(): a claim needs every reset to have run.
            os.register_at_fork(after_in_child=_begin)
        _begin()


def _begin() -> None:
    """Called in each new process, forked or not."""
    if any(map(sys.modules.get, _UNSEEN)):
        _claim_early()
    elif _PROVISIONAL in os.environ and _can_choose(_provisional()[1]):
        _undo_the_parents()


def _claim_early() -> None:
    """An error here would be lost in a fork hook, or be taken for a missing package."""
    try:
        _claim()
    except LazyAccelError as error:
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
        os.write(2, os.fsencode(f"lazyaccel: process {os.getpid()} gets no GPU: {error}\n"))


def _claim() -> None:
    import json

    from . import claims, launch, marks

    with claims.one_at_a_time:
        # Where the devices are unknown, naming the backend makes that an error.
        backend = launch.default_to_pin() or launch.undecided_backend()
        if backend is None or not _can_choose(backend):
            return
        _undo_the_parents()
        before = dict(os.environ)
        claims.claim(backend=backend, share=True)
        now = {name: os.environ[name] for name in marks.pinned_variables() if name in os.environ}
        changes = {n: (before.get(n), value) for n, value in now.items() if before.get(n) != value}
        if marks.PINNED_VARIABLE in changes:  # It is no second call.
            os.environ[_PROVISIONAL] = json.dumps([os.getpid(), backend, changes])


def _can_choose(backend: str) -> bool:
    """Whether this process may yet change its mask. Another backend's start is no obstacle."""
    from .._fork.tracker import tracker

    sign = tracker.look(backend, added=False).get(backend)
    return not tracker.is_copy and (sign is None or sign.stage == "uncertain")


def _provisional() -> "tuple[int, str, dict[str, tuple[str | None, str]]]":
    import json

    pid, backend, changes = json.loads(os.environ.get(_PROVISIONAL) or '[0, "", {}]')
    return pid, backend, changes


def _make_final(backend: str) -> None:
    if _provisional()[1] == backend:
        os.environ.pop(_PROVISIONAL, None)


def _undo_the_parents() -> None:
    pid, _, changes = _provisional()
    if pid == os.getpid():
        return
    os.environ.pop(_PROVISIONAL, None)
    # Otherwise the parent has chosen this process's devices itself.
    if all(os.environ.get(name) == after for name, (_, after) in changes.items()):
        for name, (before, _) in changes.items():
            if before is None:
                del os.environ[name]
            else:
                os.environ[name] = before
