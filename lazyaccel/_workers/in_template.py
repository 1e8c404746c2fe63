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
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Container
from contextlib import suppress
from importlib import import_module
from multiprocessing import forkserver, resource_tracker, spawn, util
from pathlib import Path
from typing import Any, NoReturn

assert sys.platform == "linux"
# ruff: noqa: E402
from .._channel import Channel, main as child_main
from .._defer.switch import defer
from .._errors import LazyAccelError
from .._fork.policy import fork_hazards
from .._fork.threads import obstacle
from .._host.forks import after_fork
from .._host.guest import PACKAGE
from .._host.process import Process
from . import import_watch
from .in_worker import flush_output
from .sending import (
    MOST_DESCRIPTORS,
    NUMBER,
    Settings,
    file_stamp,
    import_as_worker,
    importing_main,
    is_in_a_package_folder,
    is_standard,
)

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TIME_FOR_EXIT_HANDLERS = 2  # seconds, since a worker's start waits for them
_TIME_FOR_THREADS, _TIME_FOR_A_TRIAL = 0.5, 10  # seconds
_LONGEST_REPORT = 10_000  # characters, which a socket takes while nobody reads it
# The parts of multiprocessing that most workers would otherwise import one by one.
_STANDARD = ("popen_forkserver", "pool", "queues", "synchronize")

_libc = ctypes.CDLL(None)
_finalizers: Any = weakref.finalize
_own_finalizers: dict[object, object] = {}  # those that only the template may run


def serve(channel: Channel) -> None:
    """Only a worker gets to the end of this. It then exits as any Python does."""
    program, supervisor = os.getppid(), os.getpid()
    basics, main, modules, import_once = pickle.loads(channel.receive(1 << 30))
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
    template, end = os.getpid(), _discard
    try:
        _preload(requests, Settings(basics, main), modules, import_once)
        end = _end
        parent = _fork_on_request(requests)
    except KeyboardInterrupt:  # The parent tries again, if it has survived it.
        os._exit(128 + signal.SIGINT)
    except BaseException as error:
        _end_if(requests, _runtime_started())  # The "raise" policy stops a fork before our check.
        end(requests, "raised", _described(error))
    _report_as_parent(program, (template, supervisor))
    _work(parent)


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


def _preload(
    requests: socket.socket,
    settings: Settings,
    modules: list[str],
    import_once: Container[str],
) -> None:
    spawn.prepare({key: settings.basics[key] for key in ("name", "sys_argv", "sys_path", "dir")})
    defer()
    # Python never finalizes what a frozen cycle refers to. A worker runs this handler last.
    atexit.register(gc.unfreeze)
    threads = set(_native_threads())
    _send(requests, ("done", None))
    for name in modules:
        if name in import_once:
            import_as_worker(name, settings.main)
        else:
            _import_ahead(name)
        if reason := _runtime_started():
            _discard(
                requests, "unfit", f"{reason} `lazyaccel check-import --defer` finds the line."
            )
        if reason := _threads_started(threads, is_shared=name in import_once):
            _discard(requests, "unfit", reason)
        _send(requests, ("done", None))
    faulthandler.cancel_dump_traceback_later()  # At its exit, a worker would wait for that thread.
    for name in _STANDARD:
        import_module(f"multiprocessing.{name}")
    import_module("pkgutil")  # for running the main script
    _point_at_nothing(1, 2)  # Each worker brings its own, and a reader must not wait for us.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
    _send(requests, ("done", {path: file_stamp(path) for path in _files_that_may_change(modules)}))
    for entry in [entry for entry, finder in sys.path_importer_cache.items() if finder is None]:
        del sys.path_importer_cache[entry]  # That folder may exist by the time a worker looks.
    _keep_temporary_files()
    gc.freeze()  # A worker's collections would otherwise copy every page that holds an object.
    if hasattr(_libc, "malloc_trim"):  # or each worker would merge malloc's free blocks for itself
        _libc.malloc_trim(0)


def _import_ahead(name: str) -> None:
    """The name may also be that of an attribute, which a lazy package loads only now."""
    package, _, last = name.rpartition(".")
    before = len(sys.modules)
    with importing_main():
        __import__(package or last, fromlist=[last] if package else [])
    if len(sys.modules) != before:
        import_watch.ahead.add(name)


def _keep_temporary_files() -> None:
    """One worker's exit must not remove a temporary file or folder that they all share."""
    closer = Process().flag("tempfile", "_TemporaryFileCloser")
    for each in gc.get_objects():
        if type(each) is closer and each.delete:
            each.delete = False
            weakref.finalize(each, os.unlink, each.name)
    _own_finalizers.update(_finalizers._registry)
    _finalizers._registry.clear()


def _runtime_started() -> str | None:
    for hazard in fork_hazards():
        verb = "was" if hazard.certain else "may have been"
        return f"{hazard.backend} {verb} started. {hazard.evidence}"
    return None


def _threads_started(known: set[str], *, is_shared: bool) -> str | None:
    """Why a worker would miss some new thread of this process, which a fork does not copy."""
    names = [each.name for each in threading.enumerate() if each is not threading.main_thread()]
    if names or _thread._count():
        return f"it started a thread ({', '.join(names) or 'unnamed'}), which a worker would lack"
    if known.issuperset(_native_threads()):
        return None
    if reason := obstacle():
        return f"{reason}, and a worker would wait for them"
    _try_a_fork(os._exit)  # That ends the threads of OpenBLAS and OpenMP, which start new ones.
    deadline = time.monotonic() + _TIME_FOR_THREADS
    while (new := _native_threads().keys() - known) and time.monotonic() < deadline:
        time.sleep(0.005)
    if new and not is_shared:
        name = _native_threads().get(min(new), "unnamed")
        return f"it started a native thread ({name}), which a worker would lack"
    if new and not _try_a_fork(_libc.exit):
        return "it started native threads, and a worker would wait for them"
    known |= new
    return None


