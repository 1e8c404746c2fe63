"""A child's end of things: the channel that it talks over, and what runs first in it.

The parent uses the same `Channel`. The rest of the parent's end is in `_child`.
"""

from __future__ import annotations

import io
import json
import os
import signal
import struct
import sys
import time
import warnings
from collections.abc import Callable
from importlib import import_module

from ._host.forks import after_fork
from ._host.guest import swallow

TYPE_CHECKING = False
if TYPE_CHECKING:  # Importing typing would slow every question to a child.
    from typing import Any

if sys.platform == "win32":
    import _winapi
    import msvcrt
    from os import read, write
else:
    import fcntl
    import select
    from posix import read, write  # eventlet replaces os's with ones that wait without a bound.

_MAGIC = b"LZA1"
_HEADER = struct.Struct("!4sQ")  # the magic, then the payload's length
_CHUNK = 1 << 20
_CHECK_PEER_EVERY = 0.1  # seconds
#: Set by the parent, and removed once the child has turned out to be a Python that obeys it.
STARTING_VARIABLE = "_LAZYACCEL_CHILD_STARTING"


class ChannelError(Exception):
    """The other end broke the protocol."""


class Closed(EOFError):
    """The other end has gone."""


class Overdue(TimeoutError):
    """Our own deadline has passed. A plain TimeoutError is the host's time limit."""


class Channel:
    """One end. It raises Closed when the other has gone, and Overdue at a deadline.

    A deadline is a `time.monotonic()` value. After any error the channel is of no more use.
    `peer_is_alive` ends a wait even when some third process keeps the dead peer's pipe open.
    """

    def __init__(
        self, reader: int, writer: int, peer_is_alive: Callable[[], bool] = lambda: True
    ) -> None:
        self._reader, self._writer, self._peer_is_alive = reader, writer, peer_is_alive
        if sys.platform != "win32":
            os.set_blocking(writer, False)

    def send(self, payload: bytes, deadline: float | None = None) -> None:
        """Send one message. On Windows the deadline holds only up to a full pipe, 1 MiB."""
        # A small message takes one write, and a large one is not copied.
        self._write(_HEADER.pack(_MAGIC, len(payload)) + payload[:_CHUNK], deadline)
        self._write(memoryview(payload)[_CHUNK:], deadline)

    def receive(self, limit: int, deadline: float | None = None) -> bytes:
        """Receive one message of at most `limit` bytes."""
        magic, size = _HEADER.unpack(self._read(_HEADER.size, deadline))
        if magic != _MAGIC:
            raise ChannelError("sent something that is not a message")
        if size > limit:
            raise ChannelError(f"sent a message of {size} bytes, over the limit of {limit}")
        return self._read(size, deadline)

    def close(self) -> None:
        descriptors = (self._reader, self._writer)
        self._reader = self._writer = -1
        for descriptor in descriptors:
            if descriptor >= 0:
                os.close(descriptor)

    def _write(self, data: bytes | memoryview, deadline: float | None) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[write(self._writer, rest[:_CHUNK]) :]
            except BlockingIOError:
                self._wait(self._writer, deadline)
            except OSError as error:  # EPIPE, which Windows spells EINVAL
                swallow(error, strict=True)
                raise Closed from error

    def _read(self, size: int, deadline: float | None) -> bytes:
        received = io.BytesIO(bytes(size))  # Joining chunks, or growing, can take twice the memory.
        while left := size - received.tell():
            self._wait(self._reader, deadline)
            if not received.write(read(self._reader, min(left, _CHUNK))):
                raise Closed
        return received.getvalue()

    def _wait(self, descriptor: int, deadline: float | None) -> None:
        if descriptor < 0:
            raise Closed
        if sys.platform == "win32" and deadline is None:
            return  # A blocking read is prompter than polling, and no fork can hold the pipe open.
        writing = descriptor == self._writer
        while True:
            left = _CHECK_PEER_EVERY if deadline is None else deadline - time.monotonic()
            if is_ready(descriptor, writing, max(0, min(left, _CHECK_PEER_EVERY))):
                return
            if not self._peer_is_alive() and not is_ready(descriptor, writing, 0):
                raise Closed
            if left <= 0:
                raise Overdue


