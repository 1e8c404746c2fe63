"""Lets a native library call a trap, without ever deadlocking over the GIL.

A ctypes callback waits for the GIL, and its bytecode may give the GIL up. Both hang if the GIL's
holder then waits for the caller: it may have joined that thread, or want a lock that the driver
holds while it calls us. So machine code first looks at who is calling:

    a thread with no Python code  ->  the main thread reports it afterwards
    the only Python thread        ->  the callback
    one that holds the GIL        ->  notes its stack without bytecode, to be reported afterwards
    one that does not             ->  waits a limited time, while a helper thread reports its stack
"""

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Callable
from ctypes import c_void_p, py_object
from functools import partial
from itertools import accumulate, chain, repeat, takewhile, tee
from operator import attrgetter
from traceback import StackSummary, walk_stack
from types import FrameType
from typing import Any

from ..._fork import stacks
from .native import address_of, kept

Tell = Callable[[StackSummary], object]
_Places = list[tuple[FrameType, int]]

# The machine code of `_step`. The seven words that it uses are stored after it.
_CODE = {
    "x86_64": "57 56 52 51 4150"  # save five arguments
    "488b3d42000000 488b3f 488b3540000000 488b1541000000 ff1523000000"  # function(*first, b, c)
    "488b0d3c000000 488901"  # store the result
    "85c0 488b0538000000 480f440538000000"  # choose by its low 32 bits
    "4158 59 5a 5e 5f ffe0",  # restore the arguments, and jump
    "aarch64": "e007bda9 e20f01a9 e47b02a9"  # the same, line for line
    "20020058 000040f9 21020058 42020058 70010058 00023fd6"
    "21020058 200000f9"
    "30020058 40000035 30020058"
    "e47b42a9 e20f41a9 e007c3a8 00021fd6",
}
_PATIENCE = 2_000_000  # microseconds

_notes: list[tuple[Tell, dict[str, _Places]]] = []


def for_python(entry: int, tell: Tell, otherwise: Any = None) -> int:
    """A C entry point that leads a Python thread to `entry`, for a call that holds no lock.

    Any other thread goes to `otherwise`, by default a function that returns non-zero, and `tell`
    gets an empty stack.
    """
    later = _pending(lambda: tell(StackSummary()), otherwise)
    return _step(ctypes.pythonapi.PyGILState_GetThisThreadState, then=entry, otherwise=later)


def for_any_thread(entry: int, tell: Tell) -> int:
    """Like `for_python`, but it turns another thread away only if the GIL stays taken."""
    probe = _with_helper(lambda: None, c_void_p(), entry, for_python(entry, tell))
    return _step(ctypes.pythonapi.PyGILState_GetThisThreadState, then=entry, otherwise=probe)


def under_a_lock(entry: int, tell: Tell) -> int:
    """A C entry point that leads to `entry` only if there is no other Python thread.

    If there is, it returns non-zero, and `tell` gets the caller's stack.
    """
    python, newest = ctypes.pythonapi, c_void_p()
    interpreter = ctypes.PYFUNCTYPE(c_void_p)(("PyInterpreterState_Main", python))()
    in_company = _step(python.PyGILState_Check, then=_noting(tell), otherwise=_asking(tell))
    counted = _step(python.PyThreadState_Next, newest, then=in_company, otherwise=entry)
    first = _step(python.PyInterpreterState_ThreadHead, interpreter, into=newest, then=counted)
    return for_python(first, tell)


def catch_up() -> None:
    """Report the calls that were only noted. The main thread does so as soon as it runs."""
    for tell, noted in _notes:
        if noted and (places := noted.pop("stack", None)):  # Only one thread gets it.
            tell(stacks.summarize(places))


def _noting(tell: Tell) -> int:
    """For a caller that must keep the GIL, and so run neither bytecode nor an audit hook.

    The note is made by lazy iterators over built-in functions. Only the first call is noted.
    """
    python, state, frame = ctypes.pythonapi, c_void_p(), c_void_p()
    innermost = map(attrgetter("value"), [py_object.from_buffer(frame)])
    frames, same = tee(takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr)))
    places = zip(frames, map(attrgetter("f_lineno"), same), strict=True)
    noted: dict[str, _Places] = {}
    once = map(list.pop, [[places]])  # Otherwise the iterators would keep the frames alive.
    note: object = kept(partial(list, map(noted.__setitem__, ["stack"], map(list, once))))

    end = _step(python.PyGILState_Release, state, then=_pending(catch_up))
    noting = _step(python.PyObject_CallNoArgs, id(note), then=end)
    looking = _step(python.PyEval_GetFrame, into=frame, then=noting, otherwise=end)
    _notes.append((tell, noted))
    # Once there has been a subinterpreter, every thread is said to hold the GIL.
    return _step(python.PyGILState_Ensure, into=state, then=looking)


def _asking(tell: Tell) -> int:
    """For a caller that must not wait long for the GIL. If it gives up, its line is not known."""
    waiter = c_void_p()

    def look() -> None:
        frame = sys._current_frames().get(thread := waiter.value or 0)
        places = [*walk_stack(frame)] if frame else []
        if frame and waiter.value == thread:  # The result of its wait overwrites this.
            tell(stacks.summarize(places))

    waiting = _with_helper(look, waiter)
    return _step(ctypes.pythonapi.PyThread_get_thread_ident, into=waiter, then=waiting)


def _with_helper(
    work: Callable[[], None], result: c_void_p, then: Any = None, if_late: Any = None
) -> int:
    """Has a new thread do `work`, and waits a limited time for it."""
    python = ctypes.pythonapi
    done = c_void_p(ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", python))())
    python.PyThread_acquire_lock(done, 0)

    def helper() -> int:
        work()
        python.PyThread_acquire_lock(done, 0)  # It is open if an earlier caller gave up.
        python.PyThread_release_lock(done)
        return 0

    timed = python.PyThread_acquire_lock_timed
    wait = _step(timed, done, _PATIENCE, into=result, then=then, otherwise=if_late)
    return _step(python.PyThread_start_new_thread, address_of(helper), then=wait)


def _pending(function: Callable[[], object], then: Any = None) -> int:
    def call() -> int:
        function()
        return 0

    return _step(ctypes.pythonapi.Py_AddPendingCall, address_of(call), then=then)


def _step(
    function: Any,
    first: int | c_void_p = 0,
    second: int = 0,
    *,
    into: c_void_p | None = None,
    then: Any = None,
    otherwise: Any = None,
) -> int:
    """A C entry point that does `into = function(first, second, 0)`. `first` may be a variable.

    It hands its own arguments on to `then`, by default a function that returns non-zero; or to
    `otherwise`, if there is one and the result is 0.
    """
    if sys.platform != "linux" or os.uname().machine not in _CODE:
        raise OSError("catching a native call needs Linux on x86-64 or ARM64")
    libc = ctypes.CDLL(None, use_errno=True)
    then = then or libc.getpagesize
    source = ctypes.addressof(kept(c_void_p(first) if isinstance(first, int) else first))
    result = ctypes.addressof(kept(c_void_p() if into is None else into))
    words = function, source, second, 0, result, then, otherwise or then
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    page.write(bytes.fromhex(_CODE[os.uname().machine]))
    page.write(struct.pack("<7Q", *(ctypes.cast(each, c_void_p).value or 0 for each in words)))
    start = kept(ctypes.c_char.from_buffer(page))
    if libc.mprotect(ctypes.byref(start), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(f"mprotect failed: {os.strerror(ctypes.get_errno())}")
    return ctypes.addressof(start)
