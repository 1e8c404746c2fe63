"""Makes a disposable copy of this process, in a way that the program cannot notice.

The program never asked for this fork, so `os.fork()` will not do. That runs the program's hooks,
and its child finalizes whatever the other threads held. Here no code of the program's runs on
either side, so whatever goes wrong goes wrong in the copy, for which the wait has a limit.
"""

import _imp
import ctypes
import gc
import os
import pickle
import sys
import threading
import time
from _thread import _local
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from importlib import import_module
from itertools import chain, compress, starmap
from operator import not_
from typing import Any, TypeVar

from .._channel import Channel, ChannelError, Closed, Overdue, pipe
from .._child import describe_exit, timeout
from .._errors import LazyAccelError
from .._fork import openmp
from .._fork.tracker import tracker
from .._host import debug, forks, swallow
from .._host.process import Process

Item = TypeVar("Item")

#: macOS's system libraries do not survive a fork, and Windows has none.
CAN_COPY = sys.platform == "linux"
#: What a copy has put out of use. It is the program's, and so must never be finalized there.
kept: list[object] = []

# The built-in modules beneath `os` and `signal`, since gevent and eventlet patch those.
_posix: Any = sys.modules.get("posix")
_signal: Any = import_module("_signal")
libc: Any = CAN_COPY and ctypes.CDLL(None)
_with_gil: Any = CAN_COPY and ctypes.PyDLL(None, use_errno=True)
_SYS_CLONE = {"x86_64": 56, "aarch64": 220, "ppc64le": 120}
_FUTEX_WAITS = (0x80, 0x89, 0x189)  # the private ones, which no other process can end
_PR_SET_PDEATHSIG, _PR_GET_TID_ADDRESS = 1, 40
_CLONE_CHILD_SETTID, _WALL = 0x1000000, 0x40000000
_EXIT_GRACE = 5.0  # seconds, since a driver takes a while to let go of its GPUs
_ATTEMPTS = 20
_SPARE_DESCRIPTORS, _SPARE_THREADS = 128, 8  # more than a driver needs to start

_decoy = -1  # in a sealed copy, the file that stands in for the program's


class CopyError(LazyAccelError):
    """The copy could not be made, died, hung, or has an answer that cannot be sent."""


def in_a_copy(work: Callable[[], Iterable[Item]], *, sealed: bool) -> Generator[Item, None, None]:
    """Run `work` in a copy, and yield each of its items as it arrives. Raises CopyError.

    A sealed copy is for work without effects. It runs no native fork handlers either, cannot reach
    the program's descriptors, and starts over if it needs a lock that another thread held.
    """
    seconds = timeout()
    deadline = time.monotonic() + seconds
    for _ in range(_ATTEMPTS):
        with closing(_Copy(sealed)) as copy:
            try:
                yield from copy.run(work, deadline)
                return
            except Overdue:
                why = f"gave no answer in {seconds:g} s"
            except (Closed, ChannelError):
                why = copy.ending or "needs a lock that another thread holds"
            except OSError as error:
                swallow(error)
                why = f"could not be made: {error}"
            if not copy.is_stuck or time.monotonic() > deadline:
                break
    raise CopyError(f"the copy of this process {why}")


