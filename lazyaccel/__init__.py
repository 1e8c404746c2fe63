"""Find the accelerator without starting its runtime, and know whether it is safe to fork.

PYTEST_DONT_REWRITE: pytest would otherwise warn if it is started after this import.
"""

import os
import sys

from . import _host
from ._host import forks as _forks

__version__ = "0.3.0"

# Each module is imported when one of its names is first used.
_PUBLIC = {
    "_backends": "Backend",
    "_backends.registry": "backends register",
    "_tools.vendors": "BackendTools Finding Trap",
    "_detect": "builds current device_count device_type devices dist_backend free_memory "
    "is_available is_built probe refresh",
    "_errors": "AlreadyInitializedError ForbiddenInitError InitCallbackError InitError "
    "LazyAccelError NoAcceleratorError PoisonedForkError UnsafeForkError UnsafeForkWarning",
    "_defer.copies": "ask",
    "_defer": "defer",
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
    "_workers.launch": "mask_for pin worker_env",
    "_workers.pool": "Pool",
    "_workers.ranks": "local_rank",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._typed import *  # noqa: F403
else:
    _HOMES = {name: module for module, names in _PUBLIC.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if "typing" in sys.modules:  # On 3.14, traceback fails to load while typing is half-loaded.
            __import__("typing")  # That waits for the thread which is importing it.
        try:
            module = __import__(_HOMES[name], globals(), fromlist=[name], level=1)
        except ModuleNotFoundError as error:
            if error.name not in (
                f"{__name__}._defer",
                f"{__name__}._tools",
                f"{__name__}._workers",
            ):
                raise
            raise AttributeError(f"{name} is not in this copy, which lacks {error.name}") from None
        return globals().setdefault(name, getattr(module, name))

    def __dir__():
        return sorted(_HOMES)


def _before_fork() -> None:
    # Threads vanish at a fork, and a poisoned child can look clean, so look while we still can.
    try:
        _forks.begin_fork()
        from ._fork.tracker import tracker

        tracker.look()
        _forks.blind_forks.discard(os.getpid())
    except BaseException as error:  # The fork goes on, and its child is not taken for safe.
        _forks.blind_forks.add(os.getpid())
        if not isinstance(error, Exception):
            raise
        _host.swallow(error)
    finally:
        _forks.hold_for_fork()


# The one effect of importing lazyaccel. The tracker itself loads only at the first fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_forks.end_fork, after_in_child=_forks.reset_in_child
    )
if os.environ.get("LAZYACCEL_ON_FORK"):
    from ._fork.policy import adopt_policy

    adopt_policy("LAZYACCEL_ON_FORK")
