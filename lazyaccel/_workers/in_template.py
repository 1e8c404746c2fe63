"""What runs in a template's supervisor, in the template, and at the start of each worker.

The template sends ("done", None) when it has started and after each module, and then ("done",
stamps) when it is ready to fork. It ends after sending ("raised", (summary, traceback)), or a
reason why it is "unfit" to fork from, or "began unfit".
"""

import _thread
import atexit
import ctypes
import errno
import faulthandler
import gc
import io
import os
import pickle
import select
import signal
import socket
import sys
import threading
import traceback
import types
import warnings
import weakref
from contextlib import suppress
from importlib import import_module
from itertools import takewhile
from multiprocessing import connection, forkserver, resource_tracker, spawn, util
from typing import Any, NoReturn

assert sys.platform == "linux"
# ruff: noqa: E402
from .._channel import Channel, main as child_main
from .._defer import defer
from .._fork import openmp
from .._fork.policy import fork_hazards
from .._fork.start_method import thread_pool_owner
from .._host import PACKAGE
from .._host.forks import after_fork
from .._host.process import Process
from . import context, in_worker, sending  # noqa: F401  Workers need them.
from .sending import MOST_DESCRIPTORS, NUMBER, file_stamp, importing_main

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TIME_FOR_EXIT_HANDLERS = 2  # seconds, since a worker's start waits for them
# The parts of multiprocessing that most workers would otherwise import one by one.
_STANDARD = ("popen_forkserver", "queues", "synchronize")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# Nothing is lost if these are never finalized.
_HARMLESS: tuple[type, ...] = (io.FileIO, io.BufferedReader, io.StringIO, io.BytesIO)
_HARMLESS += (socket.socket, connection.Connection, resource_tracker.ResourceTracker)

_libc = ctypes.CDLL(None)
_finalizers: Any = weakref.finalize
_own_finalizers: dict[object, object] = {}  # those that only the template may run


def serve(channel: Channel) -> None:
    """Only a worker gets to the end of this. It then exits as any Python does."""
    variables, supervisor = dict(os.environ), os.getpid()
    settings, modules = pickle.loads(channel.receive(1 << 30))
    requests = socket.socket(fileno=os.dup(0))
    requests.setblocking(True)
    _point_at_nothing(0)
    if reason := _runtime_started():
        _end(requests, "began unfit", reason)
    # From Python 3.12 a fork warns of any native thread, even a harmless one.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module=__name__)
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    if template := os.fork():
        requests.close()
        _supervise(channel, template)
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != supervisor:
        os._exit(1)
    after_fork(requests.close)
    template, was_terminal, end = os.getpid(), os.isatty(1), _discard
    try:
        _preload(requests, settings, modules)
        end = _end
        parent = _fork_on_request(requests)
    except KeyboardInterrupt:  # The parent tries again, if it has survived it.
        os._exit(128 + signal.SIGINT)
    except BaseException as error:
        _end_if(requests, _runtime_started())  # The "raise" policy stops a fork before our check.
        end(requests, "raised", (f"{type(error).__name__}: {error}", traceback.format_exc()))
    _hide_adoption(template, supervisor)
    _work(parent, variables, was_terminal)


def _supervise(channel: Channel, template: int) -> NoReturn:
    """Report the template's exit code as that of process 0, and then those of its orphans."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _point_at_nothing(1, 2)
    while (ended := os.wait())[0] != template:  # Something that a worker left behind.
        pass
    pid, status = 0, ended[1]
    with suppress(ChildProcessError, EOFError):
        while True:
            channel.send(pickle.dumps({pid: os.waitstatus_to_exitcode(status)}))
            pid, status = os.wait()
    os._exit(0)


# The template.


def _preload(requests: socket.socket, settings: dict[str, Any], modules: list[str]) -> None:
    spawn.prepare({key: settings[key] for key in ("name", "sys_argv", "sys_path", "dir")})
    path = sys.path.copy()
    defer()
    found_here: list[bool] = []
    atexit.register(_thaw_if_needed, found_here)  # It is the first, so a worker runs it last.
    _send(requests, "done", None)
    for name in modules:
        with importing_main():
            if name == "__main__":
                spawn.prepare({k: v for k, v in settings.items() if k.startswith("init_main")})
            else:
                import_module(name)
        if reason := _runtime_started():
            _discard(
                requests, "unfit", f"{reason} `lazyaccel check-import --defer` finds the line."
            )
        if reason := _threads_started():
            _discard(requests, "unfit", reason)
        _send(requests, "done", None)
    faulthandler.cancel_dump_traceback_later()  # At its exit, a worker would wait for that thread.
    # A worker takes its parent's path. A preloaded module still needs what it added to ours.
    sending.path_ahead += takewhile(lambda entry: entry not in path, sys.path)
    sending.path_behind += (entry for entry in sys.path if entry not in path)
    for name in _STANDARD:
        import_module(f"multiprocessing.{name}")
    import_module("pkgutil")  # for running the main script
    _point_at_nothing(1, 2)  # Each worker brings its own, and a reader must not wait for us.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
    _send(requests, "done", {path: file_stamp(path) for path in _files_that_may_change(modules)})
    for entry in [entry for entry, finder in sys.path_importer_cache.items() if finder is None]:
        del sys.path_importer_cache[entry]  # That folder may exist by the time a worker looks.
    _keep_temporary_files()
    found_here.append(_has_something_to_finalize())
    gc.freeze()  # A worker's collections would otherwise copy every page that holds an object.
    if hasattr(_libc, "malloc_trim"):  # or each worker would merge malloc's free blocks for itself
        _libc.malloc_trim(0)


def _keep_temporary_files() -> None:
    """One worker's exit must not remove a temporary file or folder that they all share."""
    closer = Process().flag("tempfile", "_TemporaryFileCloser")
    for each in gc.get_objects():
        if type(each) is closer and each.delete:
            each.delete = False
            weakref.finalize(each, os.unlink, each.name)
    _own_finalizers.update(_finalizers._registry)
    _finalizers._registry.clear()


