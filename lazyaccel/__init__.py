"""Find the accelerator without starting its runtime, and know whether it is safe to fork."""

import os
import sys

from ._host import blind_forks, no_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ._backends import Backend
    from ._choice import current, is_built
    from ._detect import (
        device_count,
        device_type,
        devices,
        dist_backend,
        is_available,
        probe,
        refresh,
    )
    from ._errors import (
        AlreadyInitializedError,
        ForbiddenInitError,
        InitCallbackError,
        InitError,
        LazyAccelError,
        NoAcceleratorError,
        PoisonedForkError,
        UnsafeForkError,
        UnsafeForkWarning,
    )
    from ._fork import (
        fork_hazards,
        in_bad_fork,
        is_fork_safe,
        is_initialized,
        on_unsafe_fork,
        require_fork_safe,
        safe_start_method,
    )
    from ._host.process import Process
    from ._init import init, on_init
    from ._launch import local_rank, pin, worker_env
    from ._pool import Pool
    from ._records import Device, Hazard, Inventory, Probe, Sign
    from ._registry import backends, register
    from ._watch import forbid_init, watch

__all__ = [
    "AlreadyInitializedError",
    "Backend",
    "Device",
    "ForbiddenInitError",
    "Hazard",
    "InitCallbackError",
    "InitError",
    "Inventory",
    "LazyAccelError",
    "NoAcceleratorError",
    "PoisonedForkError",
    "Pool",
    "Probe",
    "Process",
    "Sign",
    "UnsafeForkError",
    "UnsafeForkWarning",
    "backends",
    "current",
    "device_count",
    "device_type",
    "devices",
    "dist_backend",
    "forbid_init",
    "fork_hazards",
    "in_bad_fork",
    "init",
    "is_available",
    "is_built",
    "is_fork_safe",
    "is_initialized",
    "local_rank",
    "on_init",
    "on_unsafe_fork",
    "pin",
    "probe",
    "refresh",
    "register",
    "require_fork_safe",
    "safe_start_method",
    "watch",
    "worker_env",
]

# Each module is imported when one of its names is first used.
_MODULES = {
    "Backend": "_backends",
    "current": "_choice",
    "is_built": "_choice",
    "device_count": "_detect",
    "device_type": "_detect",
    "devices": "_detect",
    "dist_backend": "_detect",
    "is_available": "_detect",
    "probe": "_detect",
    "refresh": "_detect",
    "AlreadyInitializedError": "_errors",
    "ForbiddenInitError": "_errors",
    "InitCallbackError": "_errors",
    "InitError": "_errors",
    "LazyAccelError": "_errors",
    "NoAcceleratorError": "_errors",
    "PoisonedForkError": "_errors",
    "UnsafeForkError": "_errors",
    "UnsafeForkWarning": "_errors",
    "fork_hazards": "_fork",
    "in_bad_fork": "_fork",
    "is_fork_safe": "_fork",
    "is_initialized": "_fork",
    "on_unsafe_fork": "_fork",
    "require_fork_safe": "_fork",
    "safe_start_method": "_fork",
    "Process": "_host.process",
    "init": "_init",
    "on_init": "_init",
    "local_rank": "_launch",
    "pin": "_launch",
    "worker_env": "_launch",
    "Pool": "_pool",
    "Device": "_records",
    "Hazard": "_records",
    "Inventory": "_records",
    "Probe": "_records",
    "Sign": "_records",
    "backends": "_registry",
    "register": "_registry",
    "forbid_init": "_watch",
    "watch": "_watch",
}


def _load(name: str) -> "Any":
    with no_fork:
        module = __import__(_MODULES[name], globals(), fromlist=[name], level=1)
    value = globals()[name] = getattr(module, name)
    return value


def _without_code(error: OSError) -> "dict[str, Callable[..., object]]":
    """What the queries say while no descriptor is left to load them by. Nothing says "safe"."""
    reason = f"lazyaccel could not load its own code: {error}"
    record: Any = type(sys.implementation)  # SimpleNamespace: _records cannot be loaded either

    def unless(has_no_answer: object, answer: object) -> object:
        if has_no_answer:
            raise error
        return answer

    return {
        "current": lambda required=False, **_: unless(required, None),
        "is_built": lambda *_, **__: False,
        "is_available": lambda backend: False,
        "probe": lambda backend: record(
            backend=backend, state="unknown", reason=reason, driver_version=None
        ),
        "device_count": lambda backend=None: 0,
        "devices": lambda *_, **__: (),
        "device_type": lambda backend=None: unless(backend, "cpu"),
        "dist_backend": lambda backend=None: unless(backend, "gloo"),
        "fork_hazards": lambda: (record(backend="", evidence=reason, certain=False, origin=None),),
        "is_fork_safe": lambda: False,
        "safe_start_method": lambda preferred=None: "spawn",
        "in_bad_fork": lambda backend=None: bool(blind_forks - {os.getpid()}),
        "is_initialized": lambda backend=None: False,
    }


if not TYPE_CHECKING:  # Checkers would take any misspelt name for a lazy one.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return _load(name)
        except OSError as error:
            if name not in _without_code(error):
                raise

        def query(*arguments: object, **options: object) -> object:
            try:  # The caller may keep this function for longer than the shortage lasts.
                function = _load(name)
            except OSError as error:
                function = _without_code(error)[name]
            return function(*arguments, **options)

        return query

    def __dir__() -> list[str]:
        return list(__all__)


def _before_fork() -> None:
    # Threads vanish at a fork, and a poisoned child can look clean, so look while we still can.
    try:
        no_fork.begin_fork()
        with no_fork:
            from . import _tracker
        _tracker.look()
        blind_forks.discard(os.getpid())
    except BaseException as error:  # No descriptor, a stuck import or Ctrl-C. The fork goes on.
        blind_forks.add(os.getpid())
        if not isinstance(error, OSError):
            raise


# The one effect of importing lazyaccel. The tracker itself loads only at the first fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
if os.environ.get("LAZYACCEL_ON_FORK"):
    from ._fork import adopt_policy

    adopt_policy("LAZYACCEL_ON_FORK")