def _native_threads() -> dict[str, str]:
    """Their names, by their ids. jemalloc, which Arrow brings, does without its own in a child."""
    found = {}
    for path in Path("/proc/self/task").glob("*"):
        with suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            found[path.name] = (path / "comm").read_text(errors="replace").strip()
    return {key: name for key, name in found.items() if name != "jemalloc_bg_thd"}


def _try_a_fork(end: Callable[[int], object]) -> bool:
    """Whether a child gets through this way of ending."""
    _flush()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_TIME_FOR_A_TRIAL)
        end(0)
    return os.waitpid(child, 0)[1] == 0


def _files_that_may_change(preload: Container[str]) -> set[str]:
    """The named modules, the program's own, and each package's first, which an upgrade rewrites."""
    process, paths = Process(), set()
    for name in list(sys.modules):
        path = process.flag(name, "__file__")
        if not isinstance(path, str) or not os.path.isabs(path) or name.startswith(f"{PACKAGE}."):
            continue
        is_first = not process.flag(name.rpartition(".")[0], "__file__")  # A namespace has none.
        may_change = is_first if is_in_a_package_folder(path) else not is_standard(path)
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


def _send(parent: socket.socket, value: object) -> None:
    data = pickle.dumps(value)
    with suppress(ConnectionError):
        parent.sendall(NUMBER.pack(len(data)) + data, socket.MSG_NOSIGNAL)


def _described(error: BaseException) -> tuple[str, str]:
    summary = f"{type(error).__name__}: {error}"
    return summary[:_LONGEST_REPORT], traceback.format_exc()[-_LONGEST_REPORT:]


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
        _send(requests, (outcome, detail))
    finally:
        os._exit(1)


def _flush() -> None:
    flush_output()
    _libc.fflush(None)


def _point_at_nothing(*streams: int) -> None:
    _flush()
    with open(os.devnull, "r+b", buffering=0) as nothing:
        for stream in streams:
            os.dup2(nothing.fileno(), stream)


# A worker, which becomes what a spawned child of the parent would be.


def _report_as_parent(program: int, stand_ins: tuple[int, int]) -> None:
    """Have `os.getppid()` give the process that started the worker, as it does under "spawn".

    A DataLoader's worker, like many others, quits when that changes, taking its parent for dead.
    It still changes when the parent does die, since the template and supervisor die too.
    """
    real = os.getppid

    def getppid() -> int:
        return program if (parent := real()) in stand_ins else parent

    getppid.__module__, getppid.__qualname__ = "os", "getppid"  # so that it can be pickled
    os.getppid = getppid


def _work(parent: socket.socket) -> NoReturn:
    descriptors = []
    try:
        while received := _receive_descriptors(parent):
            descriptors += received
        sentinel = parent.detach()  # It stays open, for the parent to see when we end.
        os.set_inheritable(sentinel, False)
        inbox = open(sentinel, "rb", closefd=False)  # noqa: SIM115
        note, streams, traits, blocked, child_arguments = pickle.load(inbox)
    except EOFError:  # The template turned out to be unfit, or the parent has gone.
        os._exit(1)
    for number in reversed(streams):
        os.dup2(descriptors[-1], number)
        os.close(descriptors.pop())
    os.environ.update(note)
    for function, *arguments in traits:
        with suppress(OSError, ValueError):  # The parent has moved to another cpuset, say.
            function(*arguments)
    util._run_after_forkers()  # type: ignore[attr-defined]
    _reseed()
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    tracker: Any = resource_tracker._resource_tracker
    tracker._fd, tracker._pid = descriptors[0], None
    import_watch.begin()
    if child_arguments:
        os.setsid()
        sys.argv[1:] = [*child_arguments, *map(str, descriptors[1:])]
        child_main()
        sys.exit(0)
    forkserver._forkserver._inherited_fds = descriptors  # type: ignore[attr-defined]
    with inbox, importing_main():
        basics, main, modules, is_watched = pickle.load(inbox)
        spawn.prepare(basics)
        with socket.socket(fileno=descriptors.pop()) as report:
            _import_or_report(modules, main, report if is_watched else None)
        import_watch.ahead.clear()  # A script that is not in `preload` comes after all that is.
        import_as_worker("__main__", main)
        process = pickle.load(inbox)
    sys.exit(process._bootstrap(sentinel))


def _import_or_report(
    modules: list[str], main: dict[str, str], report: socket.socket | None
) -> None:
    for name in modules:
        try:
            too_early = import_as_worker(name, main)
        except BaseException as error:
            if not report:
                raise
            _send(report, ("raised", (name, *_described(error))))
            sys.exit(1)
        if too_early and report:
            _send(report, ("too early", too_early))
            sys.exit(1)
        if too_early:
            raise LazyAccelError(
                f"unlike the first worker's, this worker's {name!r} changes a variable, the folder "
                "or sys.path before it imports a preloaded package. Do that in the parent instead."
            )
    if report:
        _send(report, ("done", None))


def _reseed() -> None:
    """Every worker would draw the same numbers. Python's `random` reseeds itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()