def _thaw_if_needed(found_in_template: list[bool]) -> None:
    """Python never finalizes what a frozen cycle refers to, such as a preloaded module's globals.

    Thawing cures that. But with torch, the last collection then takes half a second and copies
    much of the template's memory, so a worker thaws only if it has something to lose.
    """
    if any(found_in_template) or _has_something_to_finalize():
        gc.unfreeze()


def _has_something_to_finalize() -> bool:
    """Whether an object that is not frozen buffers writes, or has a `__del__` that may matter."""
    streams = [sys.__stdout__, sys.__stderr__]  # Python flushes these itself.
    standard = {id(each) for one in streams for each in (one, getattr(one, "buffer", None))}
    objects = gc.get_objects()
    kinds = {id(type(each)): type(each) for each in objects}
    suspects = {key for key, kind in kinds.items() if hasattr(kind, "__del__")}
    suspects -= set(map(id, _HARMLESS))
    return any(
        id(type(each)) in suspects and id(each) not in standard and not _is_idle(each)
        for each in objects
    )


def _is_idle(each: object) -> bool:
    """Whether it is a generator that has ended, or a text file that cannot be written."""
    if type(each) is types.GeneratorType:
        return each.gi_frame is None
    return type(each) is io.TextIOWrapper and type(each.buffer) is io.BufferedReader


def _runtime_started() -> str | None:
    for hazard in fork_hazards():
        verb = "was" if hazard.certain else "may have been"
        return f"{hazard.backend} {verb} started. {hazard.evidence}"
    return None


def _threads_started() -> str | None:
    """Why a worker would miss some thread of this process, which a fork does not copy."""
    names = [each.name for each in threading.enumerate() if each is not threading.main_thread()]
    if names or _thread._count():
        return f"it started a thread ({', '.join(names) or 'unnamed'}), which a worker would lack"
    if owner := thread_pool_owner():
        return f"it started {owner}'s threads, and a worker would wait for them"
    if openmp.would_hang(Process()):  # Only a libgomp from before GCC 9 cannot release them.
        return "it started OpenMP's threads, and a worker would wait for them"
    return None


def _files_that_may_change(preload: list[str]) -> set[str]:
    """The named modules, the program's own, and each package's first, which an upgrade rewrites."""
    process, paths = Process(), set()
    for name in list(sys.modules):
        path = process.flag(name, "__file__")
        if not isinstance(path, str) or not os.path.isabs(path) or name.startswith(f"{PACKAGE}."):
            continue
        is_installed = "/site-packages/" in path or "/dist-packages/" in path
        is_first = not process.flag(name.rpartition(".")[0], "__file__")  # A namespace has none.
        may_change = is_first if is_installed else not path.startswith(_STANDARD_LIBRARY)
        if may_change or name in preload:
            paths.add(path)
    return paths


def _fork_on_request(requests: socket.socket) -> socket.socket:
    """Serve the parent until it lets go. This returns only in a worker, with its socket."""
    workers: dict[int, socket.socket] = {}
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    old_waker = signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    events = select.poll()
    for source in (requests.fileno(), woken):
        events.register(source, select.POLLIN)
    while True:
        if woken in dict(events.poll()):
            os.read(woken, 1 << 16)
            _report_exits(workers)
            continue
        try:
            received = _receive_descriptors(requests)
        except EOFError:
            _end(requests, "done", None)
        if not received:
            continue
        parent = socket.socket(fileno=received[0])
        parent.setblocking(True)
        try:
            if (pid := os.fork()) == 0:
                break
        except OSError as error:  # Processes or memory have run out, which may pass.
            with parent:
                _report(parent, -(error.errno or errno.EAGAIN))
            continue
        # A runtime never becomes unstarted, so clean after a fork proves clean during it. The new
        # worker waits for its parent, and the parent for this pid.
        _end_if(requests, _runtime_started())
        _report(parent, pid)
        workers[pid] = parent
    signal.set_wakeup_fd(old_waker)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL if handler is None else handler)
    for descriptor in (woken, waker, *(each.detach() for each in workers.values())):
        os.close(descriptor)
    return parent


