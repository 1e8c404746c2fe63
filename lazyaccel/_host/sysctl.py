"""Reads macOS's kernel settings. A setting that is missing, as all are elsewhere, is None."""

import ctypes
import sys


def text(name: str) -> str | None:
    return _read(name).rstrip(b"\0").decode(errors="replace") or None


def number(name: str) -> int | None:
    value = _read(name)
    return int.from_bytes(value, sys.byteorder) if value else None


def _read(name: str) -> bytes:
    function = None if sys.platform == "win32" else getattr(ctypes.CDLL(None), "sysctlbyname", None)
    buffer = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(buffer))
    if not function or function(name.encode(), buffer, ctypes.byref(size), None, ctypes.c_size_t()):
        return b""
    return buffer.raw[: size.value]