class _Copy:
    def __init__(self, sealed: bool) -> None:
        self.ending = ""  # in words, once it has ended
        self.is_stuck = False
        self._sealed = sealed
        self._can_start_over = True
        self._pid: list[int] = []  # filled by the fork itself, before any handler can raise

    def run(self, work: Callable[[], Iterable[Item]], deadline: float) -> Iterator[Item]:
        # One pipe serves both ends, so that the copy's death can never raise SIGPIPE.
        with closing(Channel(*(ends := pipe()), self._may_answer)) as channel:
            self._start(partial(_serve, work, channel), ends)
            debug(f"copy {self._pid[0]} has started")
            channel.receive(0, deadline)
            self._can_start_over = self._sealed
            while message := channel.receive(sys.maxsize, deadline):
                self._can_start_over = False
                yield pickle.loads(message)
            self._wait()

    def close(self) -> None:
        if self._is_alive():
            with suppress(ProcessLookupError):  # It has ended, in a program that reaps every child.
                os.kill(self._pid[0], _signal.SIGKILL)
            self._wait()  # One that is stuck in a driver cannot die.
        debug(f"copy {self._pid and self._pid[0]} {self.ending or 'has not ended'}")

    def _start(self, main: Callable[[], object], own: tuple[int, int]) -> None:
        parent, collects = os.getpid(), gc.isenabled()
        tracker.look()
        openmp.release()
        for _ in range(100):  # A copy that is made while another thread holds this lock is lost.
            if _imp.lock_held():
                time.sleep(0.001)
        with ExitStack() as stack:
            mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
            stack.callback(_signal.pthread_sigmask, _signal.SIG_SETMASK, mask)
            stack.callback(forks.end_fork)
            forks.hold_for_fork()
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            code = 1
            try:
                _fork(_bare_fork() if self._sealed else _with_gil.fork, self._pid)
                if self._pid == [0]:
                    _leave_the_program(mask, collects)
                    if self._sealed:
                        _seal(own)
                    if os.getppid() == parent:
                        main()
                        code = 0
            finally:
                if self._pid == [0]:
                    libc._exit(code)  # coverage replaces os._exit with one that does exit work.
        if self._pid[0] < 0:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))

    def _is_alive(self) -> bool:
        if max(self._pid, default=0) <= 0 or self.ending:
            return False
        try:
            pid, status = _posix.waitpid(self._pid[0], _posix.WNOHANG | _WALL)
            self.ending = describe_exit(os.waitstatus_to_exitcode(status)) if pid else ""
        except ChildProcessError:
            self.ending = "ended, and the program collected its exit status"
        return not self.ending

    def _may_answer(self) -> bool:
        """Whether the other end can. For the copy it can, since the copy dies with its parent."""
        if self._pid == [0]:
            return True
        if self._can_start_over and self._is_alive():
            try:  # With one thread, nobody could ever end its wait for a lock.
                call, *others = [*Process(self._pid[0]).native_waits(0.005)] or [None]
                if call and not others:
                    self.is_stuck = call[2] in _FUTEX_WAITS and not call[4]  # with no time limit
            except OSError as error:
                swallow(error)
        return self._is_alive() and not self.is_stuck

    def _wait(self) -> None:
        began = time.monotonic()
        while self._is_alive() and (waited := time.monotonic() - began) < _EXIT_GRACE:
            time.sleep(max(0.001, waited / 20))


def _bare_fork() -> Callable[[], int]:
    """A fork without native handlers. OpenBLAS's waits for ever if another thread computes.

    Where it can, this does what glibc's `_Fork` does, but asks for no SIGCHLD. The program's own
    `wait()` then never finds the copy.
    """
    number, thread_id = _SYS_CLONE.get(_posix.uname().machine), ctypes.POINTER(ctypes.c_int)()
    libc.prctl(_PR_GET_TID_ADDRESS, ctypes.byref(thread_id))  # where glibc keeps it
    if number and thread_id and thread_id[0] == threading.get_native_id():
        words = map(ctypes.c_long, (number, _CLONE_CHILD_SETTID, 0, 0))
        return partial(_with_gil.syscall, *words, thread_id, thread_id)  # Its place varies.
    if not hasattr(_with_gil, "_Fork"):  # before glibc 2.34
        raise OSError("this C library has no _Fork")
    return _with_gil._Fork  # type: ignore[no-any-return]


def _fork(fork: Callable[[], int], pid: list[int]) -> None:
    """Append the result of `fork()` to `pid`, and make the interpreter in the copy fit for use.

    Until the copy has a new GIL, any bytecode may hand the old one to a thread that is not there.
    So the steps are lazy iterators over native functions, and one `list()` runs them all.
    """

    def call(function: Any, *arguments: object) -> Iterator[Any]:
        return starmap(function, [arguments])

    def found_by(function: Any, arguments: Iterable[object] = ()) -> Iterator[Any]:
        return chain.from_iterable(starmap(function, [arguments]))

    def when(condition: Iterable[object], *steps: Iterator[object]) -> Iterator[object]:
        return chain.from_iterable(compress([chain(*steps)], condition))

    def api(name: str, *arguments: type) -> Any:
        return ctypes.PYFUNCTYPE(ctypes.c_void_p, *arguments)((name, _with_gil))

    interpreter = api("PyInterpreterState_Get")()
    if interpreter != api("PyInterpreterState_Main")():
        raise OSError("only the main interpreter can fork")
    first, following, pause, resume = (
        api(name, ctypes.c_void_p) if hasattr(_with_gil, name) else bool
        for name in (
            *("PyInterpreterState_ThreadHead", "PyThreadState_Next"),
            *("_PyEval_StopTheWorld", "_PyEval_StartTheWorld"),  # where there is no GIL
        )
    )
    hook_lists: list[list[object]] = []
    hooks: list[tuple[object, ...]] = []
    objects: list[object] = []
    thread_locals = compress(objects, map(_local.__subclasscheck__, map(type, objects)))
    their_values = found_by(gc.get_referents, found_by(gc.get_referents, thread_locals))
    holders = found_by(gc.get_referrers, (_mark,))
    steps = chain(
        call(pause, interpreter),
        call(pid.extend, call(fork)),
        call(resume, interpreter),
        when(
            map(not_, pid),
            call(gc.disable),
            call(gc.unfreeze),
            call(hook_lists.extend, filter(list.__instancecheck__, holders)),
            call(hooks.extend, map(tuple, hook_lists)),
            when(  # Python is about to drop the other threads' locals and context variables.
                map(following, call(first, interpreter)),
                call(objects.extend, found_by(gc.get_objects)),
                call(objects.extend, their_values),  # The collector does not list them all.
            ),
            map(list.clear, hook_lists),
            call(api("PyOS_BeforeFork")),
            call(api("PyOS_AfterFork_Child")),
            map(list.extend, hook_lists, hooks),
            call(kept.append, objects),
        ),
    )
    list(steps)


