"""Find the accelerator without starting its runtime, and know whether it is safe to fork.

PYTEST_DONT_REWRITE: pytest would otherwise warn if it is started after this import.
"""

import os
import sys

from ._backends.catalogue import CATALOGUE as _CATALOGUE
from ._host import forks as _forks, guest as _guest

__version__ = "0.4.0"

# Each module is imported when one of its names is first used.
_PUBLIC = {
    "_backends.base": "Backend",
    "_backends.registry": "backends register",
    "_tools.vendors": "BackendTools Finding Trap",
    "_detect": "builds current device_count device_type devices dist_backend free_memory "
    "is_available is_built probe refresh",
    "_errors": "AlreadyInitializedError ForbiddenInitError InitCallbackError InitError "
    "LazyAccelError NoAcceleratorError PoisonedForkError UnsafeForkError UnsafeForkWarning",
    "_defer.copies": "ask",
    "_workers.cure": "defer",  # It adds the options about workers to the next one.
    "_defer.switch": "defer",
    "_fork.init": "init on_init",
    "_fork.policy": "fork_hazards in_bad_fork is_fork_safe is_initialized on_unsafe_fork "
    "require_fork_safe",
    "_fork.start_method": "safe_start_method",
    "_host": "files",
    "_host.process": "Process",
    "_records": "Build Device Hazard Inventory Probe Sign",
    "_tools.culprits.watch": "forbid_init watch",
    "_workers.claims": "claim",
    "_workers.context": "get_context",
    "_workers.launch": "pin worker_env",
    "_workers.masks": "mask_for",
    "_workers.pool": "Pool",
    "_workers.ranks": "local_rank",
}

_OPTIONAL = ("_defer", "_workers", "_tools")  # Whoever vendors the core may delete these.

_guest.from_above["tools"] = lambda backend: _guest.load("_tools.built_in").tools_of(backend)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._typed import *  # noqa: F403
else:

    def __getattr__(name):
        if name == "__all__":
            return __dir__()
        if "typing" in sys.modules:  # On 3.14, traceback fails to load while typing is half-loaded.
            __import__("typing")  # That waits for the thread which is importing it.
        for home in (home for home, names in _PUBLIC.items() if name in names.split()):
            try:
                module = __import__(home, globals(), fromlist=[name], level=1)
                return globals().setdefault(name, getattr(module, name))
            except ModuleNotFoundError as error:
                if error.name not in (f"{__name__}.{layer}" for layer in _OPTIONAL):
                    raise
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        from importlib.util import find_spec

        gone = tuple(layer for layer in _OPTIONAL if not find_spec(f".{layer}", __name__))
        here = (names for home, names in _PUBLIC.items() if not home.startswith(gone))
        return sorted(set(" ".join(here).split()))


def _is_bare() -> bool:
    """Whether there is nothing here for the tracker, which is slower to load than to fork."""
    if sys.platform != "linux" or f"{__name__}._backends.registry" in sys.modules:
        return False
    try:
        with open("/proc/self/maps", "rb", buffering=0) as file:
            maps = os.fsdecode(file.read())
        has_plugins = any(finder.find_spec(_guest.PLUGINS, None) for finder in sys.meta_path)
    except Exception as error:  # A finder may raise anything. The tracker deals with that.
        _guest.swallow(error)
        return False
    modules = (_guest.PLUGINS, *_forks.POOLING)
    is_whole = ".so" in maps and maps.endswith("\n")  # A sandbox's may be blank.
    if has_plugins or not is_whole or "/libgomp" in maps or sys.modules.keys() & modules:
        return False
    return not any(
        any(f"/{library}" in maps for library in row.libraries)
        or any(module in sys.modules for module in row.modules)
        or (row.renamed_by and row.renamed_by in os.environ)
        for row in _CATALOGUE.values()
    )


def _before_fork() -> None:
    # Threads vanish at a fork, and a poisoned child can look clean, so look while we still can.
    try:
        _forks.begin_fork()
        if not _is_bare():
            from ._fork import threads
            from ._fork.tracker import tracker

            tracker.look()
            threads.before_fork()
        _forks.blind_forks.discard(os.getpid())
    except BaseException as error:  # The fork goes on, and its child is not taken for safe.
        _forks.blind_forks.add(os.getpid())
        if not isinstance(error, Exception):
            raise
        _guest.swallow(error)
    finally:
        _forks.hold_for_fork()


# The one effect of importing lazyaccel. The tracker itself loads only at a fork that needs it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_forks.end_fork, after_in_child=_forks.reset_in_child
    )
if os.environ.get("LAZYACCEL_ON_FORK"):
    from ._fork.policy import adopt_policy

    adopt_policy("LAZYACCEL_ON_FORK")
