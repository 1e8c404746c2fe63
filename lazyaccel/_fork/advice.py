"""What to do about a fork that comes after real use of a device, in words that fit the host."""

import sys
from traceback import walk_stack

_CLEAN_WORKERS = (
    "Start the program with `lazyaccel run --clean-workers`, so that its workers are not forked "
    'from it. Where the code asks for "fork" by name, use lazyaccel.get_context() or "spawn".'
)
_NOTEBOOK = (
    "Restart the kernel and fork before running that. Or install cloudpickle and take workers from "
    "lazyaccel.get_context(), which is also a DataLoader's multiprocessing_context."
)
#: By the module that forks the workers. A server's worker may have a pool, so pools come first.
_BY_HOST = {
    "multiprocessing.popen_fork": _CLEAN_WORKERS,
    "multiprocess.popen_fork": _CLEAN_WORKERS,
    "gunicorn.arbiter": "Drop gunicorn's --preload (preload_app), and keep the device out of its "
    "configuration file, so that each worker loads the application itself.",
    "celery.concurrency.prefork": 'Set worker_pool_start_method = "spawn" in Celery 5.7 or later, '
    "or start the worker with `--pool threads`.",
    "rq.worker.worker_classes": "Use RQ's SpawnWorker: `--worker-class rq.worker.SpawnWorker`.",
}
_ANY_HOST = (
    "Do that after the fork, or start workers afresh: `lazyaccel run --clean-workers` or "
    "lazyaccel.get_context() for multiprocessing and data loaders, no --preload for gunicorn, and "
    'worker_pool_start_method = "spawn" for Celery.'
)


def remedy() -> str:
    """The way out, for whoever is forking this process or has forked it."""
    if "__IPYTHON__" in vars(sys.modules["builtins"]):
        return _NOTEBOOK
    return _BY_HOST.get(host(), _ANY_HOST)


def host() -> str:
    """A child keeps the stack that forked it, though its work may run on another thread."""
    stacks = map(walk_stack, sys._current_frames().values())
    running = {frame.f_globals.get("__name__") for stack in stacks for frame, _ in stack}
    return next((module for module in _BY_HOST if module in running), "")
