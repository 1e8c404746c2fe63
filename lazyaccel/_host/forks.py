"""Keeps lazyaccel's own state sound across a fork.

A child has only the thread that forked, so a lock that another thread held would stay held for
ever. Every module resets its state through `after_fork`. `import lazyaccel` registers the hooks.
"""

import os
import sys
from _collections_abc import Callable
from _thread import RLock, get_ident

from .guest import PACKAGE, PLUGINS, hints

_LONGEST_WAIT = 5.0  # seconds
#: The packages whose threads a forked child would wait for, besides GNU OpenMP's.
POOLING = ("jaxlib", "polars", "tensorflow", "torch", "torch_xla")

#: Held around work that a forked child must not inherit half done. Never hold it while waiting.
no_fork = RLock()
#: This process or its ancestors, where the runtimes' signs could not be read before the last fork.
blind_forks: set[int] = set()
#: Likewise by process id: the owners of the thread pools that its last fork left behind.
pools: dict[int, set[str]] = {}
#: The threads that are about to fork, and so must wait for no other.
forking: set[int] = set()
#: The last process in this line whose fork ran our hooks.
last_child = 0
#: Whether `defer()` is on, which sets this. OpenMP's workers are then ended before each fork.
is_deferring = False
#: Each is called just before `init()` starts a runtime. Its exception goes to the caller.
before_init: list[Callable[[], object]] = []

_resets: list[Callable[[], object]] = [forking.clear]


def after_fork(callback: "hints.Function") -> "hints.Function":
    """Call this in each forked child."""
    _resets.append(callback)
    return callback


def was_seen() -> bool:
    """Whether our hook looked at the parent as it forked this process."""
    return last_child == os.getpid() and blind_forks <= {last_child}


def lost_pools() -> set[str]:
    """The owners of the thread pools that an ancestor had when it forked."""
    return {each for pid, owners in pools.copy().items() if pid != os.getpid() for each in owners}


def begin_fork() -> None:
    forking.add(get_ident())


def hold_for_fork() -> None:
    forking.discard(get_ident())
    # The wait has a limit, because the holder may need a lock that another fork hook has taken.
    no_fork.acquire(timeout=_LONGEST_WAIT)


def end_fork() -> None:
    try:
        no_fork.release()
    except RuntimeError:  # The wait for it ran out.
        pass


def reset_in_child() -> None:
    global last_child
    last_child = os.getpid()
    no_fork._at_fork_reinit()  # type: ignore[attr-defined]
    _abandon_imports()
    for callback in _resets:
        callback()


def _abandon_imports() -> None:
    """Undo the imports that other threads were in the middle of when the process forked.

    CPython leaves such a module's lock held in the child, and offers no public way to release it.
    lazyaccel imports most of its modules late, so the child's next query would hang. This touches
    only modules that a query may import, and does nothing unless an import was under way.
    """
    locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
    for name, reference in list(locks.items()):
        if may_import(name) and (lock := reference()) is not None and lock.owner != get_ident():
            del locks[name]
            if is_being_imported(name):
                for each in [each for each in sys.modules if f"{each}.".startswith(f"{name}.")]:
                    del sys.modules[each]


def may_import(module: str) -> bool:
    """Whether a query might import it: it is ours, a plugin's or the standard library's."""
    is_ours = f"{module}.".startswith((f"{PACKAGE}.", f"{PLUGINS}."))
    return is_ours or module.partition(".")[0] in sys.stdlib_module_names


def is_being_imported(module: str) -> bool:
    return getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)
