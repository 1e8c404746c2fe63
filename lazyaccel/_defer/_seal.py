"""Keeps a question's copy from what it shares with the program, and notices when that mattered."""

import ctypes
import os
import re
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from .._host.process import Process

_socket: Any = import_module("_socket")  # beneath `socket`, which gevent patches
libc: Any = sys.platform == "linux" and ctypes.CDLL(None, use_errno=True)

# What a vendor's management library may have opened: a device node, or ROCm's locks.
_A_DRIVERS = re.compile(r"/dev/(?!shm/(?!rocm_smi)|hugepages/|mqueue/|pts/|ptmx|tty|zero)")
_SHARED_AND_WRITABLE = re.compile(r"^(\w+)-(\w+) .w.s \S+ \S+ \S+ *(.*)", re.MULTILINE)
_SPARE_DESCRIPTORS, _SPARE_THREADS = 128, 8  # more than a driver needs to start
_MFD_CLOEXEC = _PROT_READ = 1

# The decoys: an empty file, and the two ends of a socket that has nothing to say.
_file = -1
_socket_ends: tuple[Any, ...] = ()


def memory_file() -> int:
    if (number := int(libc.memfd_create(b"lazyaccel", _MFD_CLOEXEC))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return number


def seal(own: int) -> None:
    _replace_descriptors(own)
    _forget_blas_threads()
    # A write to shared memory, such as SQLite's index of its log, now ends the copy with no dump.
    for number in (signal.SIGSEGV, signal.SIGABRT):
        libc.signal(number, libc._exit)
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    for first, last, path in _SHARED_AND_WRITABLE.findall(maps):
        if not _A_DRIVERS.match(path):
            start, size = int(first, 16), int(last, 16) - int(first, 16)
            libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), _PROT_READ)


def _forget_blas_threads() -> None:
    """OpenBLAS would hand them work, or wait for their end when the driver starts a helper."""
    process = Process()
    for library in map(process.handle, process.libraries("libopenblas", "libscipy_openblas")):
        for name in ("openblas_set_num_threads", "scipy_openblas_set_num_threads"):
            getattr(library, name, getattr(library, f"{name}64_", bool))(1)
        if hasattr(library, "blas_server_avail"):
            ctypes.c_int.in_dll(library, "blas_server_avail").value = 0  # type: ignore[arg-type]


def _replace_descriptors(own: int) -> None:
    global _file, _socket_ends
    os.utime(_file := memory_file(), (0, 0))
    near, far = _socket_ends = _socket.socketpair()
    for end in _socket_ends:
        end.setblocking(False)
    far.shutdown(_socket.SHUT_WR)
    ours = {1, 2, own, _file, near.fileno(), far.fileno()}
    for number in set(map(int, sys.modules["posix"].listdir("/proc/self/fd"))) - ours:
        with suppress(FileNotFoundError, PermissionError):  # the listing's own, or a closed folder
            target = os.readlink(path := f"/proc/self/fd/{number}")
            if os.path.isdir(path):  # Opened anew, it holds no lock.
                os.dup2(folder := os.open(path, os.O_RDONLY), number)
                os.close(folder)
            elif not _A_DRIVERS.match(target):
                os.dup2(near.fileno() if target.startswith("socket:") else _file, number)


def has_used_a_decoy() -> bool:
    """Whether the copy has tried to use a file or socket of the program's, and so went astray."""
    times = os.fstat(_file)
    with suppress(BlockingIOError):
        return bool(times.st_atime or times.st_mtime or _socket_ends[1].recv(1))
    return False


def is_near_a_limit() -> bool:
    """Whether a driver may have run out of descriptors or threads here."""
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
