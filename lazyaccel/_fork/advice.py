"""What to do about a fork that comes after real use of a device, in words that fit the host."""

import sys

from .._host import forks

#: The advice for each server, by the module or the function that forks its workers.
SERVERS = {
    "gunicorn.arbiter": "Drop gunicorn's --preload (preload_app), and keep the device out of its "
    "configuration file, so that each worker loads the application itself.",
    "billiard.popen_fork": 'Set worker_pool_start_method = "spawn" in Celery 5.7 or later, or '
    "start the worker with `--pool threads`.",
    "fork_work_horse": "Start RQ with `--worker-class rq.SimpleWorker`, which does not fork, or "
    "with `--worker-class rq.worker.SpawnWorker`.",
}
_POOLS = dict.fromkeys(
    ["multiprocessing.popen_fork", "multiprocess.popen_fork"],
    "Start the program with `lazyaccel run --clean-workers`, or take workers from "
    'lazyaccel.get_context(). As with "spawn", the script needs an `if __name__ == "__main__":`.',
)
_NOTEBOOK = (
    "Restart the kernel and fork before running that. Or take workers from "
    "lazyaccel.get_context(), which is also a DataLoader's multiprocessing_context."
)
_IF_UNUSED = "If the parent only asks about the device or moves a torch model to it, {} is enough."
#: For a host that is not known.
AFRESH = (
    "start workers afresh: `lazyaccel run --clean-workers` or lazyaccel.get_context() for "
    "multiprocessing and data loaders, no --preload for gunicorn, and "
    'worker_pool_start_method = "spawn" for Celery.'
)


def remedy() -> str:
    """The way out, for whoever is forking this process or has forked it."""
    if "__IPYTHON__" in vars(sys.modules["builtins"]):
        fix, cure = _NOTEBOOK, "lazyaccel.defer() in the first cell"
    else:
        fix = {**_POOLS, **SERVERS}.get(host(), f"Fork before that, or {AFRESH}")
        cure = "starting it with `lazyaccel run`"
    return fix if forks.is_deferring else f"{fix} {_IF_UNUSED.format(cure)}"


def host() -> str:
    """Who forks. A child keeps its frames, though work may run on another thread."""
    running, frames = set(), list(sys._current_frames().values())
    for frame in frames:
        running.add(".".join(str(frame.f_globals.get("__name__")).split(".")[:2]))
        running.add(frame.f_code.co_name)
        frames += [frame.f_back] if frame.f_back else []
    # A server's worker may have a pool of its own, so pools come first.
    return next((each for each in (*_POOLS, *SERVERS) if each in running), "")
