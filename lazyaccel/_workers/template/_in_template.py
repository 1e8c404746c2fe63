"""The template's own process. It is sent the parent's settings, each module, and where to listen.

It answers each with ("done", detail), ("raised", (summary, traceback)) or ("spoilt", reason). It
ends after either of the last two, and says ("spoilt", reason) unasked if a fork finds it so.
"""

import gc
import os
import pickle
import socket
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import takewhile
from multiprocessing import forkserver, spawn
from typing import Any

assert sys.platform != "win32"
# ruff: noqa: E402
from ..._child.channel import Channel
from ..._errors import ForbiddenInitError
from ..._fork import openmp, stacks
from ..._fork.defer import defer
from ..._fork.policy import fork_hazards
from ..._host import load
from ..._host.process import Process
from ..._tools.watch import forbid_init
from ..sending import importing_main
from ._in_worker import become_worker, flush

_REQUEST_LIMIT = 1 << 30
# What most workers would otherwise import one by one.
_STANDARD = ("multiprocessing.pool", "multiprocessing.synchronize", "pkgutil")


def serve(channel: Channel, _: str) -> None:
    variables, path = dict(os.environ), sys.path.copy()
    try:
        settings = _request(channel)
        spawn.prepare({"name": settings["name"], "sys_argv": settings["sys_argv"]})
        defer()
        _answer(channel, None)
        while isinstance(request := _request(channel), str):
            threads = set(threading.enumerate())
            _preload(request, settings)
            _stop_lookalikes_of_openmp()
            _answer(channel, not threads.issuperset(threading.enumerate()))
        _keep_additions_to(path)
        _serve_forks(channel, variables, *request)
    except BaseException as error:
        _end_if_spoilt(channel)  # The "raise" policy stops a fork before our own check.
        summary = f"{type(error).__name__}: {error}"
        _end(channel, "raised", (summary, traceback.format_exc()))


def _preload(name: str, settings: dict[str, Any]) -> None:
    # forbid_init() records the line. Whether anything started is read afterwards.
    with suppress(ForbiddenInitError), forbid_init(), importing_main():
        if name == "__main__":
            spawn.prepare({key: settings[key] for key in settings if key.startswith("init_main")})
        else:
            import_module(name)


def _stop_lookalikes_of_openmp() -> None:
    """OpenBLAS's threads pass for OpenMP's while they spin, but they end at a fork."""
    if not fork_hazards() and openmp.has_workers(Process()):
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)


def _keep_additions_to(path: list[str]) -> None:
    """A worker takes its parent's path. A preloaded module still needs what it added to ours."""
    ahead = list(takewhile(lambda entry: entry not in path, sys.path))
    behind = [entry for entry in sys.path[len(ahead) :] if entry not in path]
    standard = spawn.prepare

    def prepare(data: Any) -> None:
        if theirs := data.get("sys_path"):
            theirs[:0] = [entry for entry in ahead if entry not in theirs]
            theirs += [entry for entry in behind if entry not in theirs]
        standard(data)

    vars(spawn)["prepare"] = prepare


def _serve_forks(channel: Channel, variables: dict[str, str], address: str, key: bytes) -> None:
    for name in _STANDARD:
        import_module(name)
    for name in ("pool", "template._context", "template._forked"):
        load(f"_workers.{name}")
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    os.chmod(address, 0o600)
    listener.listen()
    options: dict[str, Any] = {}
    if hasattr(forkserver.ForkServer(), "_forkserver_authkey"):  # from Python 3.14
        options["authkey_r"], writer = os.pipe()
        os.write(writer, key)
        os.close(writer)
    never_readable, kept_open = os.pipe()  # The lifeline ends this process, not its last client.
    _let_go_of_the_output()
    standard = vars(forkserver)["_serve_one"]
    vars(forkserver)["_serve_one"] = partial(become_worker, standard, variables, kept_open)
    template = os.getpid()
    # A runtime never becomes unstarted, so clean after a fork proves clean during it. The new
    # worker waits for its parent, and the parent for the pid, which is sent after this.
    os.register_at_fork(
        after_in_parent=lambda: _end_if_spoilt(channel) if os.getpid() == template else None
    )
    # It warns of a preloaded module's threads and children, which "-W error" would make fatal.
    warnings.filterwarnings("ignore", module=forkserver.__name__)
    gc.freeze()  # A worker's collections would otherwise copy every page that holds an object.
    _answer(channel, None)
    forkserver.main(listener.detach(), never_readable, [], **options)


def _let_go_of_the_output() -> None:
    """Each worker brings its own, and a reader of the parent's must not wait for this process."""
    flush()
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)


def _request(channel: Channel) -> Any:
    return pickle.loads(channel.receive(_REQUEST_LIMIT))


def _answer(channel: Channel, detail: object) -> None:
    _end_if_spoilt(channel)
    channel.send(pickle.dumps(("done", detail)))


def _end_if_spoilt(channel: Channel) -> None:
    for hazard in fork_hazards():
        started = f"{hazard.backend} {'was' if hazard.certain else 'may have been'} started"
        if hazard.origin:
            _end(channel, "spoilt", f"{started} at {stacks.blame(hazard.origin)}")
        _end(channel, "spoilt", f"{started} outside any import. {hazard.evidence}")
    if openmp.has_workers(Process()):
        _end(channel, "spoilt", "OpenMP's threads were started, and a fork would wait for them")


def _end(channel: Channel, outcome: str, detail: object) -> None:
    flush()
    with suppress(EOFError):
        channel.send(pickle.dumps((outcome, detail)))
    os._exit(1)
