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
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from importlib import import_module
from itertools import chain, compress, starmap
from operator import not_
from pathlib import Path
from typing import Any, TypeVar

from .._child import describe_exit, timeout
from .._errors import LazyAccelError
from .._fork import openmp
from .._fork.tracker import tracker
from .._host import forks
from .._host.guest import debug, swallow
from . import _seal
from ._seal import libc

Item = TypeVar("Item")

#: macOS's system libraries do not survive a fork, and Windows has none.
CAN_COPY = sys.platform == "linux"
#: What a copy has put out of use. It is the program's, and so must never be finalized there.
kept: list[object] = []

# The built-in modules beneath `os` and `signal`, since gevent and eventlet patch those.
_posix: Any = sys.modules.get("posix")
_signal: Any = import_module("_signal")
_with_gil: Any = CAN_COPY and ctypes.PyDLL(None, use_errno=True)
_SYS_CLONE = {"x86_64": 56, "aarch64": 220, "ppc64le": 120}
_FUTEX_WAITS = (b"0x80", b"0x89", b"0x189", b"0x109")  # for a private lock, or for a thread's end
_PR_SET_PDEATHSIG, _PR_GET_TID_ADDRESS = 1, 40
_CLONE_CHILD_SETTID, _WALL = 0x1000000, 0x40000000
_EXIT_GRACE = 5.0  # seconds, since a driver takes a while to let go of its GPUs
_ATTEMPTS = 20


class CopyError(LazyAccelError):
    """The copy could not be made, died, hung, or has an answer that cannot be sent."""


def in_a_copy(work: Callable[[], Iterable[Item]], *, sealed: bool) -> list[Item]:
    """The items of `work()`, as far as a copy gets. Raises CopyError if it fails before the first.

    A sealed copy is for work without effects. It runs no native fork handlers either, cannot reach
    what the program has open, and starts over if it needs a lock that another thread held.
    """
    seconds = timeout()
    deadline = time.monotonic() + seconds
    for attempt in range(_ATTEMPTS):
        try:
            with closing(_Copy(sealed)) as copy:
                copy.start(work)
                is_stuck = copy.wait(deadline, patience=2**attempt)
                why = copy.ending or f"gave no answer in {seconds:g} s"
                messages = list(copy.messages())
        except OSError as error:
            swallow(error, strict=True)
            raise CopyError(f"the copy of this process could not be made: {error}") from None
        items = [item for message in messages for item in message or ()]
        if items or None in messages:
            return items
        if not is_stuck:
            raise CopyError(f"the copy of this process {why}")
    raise CopyError("the copy of this process needs a lock that another thread holds")


class _Copy:
    """It writes pickles to a file in memory: lists of items, and None when it has finished."""

    def __init__(self, sealed: bool) -> None:
        self.ending = ""  # in words, once it has ended
        self._sealed = sealed
        self._pid: list[int] = []  # filled by the fork itself, before any handler can raise
        # A question lets no other greenlet run, and neither does its package.
        self._sleep = _sleep_natively if sealed else time.sleep
        with ExitStack() as stack:
            while (number := _seal.memory_file()) <= 2:  # The program has closed a standard stream.
                stack.callback(os.close, number)
            self._file = number

    def start(self, work: Callable[[], Iterable[object]]) -> None:
        parent, collects = os.getpid(), gc.isenabled()
        tracker.look()
        openmp.release()
        for _ in range(100):  # A copy that is made while another thread holds this lock is lost.
            if _imp.lock_held():
                self._sleep(0.001)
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
                    if os.getppid() == parent:
                        self._serve(work)
                        code = 0
            finally:
                if self._pid == [0]:
                    libc._exit(code)  # coverage replaces os._exit with one that does exit work.
        if self._pid[0] < 0:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        debug(f"copy {self._pid[0]} has started")

    def _serve(self, work: Callable[[], Iterable[object]]) -> None:
        pid = os.getpid()

        def send(message: list[object] | None) -> None:
            if os.getpid() == pid:  # The function may have forked, and its child returned too.
                with open(self._file, "wb", closefd=False) as file:
                    pickle.dump(message, file)

        if self._sealed:
            _seal.seal(self._file)
        else:
            send([])  # It may have had effects from here on, and so cannot start over.
        for item in work():
            send([item])
        send(None)

    def messages(self) -> Iterator[Any]:
        self._kill()
        with open(self._file, "rb", closefd=False) as file:
            file.seek(0)
            with suppress(EOFError, pickle.UnpicklingError):  # The last may be cut short.
                while True:
                    yield pickle.load(file)

    def wait(self, deadline: float, patience: float = _EXIT_GRACE) -> bool:
        """Wait for its end, but return True if it seems to wait for a thread that it lacks.

        That is certain of a lone thread. Others must have been still for `patience` seconds.
        """
        began = changed = time.monotonic()
        last: list[bytes] = []
        while self._is_alive() and (now := time.monotonic()) < deadline:
            can_start_over = self._sealed or not os.fstat(self._file).st_size
            calls = _calls_if_blocked(self._pid[0]) if can_start_over else []
            if not calls or calls != last:
                last, changed = calls, now
            elif now - changed > (
                patience if calls[1:] else 0.1
            ):  # Its holder gets time to finish.
                return True
            self._sleep(min(max(0.001, (now - began) / 20), 0.05))
        return False

    def close(self) -> None:
        try:
            self._kill()
        finally:
            os.close(self._file)
        debug(f"copy {self._pid and self._pid[0]} {self.ending}")

    def _kill(self) -> None:
        if self._is_alive():
            with suppress(ProcessLookupError):  # It has ended, in a program that reaps every child.
                os.kill(self._pid[0], _signal.SIGKILL)
            self.wait(time.monotonic() + _EXIT_GRACE)
            self.ending = self.ending or "is stuck in a driver"

    def _is_alive(self) -> bool:
        if max(self._pid, default=0) <= 0 or self.ending:
            return False
        try:
            pid, status = _posix.waitpid(self._pid[0], _posix.WNOHANG | _WALL)
            self.ending = describe_exit(os.waitstatus_to_exitcode(status)) if pid else ""
        except ChildProcessError:
            self.ending = "ended, and the program collected its exit status"
        return not self.ending


