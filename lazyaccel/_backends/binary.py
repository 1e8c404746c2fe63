"""Reads the tables of an ELF or PE library, which may be a stranger's and may be damaged."""

import os
import struct
from io import RawIOBase

from .._host.guest import hints
from .._records import Record

_MOST_READS, _MOST_BYTES = 200_000, 256 << 20  # for one library: far more than any real one needs
LARGEST_READ = 8 << 20
_NO_BITS, _DYNAMIC = 8, 6  # SHT_NOBITS and SHT_DYNAMIC
_NEEDED, _SONAME = 1, 14  # DT_NEEDED and DT_SONAME


class DamagedError(ValueError):
    """A library's tables contradict themselves, or point outside it."""


class Tables(Record):
    """Each section's name and place in the file. Only an ELF library has the other fields."""

    sections: list[tuple[bytes, range]]
    needed: tuple[bytes, ...] = ()
    soname: bytes = b""

    def places(self, start: str) -> list[range]:
        return [place for name, place in self.sections if name.startswith(start.encode())]


class Binary:
    """An open library. Whatever it holds, reading it takes bounded time and memory."""

    def __init__(self, file: RawIOBase) -> None:
        self._file = file
        self.size = os.fstat(file.fileno()).st_size
        self._reads, self._bytes = _MOST_READS, _MOST_BYTES

    def read(self, offset: int, size: int) -> bytes:
        self._reads, self._bytes = self._reads - 1, self._bytes - size
        if offset + size > self.size or size > LARGEST_READ or min(self._reads, self._bytes) < 0:
            raise DamagedError
        self._file.seek(offset)
        data = self._file.read(size) or b""
        if len(data) < size:
            raise DamagedError
        return data

    def unpack(self, layout: str, offset: int) -> "tuple[hints.Any, ...]":
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    def tables(self) -> Tables:
        start = self.read(0, 6)
        if start == b"\x7fELF\x02\x01":  # No toolkit serves a 32-bit or big-endian host.
            return self._elf()
        return Tables(self._pe() if start.startswith(b"MZ") else [])

    def _elf(self) -> Tables:
        # Source: refspecs.linuxfoundation.org/elf/gabi4+/ch4.sheader.html
        start, count, names_at = self.unpack("<Q12xHH", 40)
        headers = list(struct.iter_unpack("<II16xQQI20x", self.read(start, 64 * count)))

        def text(section: int, offset: int) -> bytes:
            if section >= count or offset >= headers[section][3]:
                raise DamagedError
            _, _, at, size, _ = headers[section]
            return self.read(at + offset, min(size - offset, 64)).partition(b"\0")[0]

        if names_at >= count:
            raise DamagedError
        sections, needed, soname = [], [], b""
        for name, kind, at, size, link in headers:
            sections.append(
                (text(names_at, name), range(at, at if kind == _NO_BITS else at + size))
            )
            if kind == _DYNAMIC:
                for tag, value in struct.iter_unpack(
                    "<QQ", self.read(at, min(size // 16, 256) * 16)
                ):
                    if tag == _NEEDED:
                        needed.append(text(link, value))
                    elif tag == _SONAME:
                        soname = text(link, value)
        return Tables(sections, tuple(needed), soname)

    def _pe(self) -> list[tuple[bytes, range]]:
        # Source: learn.microsoft.com/windows/win32/debug/pe-format
        (start,) = self.unpack("<I", 60)
        signature, count, optional = self.unpack("<4s2xH12xH", start)
        if signature != b"PE\0\0":
            raise DamagedError
        table = self.read(start + 24 + optional, 40 * count)
        return [
            (name.rstrip(b"\0"), range(at, at + min(used, stored)))
            for name, used, stored, at in struct.iter_unpack("<8sI4xII16x", table)
        ]