if sys.platform == "win32":

    def pipe() -> tuple[int, int]:
        """A private pipe's reading and writing descriptors, never 0, 1 or 2."""
        reader, writer = _winapi.CreatePipe(None, _CHUNK)
        return adopt(reader), adopt(writer)

    def adopt(inherited: int) -> int:
        """A private descriptor for a pipe end that the parent passed down."""
        os.set_handle_inheritable(inherited, False)
        return _above_standard(msvcrt.open_osfhandle(inherited, os.O_NOINHERIT))

    def _above_standard(descriptor: int) -> int:
        if descriptor > 2:
            return descriptor
        try:  # A standard stream is closed, and what is printed must not land in the pipe.
            return _above_standard(os.dup(descriptor))
        finally:
            os.close(descriptor)

    def is_ready(descriptor: int, writing: bool, seconds: float) -> bool:
        # Anonymous pipes cannot be waited on.
        end = time.monotonic() + seconds
        try:
            while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor), 0)[0]:
                if time.monotonic() >= end:
                    return False
                time.sleep(0.002)
        except OSError as error:  # It is closed, which the read will report.
            swallow(error, strict=True)
        return True

else:

    def pipe() -> tuple[int, int]:
        """A private pipe's reading and writing descriptors, never 0, 1 or 2."""
        ends = list(os.pipe())
        try:
            for position, end in enumerate(ends):
                if end <= 2:  # A standard stream is closed, and the child's will replace this.
                    ends[position] = fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3)
                    os.close(end)
        except OSError:
            for end in ends:
                os.close(end)
            raise
        return ends[0], ends[1]

    def adopt(inherited: int) -> int:
        """A private descriptor for a pipe end that the parent passed down."""
        os.set_inheritable(inherited, False)
        return inherited

    def is_ready(descriptor: int, writing: bool, seconds: float) -> bool:
        if not hasattr(select, "poll"):  # eventlet removes it, and brings a select() of its own.
            watched = ([], [descriptor]) if writing else ([descriptor], [])
            return any(select.select(*watched, [], seconds))
        waiter = select.poll()  # The system's select() fails on descriptors past 1023.
        waiter.register(descriptor, select.POLLOUT if writing else select.POLLIN)
        return bool(waiter.poll(seconds * 1000))


def main() -> None:
    """Call the target that the command line names, with a channel to the parent."""
    os.environ.pop(STARTING_VARIABLE, None)
    target, arguments, *ends = sys.argv[1:]
    del sys.argv[1:]
    reader, writer, lifeline = (adopt(int(end)) for end in ends)
    _die_with_parent(lifeline)
    channel = Channel(reader, writer)
    if sys.platform != "win32":
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # "Ignored" survives exec, and breaks wait().
    after_fork(channel.close)  # A fork that returns into the target must not answer in its place.
    _resolve(target)(channel, *json.loads(arguments))


def answer(channel: Channel, target: str, *arguments: object) -> None:
    """Send back what a function returns or raises. It is the child's half of `_child.call`."""
    warnings.simplefilter("ignore")  # The parent's "-W error" is not meant for a binding.
    try:
        message = json.dumps({"value": _resolve(target)(*arguments)})
    except Exception as error:
        message = json.dumps({"failure": f"raised {type(error).__name__}: {error}"})
    channel.send(message.encode())


def _resolve(target: str) -> Any:
    """Import "module:function"."""
    module, _, function = target.partition(":")
    return getattr(import_module(module), function)


def _die_with_parent(lifeline: int) -> None:
    """End when the lifeline closes. The parent holds its other end, and never writes."""
    doomed = os.getpid()
    if sys.platform != "win32" and os.getpgid(0) == os.getsid(0) == doomed:
        doomed = -doomed  # The whole group is its own.
    if _have_kernel_watch(lifeline, doomed):
        return
    import threading

    def exit_on_close() -> None:
        os.read(lifeline, 1)
        if sys.platform == "win32":
            # os._exit() unloads libraries there, and can wait for a thread that it has ended.
            os.kill(doomed, signal.SIGTERM)
        else:
            os.kill(doomed, signal.SIGKILL)

    threading.Thread(target=exit_on_close, daemon=True).start()


def _have_kernel_watch(lifeline: int, doomed: int) -> bool:
    """Ask Linux to do the killing itself, which takes neither a thread nor the GIL."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, doomed)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    except OSError:  # an emulated kernel
        return False
    if is_ready(lifeline, False, 0):  # It had closed already.
        os._exit(1)
    return True
