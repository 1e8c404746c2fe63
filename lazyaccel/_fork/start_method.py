"""Chooses a multiprocessing start method whose workers will work."""

import ast
import gc
import linecache
import multiprocessing
import sys
import threading
import warnings
from typing import Any

from .. import _defer as defer
from .._host import swallow
from .._host.forks import is_being_imported
from .._host.process import Process
from . import openmp
from .policy import in_notebook, is_fork_safe

_GUARD = "__name__ == '__main__'"
# Libraries that never replace their threads in a forked child, by how those threads' names begin.
_THREAD_POOLS = {"tf_XLA": "XLA", "tf_": "TensorFlow", "polars-0": "Polars"}


def safe_start_method(preferred: str | None = None) -> str:
    """Return `preferred`, or else multiprocessing's start method; but "spawn" unless that is safe.

    It is not safe with a fork hazard, or when a child would wait for threads that it lacks: those
    of JAX, TensorFlow, onnxruntime and Polars, and GNU OpenMP's unless `defer()` is on. Nor is a
    forkserver that may preload something which starts a runtime.

    Raises:
        ValueError: This platform has no such method.

    Example:
        >>> context = multiprocessing.get_context(lazyaccel.safe_start_method())
    """
    methods = multiprocessing.get_all_start_methods()  # The first is the default.
    if preferred is not None and preferred not in methods:
        raise ValueError(f"unknown start method {preferred!r}: choose from {', '.join(methods)}")
    method = preferred or multiprocessing.get_start_method(allow_none=True) or methods[0]
    if method != "spawn" and not _is_safe(method):
        method = "spawn"
    if method != "fork" and in_notebook():
        warnings.warn(
            f'workers started by "{method}" cannot find a function defined in a cell, and a '
            "Pool.map of one hangs. Move it into a module, or use lazyaccel.Pool with cloudpickle.",
            RuntimeWarning,
            stacklevel=2,
        )
    return method


def _is_safe(method: str) -> bool:
    try:
        if not is_fork_safe() or thread_pool_owner() or openmp.would_hang(Process()):
            return False
        return method == "fork" or _server_is_clean()
    except (OSError, ValueError) as error:  # What cannot be read cannot be vouched for.
        swallow(error)
        return False


def thread_pool_owner() -> str | None:
    """The library, if any, that has started threads which it would wait for in a forked child."""
    process: Process | None = Process()
    while process is not None:  # An ancestor's threads are missing here already.
        for name in process.thread_names():
            for prefix, owner in _THREAD_POOLS.items():
                if name.startswith(prefix):
                    return owner
        process = process.forked_from()
    return "onnxruntime" if _has_threaded_session() else None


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


def _server_is_clean() -> bool:
    from multiprocessing import forkserver

    server: Any = forkserver._forkserver  # multiprocessing has no public way to ask about it.
    if pid := server._forkserver_pid:  # It may have been told to preload other modules.
        running = Process(pid)
        opened = running.open_files() - {"/dev/null", *Process().open_files()}
        if (
            any(path.startswith("/dev/") for path in opened)
            or len(list(running.thread_names())) > 1
        ):
            return False
    return all(map(_is_harmless, server._preload_modules))


def _is_harmless(module: str) -> bool:
    """Whether this process, which is clean, has run all that the server will run to import it."""
    if module == "__main__" and not hasattr(sys.modules[module], "__file__"):
        return True
    if defer.is_on():  # It may be clean only thanks to that.
        return False
    if module == "__main__":
        return _main_has_run()
    return module in sys.modules and not is_being_imported(module)


def _main_has_run() -> bool:
    """Whether the script is at its last statement, and has no code for other processes alone.

    A forkserver, the default from Python 3.14, imports the whole script, including lines that have
    not run here yet. Only the source shows whether there are any. Without reading it, we would have
    to answer "spawn" to every script on 3.14. No other start method gets here.
    """
    main = vars(sys.modules["__main__"])
    frame, line = sys._current_frames().get(threading.main_thread().ident or 0), 0
    while frame:
        if frame.f_globals is main and frame.f_code.co_name == "<module>":
            line = frame.f_lineno
        frame = frame.f_back
    try:
        script = ast.parse("".join(linecache.getlines(main["__file__"])))
        return line >= script.body[-1].lineno and not _has_code_for_workers(script)
    except (IndexError, SyntaxError) as error:  # It has no source, or that has changed.
        swallow(error)
        return False


def _has_code_for_workers(script: ast.Module) -> bool:
    """Whether it looks at its name other than in a plain `if __name__ == "__main__":`."""
    nodes = list(ast.walk(script))
    tests = [ast.unparse(n.test) for n in nodes if isinstance(n, ast.If) and not n.orelse]
    values = [node.value for node in nodes if isinstance(node, ast.Constant)]
    return "__mp_main__" in values or values.count("__main__") > tests.count(_GUARD)
