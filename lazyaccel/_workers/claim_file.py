"""The file whose bytes are locked to claim devices. Nothing is ever written to it.

These are POSIX record locks, because they last through exec, do not pass to a child, and end with
their holder. Closing any descriptor of the file ends them all, and a process cannot see its own.
"""

import os
import struct
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .._errors import LazyAccelError
from .._host import swallow

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

FILE_VARIABLE = "LAZYACCEL_CLAIM_FILE"
# Every user may open it and no cleaner removes it. Unlike /dev/null, programs leave it alone.
_USUAL_FILE = "/dev/full"
_TURN, _TRIAL = 0, 1  # bytes that belong to no device
_LOWEST_DESCRIPTOR = 64  # A shell script would reuse a low one.

_opened: dict[str, int] = {}  # by path


def descriptor(*, may_hold_locks: bool) -> int:
    """Open the first file that takes locks, unless it is open already."""
    for path in _paths():
        try:
            if not _is_open(path):
                _opened[path] = _open(path, may_hold_locks)
            return _opened[path]
        except OSError as error:  # gVisor's /dev/full takes no locks, for one.
            swallow(error)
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


def _is_open(path: str) -> bool:
    """A daemon closes descriptors that it did not open, and then reuses their numbers."""
    try:
        return path in _opened and os.path.samestat(os.fstat(_opened[path]), os.stat(path))
    except OSError as error:
        swallow(error)
        return False


def _open(path: str, may_hold_locks: bool) -> int:
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        os.chmod(path, 0o666)
    file = os.open(path, os.O_RDWR)
    if sys.platform != "win32":
        try:
            take(file, _TRIAL)
            release(file, _TRIAL)
        except OSError:
            os.close(file)
            raise
        if not may_hold_locks and os.sysconf("SC_OPEN_MAX") > 2 * _LOWEST_DESCRIPTOR:
            low, file = file, fcntl.fcntl(file, fcntl.F_DUPFD, _LOWEST_DESCRIPTOR)
            os.close(low)
        os.set_inheritable(file, True)  # so that it lasts through exec
    return file


def release_all() -> None:
    for path in filter(_is_open, list(_opened)):
        os.close(_opened.pop(path))


def take(file: int, start: int, length: int = 1) -> bool:
    """Lock bytes, unless another process has any of them."""
    try:
        if sys.platform == "win32":
            os.lseek(file, start, os.SEEK_SET)
            msvcrt.locking(file, msvcrt.LK_NBLCK, length)
        else:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
    except OSError as error:
        swallow(error)
        # Wine leaves errno as it was.
        if sys.platform == "win32" or isinstance(error, BlockingIOError | PermissionError):
            return False
        raise
    return True


def hold(file: int, byte: int) -> None:
    """Lock a byte so that relatives can hold it too. On Windows only the first of them does."""
    if sys.platform == "win32":
        take(file, byte)
    else:
        fcntl.lockf(file, fcntl.LOCK_SH, 1, byte)


def release(file: int, start: int, length: int = 1) -> None:
    if sys.platform == "win32":
        os.lseek(file, start, os.SEEK_SET)
        msvcrt.locking(file, msvcrt.LK_UNLCK, length)
    else:
        fcntl.lockf(file, fcntl.LOCK_UN, length, start)


def is_taken(file: int, start: int, length: int = 1) -> bool:
    """Ask without locking, so that a process which is stopped as it waits is in nobody's way."""
    if sys.platform == "win32":
        if is_free := take(file, start, length):
            release(file, start, length)
    elif sys.platform == "linux":  # struct flock
        asked = struct.pack("hhqqi0q", fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
        kind, *_ = struct.unpack("hhqqi0q", fcntl.fcntl(file, fcntl.F_GETLK, asked))
        is_free = kind == fcntl.F_UNLCK
    else:
        asked = struct.pack("qqihhi0q", start, length, 0, fcntl.F_WRLCK, os.SEEK_SET, 0)
        *_, kind, _, _ = struct.unpack("qqihhi0q", fcntl.fcntl(file, fcntl.F_GETLK, asked))
        is_free = kind == fcntl.F_UNLCK
    return not is_free


@contextmanager
def turn(file: int) -> Iterator[None]:
    """Windows can ask only by locking, which others would take for a claim. So it takes turns."""
    while sys.platform == "win32" and not take(file, _TURN):
        time.sleep(0.005)
    try:
        yield
    finally:
        if sys.platform == "win32":
            release(file, _TURN)
