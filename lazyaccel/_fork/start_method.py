"""Chooses a multiprocessing start method whose workers will work."""

import multiprocessing
import sys
import warnings
from typing import Any

from .._host import forks
from .._host.guest import swallow
from .._host.process import Process
from .policy import is_fork_safe


def safe_start_method(preferred: str | None = None) -> str:
    """Return `preferred`, or else multiprocessing's start method; but "spawn" unless that is safe.

    "fork" is safe exactly when `is_fork_safe()` says so. A forkserver must also preload nothing
    that this process has not imported, so one that would import your script is not safe.

    Raises:
        ValueError: This platform has no such method.

    Example:
        >>> context = multiprocessing.get_context(lazyaccel.safe_start_method())
    """
    methods = multiprocessing.get_all_start_methods()  # The first is the default.
    if preferred is not None and preferred not in methods:
        raise ValueError(f"unknown start method {preferred!r}: choose from {', '.join(methods)}")
    method = preferred or multiprocessing.get_start_method(allow_none=True) or methods[0]
    if method != "spawn" and not (is_fork_safe() and (method == "fork" or _server_is_clean())):
        method = "spawn"
    if method != "fork" and "__IPYTHON__" in vars(sys.modules["builtins"]):
        warnings.warn(
            f'workers started by "{method}" cannot find a function defined in a cell, and a '
            "Pool.map of one hangs. Move it into a module, or use lazyaccel.Pool with cloudpickle.",
            RuntimeWarning,
            stacklevel=2,
        )
    return method


def _server_is_clean() -> bool:
    from multiprocessing import forkserver

    server: Any = forkserver._forkserver  # multiprocessing has no public way to ask about it.
    if not all(map(_is_harmless, server._preload_modules)):
        return False
    if not server._forkserver_pid:
        return True
    running = Process(server._forkserver_pid)  # It may have been told to preload other modules.
    try:
        opened = running.open_files() - {"/dev/null", *Process().open_files()}
        has_threads = len(list(running.thread_names())) > 1
    except OSError as error:
        swallow(error, strict=True)
        return False
    return not has_threads and not any(path.startswith("/dev/") for path in opened)


def _is_harmless(module: str) -> bool:
    """Whether this process, which is clean, has run all that the server will run to import it."""
    if module == "__main__":  # A script has lines that have not run yet.
        return not hasattr(sys.modules[module], "__file__")
    # Under defer(), this process may be clean only thanks to that.
    return not forks.is_deferring and module in sys.modules and not forks.is_being_imported(module)
