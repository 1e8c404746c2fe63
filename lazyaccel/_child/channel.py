"""Framed messages over a pair of dedicated pipes. Both ends of a child use this."""

import io
import os
import struct
import sys
import time
from collections.abc import Callable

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


class ChannelError(Exception):
    """The other end broke the protocol."""


class Channel:
    """One end. It raises EOFError when the other has gone, and TimeoutError at a deadline.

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
                raise EOFError from error

    def _read(self, size: int, deadline: float | None) -> bytes:
        received = io.BytesIO(bytes(size))  # Joining chunks, or growing, can take twice the memory.
        while left := size - received.tell():
            self._wait(self._reader, deadline)
            if not received.write(read(self._reader, min(left, _CHUNK))):
                raise EOFError
        return received.getvalue()

    def _wait(self, descriptor: int, deadline: float | None) -> None:
        if descriptor < 0:
            raise EOFError
        if sys.platform == "win32" and deadline is None:
            return  # A blocking read is prompter than polling, and no fork can hold the pipe open.
        writing = descriptor == self._writer
        while True:
            left = _CHECK_PEER_EVERY if deadline is None else deadline - time.monotonic()
            if is_ready(descriptor, writing, max(0, min(left, _CHECK_PEER_EVERY))):
                return
            if not self._peer_is_alive() and not is_ready(descriptor, writing, 0):
                raise EOFError
            if left <= 0:
                raise TimeoutError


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
        except OSError:  # closed, which the read will report
            pass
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