def _receive_descriptors(source: socket.socket) -> list[int]:
    with suppress(ConnectionError):
        data, descriptors, flags, _ = socket.recv_fds(source, 1, MOST_DESCRIPTORS)
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if data:
            return descriptors
    raise EOFError


def _report_exits(workers: dict[int, socket.socket]) -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if parent := workers.pop(ended[0], None):  # or it is a preloaded module's child
                with parent:
                    _report(parent, os.waitstatus_to_exitcode(ended[1]))


def _report(parent: socket.socket, number: int) -> None:
    with suppress(ConnectionError):
        parent.sendall(NUMBER.pack(number), socket.MSG_NOSIGNAL)


def _send(requests: socket.socket, outcome: str, detail: object) -> None:
    data = pickle.dumps((outcome, detail))
    with suppress(ConnectionError):
        requests.sendall(NUMBER.pack(len(data)) + data, socket.MSG_NOSIGNAL)


def _end_if(requests: socket.socket, unfit: str | None) -> None:
    if unfit:
        _end(requests, "unfit", unfit)


def _discard(requests: socket.socket, outcome: str, detail: object) -> NoReturn:
    """End before any fork. No worker will run the modules' exit handlers, so they run here."""
    signal.signal(signal.SIGALRM, lambda *_: _end(requests, outcome, detail))
    signal.alarm(_TIME_FOR_EXIT_HANDLERS)
    atexit._run_exitfuncs()
    signal.alarm(0)
    _end(requests, outcome, detail)


def _end(requests: socket.socket, outcome: str, detail: object) -> NoReturn:
    """Exit handlers are left to the workers: here one might overwrite what they have written."""
    try:
        _finalizers._registry.update(_own_finalizers)
        _finalizers._exitfunc()  # These remove the modules' temporary files,
        util._run_finalizers()  # type: ignore[attr-defined]  # and these their semaphores.
        _flush()
        _send(requests, outcome, detail)
    finally:
        os._exit(1)


def _flush() -> None:
    in_worker.flush_output()
    _libc.fflush(None)


def _point_at_nothing(*streams: int) -> None:
    _flush()
    with open(os.devnull, "r+b", buffering=0) as nothing:
        for stream in streams:
            os.dup2(nothing.fileno(), stream)


# A worker, which becomes what a spawned child of the parent would be.


def _hide_adoption(template: int, supervisor: int) -> None:
    """Keep `os.getppid()` the same if the template is killed.

    A DataLoader's worker, like many others, quits when that changes, taking its parent for dead.
    It still changes when the parent does die, since the supervisor dies too.
    """
    real = os.getppid

    def getppid() -> int:
        return template if (parent := real()) == supervisor else parent

    getppid.__module__, getppid.__qualname__ = "os", "getppid"  # so that it can be pickled
    os.getppid = getppid


def _work(parent: socket.socket, variables_then: dict[str, str], was_terminal: bool) -> NoReturn:
    descriptors = []
    try:
        while received := _receive_descriptors(parent):
            descriptors += received
        sentinel = parent.detach()  # It stays open, for the parent to see when we end.
        os.set_inheritable(sentinel, False)
        inbox = open(sentinel, "rb", closefd=False)  # noqa: SIM115
        variables, streams, traits, blocked, child_arguments = pickle.load(inbox)
    except EOFError:  # The template turned out to be unfit, or the parent has gone.
        os._exit(1)
    for number in reversed(streams):
        os.dup2(descriptors[-1], number)
        os.close(descriptors.pop())
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.write_through:
        is_a_modules_choice = sys.stdout.line_buffering and not was_terminal
        sys.stdout.reconfigure(line_buffering=os.isatty(1) or is_a_modules_choice)
    # Follow the parent's changes since the template began. What a preloaded module set stays.
    for name in variables_then.keys() - variables.keys():
        os.environ.pop(name, None)
    os.environ.update(variables.items() - variables_then.items())
    for function, *arguments in traits:
        with suppress(OSError, ValueError):  # The parent has moved to another cpuset, say.
            function(*arguments)
    _leave_the_template()
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    tracker: Any = resource_tracker._resource_tracker
    tracker._fd = tracker._pid = None
    if child_arguments:
        os.setsid()
        sys.argv[1:] = [*child_arguments, *map(str, descriptors)]
        child_main()
        sys.exit(0)
    forkserver._forkserver._inherited_fds = descriptors  # type: ignore[attr-defined]
    tracker._fd = descriptors[0]
    with inbox, importing_main():
        sending.prepare(pickle.load(inbox))
        process = pickle.load(inbox)
    sys.exit(process._bootstrap(sentinel))


def _leave_the_template() -> None:
    # A preloaded C++ library's destructors would wait for threads that only the template has. Exit
    # handlers run newest first, so these two end the process just before those would run.
    if hasattr(_libc, "on_exit"):  # musl has none.
        _libc.on_exit(_libc._exit, None)
        _libc.__cxa_atexit(_libc.fflush, None, None)
    util._run_after_forkers()  # type: ignore[attr-defined]
    # Every worker would draw the same numbers. Python's `random` reseeds itself.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()
