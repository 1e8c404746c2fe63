"""The file whose bytes are locked to claim devices. Nothing is ever written to it.

A byte is held by two locks, because neither lasts through everything:

                           exec     closing descriptors    fork
    a POSIX record lock    lasts    ends                   is not inherited
    an anchor, on Linux    ends     lasts                  is inherited if asked for

An anchor is the lock of an open file description that only a memory mapping keeps open. Both kinds
end with their holder. A process sees its own anchors, but not its own record locks.
"""

import ctypes
import mmap
import os
import struct
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .._errors import LazyAccelError
from .._host.forks import after_fork, no_fork
from .._host.guest import swallow

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

FILE_VARIABLE = "LAZYACCEL_CLAIM_FILE"
# Every user may open these, and no cleaner removes them. Closing a file ends its record locks, so
# those go on the one that programs leave alone. Only the other can be mapped.
_USUAL_FILE, _USUAL_ANCHORS = "/dev/full", "/dev/zero"
_TURN, _TRIAL = 0, 1  # bytes that belong to no device
_LOWEST_DESCRIPTOR = 64  # A shell script would reuse a low one.
_LINUX_FLOCK, _BSD_FLOCK = "hhqqi0q", "qqihhi0q"  # struct flock


class ClaimFile:
    def __init__(self, path: str) -> None:
        self._path, self._file = path, -1
        self.anchored: set[int] = set()  # by this process
        after_fork(self.anchored.clear)

    def open(self, may_hold_locks: bool) -> None:
        """Open it unless it is open. A daemon closes descriptors, and then reuses their numbers."""
        try:
            if os.path.samestat(os.fstat(self._file), os.stat(self._path)):
                return
        except OSError as error:
            swallow(error, strict=True)
        with suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL))
            os.chmod(self._path, 0o666)
        self._file = first = os.open(self._path, os.O_RDWR)
        if sys.platform != "win32":
            try:
                _lock(self._file, _TRIAL)
                self.release(_TRIAL)
            except OSError:
                self._file = -1
                os.close(first)
                raise
            if not may_hold_locks and os.sysconf("SC_OPEN_MAX") > 2 * _LOWEST_DESCRIPTOR:
                self._file = fcntl.fcntl(first, fcntl.F_DUPFD, _LOWEST_DESCRIPTOR)
                os.close(first)
            os.set_inheritable(self._file, True)  # so that it lasts through exec

    def take(self, byte: int) -> bool:
        """Lock a byte, unless another process has it."""
        if byte in self.anchored:
            return True
        if not _lock(self._file, byte):
            return False
        if is_taken := self._has_anchor_apart(byte, 1):
            self.release(byte)
        return not is_taken

    def hold(self, wanted: set[int], *, for_forks: bool = False) -> None:
        """Lock bytes so that relatives can hold them too. On Windows only the first of them can."""
        for byte in wanted:
            _lock(self._file, byte, is_shared=True)
        if for_forks or not wanted <= self.anchored:
            path = _USUAL_ANCHORS if self._path == _USUAL_FILE else self._path
            try:
                self.anchored |= _anchor(path, wanted, for_forks)
            except OSError as error:  # The record locks must do.
                swallow(error, strict=True)
            for byte in wanted | self.anchored:  # Closing the anchor's descriptor may end them.
                _lock(self._file, byte, is_shared=True)

    def release(self, byte: int) -> None:
        _unlock(self._file, byte)

    def is_taken(self, start: int, length: int = 1) -> bool:
        return _is_locked(self._file, start, length) or self._has_anchor_apart(start, length)

    def _has_anchor_apart(self, start: int, length: int) -> bool:
        """Only the usual file has its anchors on another."""
        if self._path != _USUAL_FILE:
            return False
        try:
            with open(_USUAL_ANCHORS, "rb", buffering=0) as anchors:
                return _is_locked(anchors.fileno(), start, length)
        except OSError as error:
            swallow(error, strict=True)
            return False

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Windows can ask only by locking, which others would take for a claim. So it waits."""
        while sys.platform == "win32" and not _lock(self._file, _TURN):
            time.sleep(0.005)
        try:
            yield
        finally:
            if sys.platform == "win32":
                self.release(_TURN)


_files: dict[str, ClaimFile] = {}  # by path


def opened(*, may_hold_locks: bool) -> ClaimFile:
    """The first file that takes locks."""
    for path in _paths():
        if path not in _files:
            _files[path] = ClaimFile(path)
        try:
            _files[path].open(may_hold_locks)
            return _files[path]
        except OSError as error:  # gVisor's /dev/full takes no locks, for one.
            swallow(error, strict=True)
            failure = error
    raise LazyAccelError(
        f"cannot keep claims in {path!r}: {failure.strerror}. "
        f"Set {FILE_VARIABLE} to a file that every worker may write and lock."
    ) from failure


def _paths() -> Iterator[str]:
    if named := os.environ.get(FILE_VARIABLE):
        yield named
        return
    if sys.platform == "linux" and os.path.exists(_USUAL_FILE):
        yield _USUAL_FILE
    with suppress(FileNotFoundError):  # No folder can be written.
        tempfile.gettempdir()
    yield os.path.join(tempfile.tempdir or "/tmp", "lazyaccel-claims")


def _lock(file: int, start: int, length: int = 1, *, is_shared: bool = False) -> bool:
    try:
        if sys.platform == "win32":
            os.lseek(file, start, os.SEEK_SET)
            msvcrt.locking(file, msvcrt.LK_NBLCK, length)
        else:
            kind = fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX
            fcntl.lockf(file, kind | fcntl.LOCK_NB, length, start)
    except OSError as error:
        swallow(error)
        # Wine leaves errno as it was.
        if sys.platform == "win32" or isinstance(error, BlockingIOError | PermissionError):
            return False
        raise
    return True


def _unlock(file: int, start: int, length: int = 1) -> None:
    if sys.platform == "win32":
        os.lseek(file, start, os.SEEK_SET)
        msvcrt.locking(file, msvcrt.LK_UNLCK, length)
    else:
        fcntl.lockf(file, fcntl.LOCK_UN, length, start)


def _is_locked(file: int, start: int, length: int) -> bool:
    """Ask without locking, so that a process which is stopped as it waits is in nobody's way."""
    if sys.platform == "win32":
        if is_free := _lock(file, start, length):
            _unlock(file, start, length)
    elif sys.platform == "linux":
        asked = struct.pack(_LINUX_FLOCK, fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
        kind, *_ = struct.unpack(_LINUX_FLOCK, fcntl.fcntl(file, fcntl.F_GETLK, asked))
        is_free = kind == fcntl.F_UNLCK
    else:
        asked = struct.pack(_BSD_FLOCK, start, length, 0, fcntl.F_WRLCK, os.SEEK_SET, 0)
        *_, kind, _, _ = struct.unpack(_BSD_FLOCK, fcntl.fcntl(file, fcntl.F_GETLK, asked))
        is_free = kind == fcntl.F_UNLCK
    return not is_free


def _anchor(path: str, wanted: set[int], for_forks: bool) -> set[int]:
    """Return the bytes that it has anchored: all or none."""
    if sys.platform == "linux":
        # The mmap module would keep a descriptor, and refuses an empty file.
        libc, size, offset = ctypes.CDLL(None), ctypes.c_size_t(1), ctypes.c_long(0)
        libc.mmap.restype = ctypes.c_ssize_t
        with no_fork, open(path, "rb", buffering=0) as file:
            for byte in wanted:
                lock = struct.pack(_LINUX_FLOCK, fcntl.F_RDLCK, os.SEEK_SET, byte, 1, 0)
                fcntl.fcntl(file, fcntl.F_OFD_SETLK, lock)
            if (address := libc.mmap(None, size, 0, mmap.MAP_PRIVATE, file.fileno(), offset)) != -1:
                if not for_forks:
                    libc.madvise(ctypes.c_void_p(address), size, mmap.MADV_DONTFORK)
                return wanted
    return set()