def _sleep_natively(seconds: float) -> None:
    libc.usleep(int(seconds * 1e6))


def _calls_if_blocked(pid: int) -> list[bytes]:
    """Each thread's system call, if the first waits for a lock with no time limit and none runs."""
    try:
        # "202 0x7faa828a8060 0x189 0x0 0x0 ...": the call's number, then its arguments.
        # Decoding would import a codec, and importlib drops a signal handler's OSError.
        words = Path(f"/proc/{pid}/syscall").read_bytes().split()
        if len(words) < 5 or words[2] not in _FUTEX_WAITS or words[4] != b"0x0":
            return []
        calls = [(each / "syscall").read_bytes() for each in Path(f"/proc/{pid}/task").iterdir()]
    except OSError as error:
        swallow(error, strict=True)
        return []
    return [] if b"running\n" in calls else calls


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
        raise CopyError("this process cannot be copied: its C library has no _Fork")
    return _with_gil._Fork  # type: ignore[no-any-return]


def _fork(fork: Callable[[], int], pid: list[int]) -> None:
    """Append the result of `fork()` to `pid`, and make the interpreter in the copy fit for use.

    Until the copy has a new GIL, any bytecode may hand the old one to a thread that is not there.
    So the steps are lazy iterators over native functions, and one `list()` runs them all.
    """

    def call(function: Any, *arguments: object) -> Iterator[Any]:
        return starmap(function, [arguments])

    def api(name: str, count: int = 0) -> Any:
        return ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * count)((name, _with_gil))

    # A thread's state begins with pointers to its two neighbours in a list, and to its interpreter.
    state, interpreter = api("PyThreadState_Get")(), api("PyInterpreterState_Main")()
    links = 2 * ctypes.sizeof(ctypes.c_void_p)
    if ctypes.c_void_p.from_address(state + links).value != interpreter:
        raise CopyError("this process cannot be copied: only the main interpreter can fork")
    pause, resume = (
        api(name, 1) if hasattr(_with_gil, name) else bool
        for name in ("_PyEval_StopTheWorld", "_PyEval_StartTheWorld")  # where there is no GIL
    )
    hook_lists: list[list[object]] = []
    hooks: list[tuple[object, ...]] = []
    holders = chain.from_iterable(call(gc.get_referrers, _mark))
    in_the_copy = chain(
        call(gc.disable),
        call(kept.extend, [sys.gettrace(), sys.getprofile()]),
        call(sys.settrace, None),  # A debugger's would talk on the program's socket.
        call(sys.setprofile, None),
        call(gc.unfreeze),
        call(hook_lists.extend, filter(list.__instancecheck__, holders)),
        call(hooks.extend, map(tuple, hook_lists)),
        call(gc.freeze),
        # Python is about to finalize the other threads' locals and context variables. So their
        # states are cut off, by putting a new one at the list's head and blanking the links.
        map(api("memset", 3), call(api("PyThreadState_New", 1), interpreter), [0], [links]),
        call(api("memset", 3), state, 0, links),
        map(list.clear, hook_lists),
        call(api("PyOS_BeforeFork")),
        call(api("PyOS_AfterFork_Child")),
        map(list.extend, hook_lists, hooks),
    )
    steps = chain(
        call(pause, interpreter),
        call(pid.extend, call(fork)),
        call(resume, interpreter),
        chain.from_iterable(compress([in_the_copy], map(not_, pid))),
    )
    list(steps)


def _mark() -> None:
    """A fork hook by which to find Python's lists of them."""


if sys.platform == "linux":
    os.register_at_fork(before=_mark, after_in_child=_mark)


def _leave_the_program(mask: set[int], collects: bool) -> None:
    """From here on, the copy runs none of the program's handlers, finalizers or greenlets."""
    _signal.set_wakeup_fd(-1)
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        # A signal that the program survives, such as Ctrl-C, must not end the copy either.
        kept.append(handler := _signal.getsignal(number))
        _signal.signal(number, (lambda *_: None) if callable(handler) else handler or 0)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_signal.SIGKILL))
    if hasattr(libc, "on_exit"):  # A library's exit() must not get as far as the program's work.
        libc.on_exit(libc._exit, None)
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
    os.dup2(_seal.memory_file(), 1)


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