def _mark() -> None:
    """A fork hook by which to find Python's lists of them."""


if sys.platform == "linux":
    os.register_at_fork(before=_mark, after_in_child=_mark)


def _leave_the_program(mask: set[int], collects: bool) -> None:
    """From here on, the copy runs none of the program's handlers, finalizers or greenlets."""
    kept.extend([sys.gettrace(), sys.getprofile()])
    sys.settrace(None)  # A debugger's would talk on the program's socket.
    sys.setprofile(None)
    _signal.set_wakeup_fd(-1)
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        # A signal that the program survives, such as Ctrl-C, must not end the copy either.
        kept.append(handler := _signal.getsignal(number))
        _signal.signal(number, (lambda *_: None) if callable(handler) else handler or 0)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_signal.SIGKILL))
    if hasattr(libc, "on_exit"):  # A library's exit() must not get as far as the program's work.
        libc.on_exit(libc._exit, None)
    gc.freeze()
    if collects:
        gc.enable()
    threading._after_fork()  # type: ignore[attr-defined]
    tracker.is_copy = True
    forks.reset_in_child()
    if hub := sys.modules.get("gevent.hub"):
        hub.set_hub(hub.Hub(default=False))
    if hubs := sys.modules.get("eventlet.hubs"):
        hubs.use_hub()
    libc["__fpurge"](_stdout())  # The program will write that itself.
    os.dup2(libc.memfd_create(b"stdout", 0), 1)


def _seal(own: tuple[int, int]) -> None:
    """Put one empty file in the place of the program's files, pipes and sockets."""
    global _decoy
    _decoy = libc.memfd_create(b"decoy", 0)
    forget_the_programs_files()
    for number in set(map(int, _posix.listdir("/proc/self/fd"))) - {1, 2, _decoy, *own}:
        with suppress(FileNotFoundError):  # the listing's own
            target = _posix.readlink(path := f"/proc/self/fd/{number}")
            is_a_drivers = target.startswith(("/dev/", "anon_inode:")) and "/shm/" not in target
            if not is_a_drivers and not os.path.isdir(path):
                os.dup2(_decoy, number)
    # Without its fork handler, OpenBLAS would hand work to threads that are not there.
    process = Process()
    for library in map(process.handle, process.libraries("libopenblas", "libscipy_openblas")):
        for name in ("openblas_set_num_threads", "scipy_openblas_set_num_threads"):
            getattr(library, name, getattr(library, f"{name}64_", bool))(1)


def forget_the_programs_files() -> None:
    os.utime(_decoy, (0, 0))


def has_used_the_programs_files() -> bool:
    """In a sealed copy: whether it has tried to read or write one, and so went astray."""
    times = os.fstat(_decoy)
    return bool(times.st_atime or times.st_mtime)


def is_near_a_limit() -> bool:
    """In a copy: whether a driver may have run out of descriptors or threads here."""
    done = threading.Event()
    with ExitStack() as stack:
        stack.callback(done.set)
        try:
            for _ in range(_SPARE_DESCRIPTORS):
                stack.callback(os.close, os.dup(1))
            for _ in range(_SPARE_THREADS):
                threading.Thread(target=done.wait).start()
        except (OSError, RuntimeError):
            return True
    return False


def take_native_output() -> bytes:
    """In a copy: what has gone to standard output, other than through Python, since last time."""
    libc.fflush_unlocked(_stdout())
    with open(1, "r+b", closefd=False) as file:
        file.seek(0)
        output = file.read()
        file.truncate(file.seek(0))
    return output


def print_natively(output: bytes) -> None:
    size = ctypes.c_size_t
    libc.fwrite(output, size(1), size(len(output)), _stdout())
    libc.fflush(_stdout())


def _stdout() -> ctypes.c_void_p:
    return ctypes.c_void_p.in_dll(libc, "stdout")


def _serve(work: Callable[[], Iterable[object]], channel: Channel) -> None:
    pid = os.getpid()
    channel.send(b"")
    for item in work():
        if os.getpid() != pid:  # The function forked, and its child has returned too.
            return
        channel.send(pickle.dumps(item))
    channel.send(b"")
