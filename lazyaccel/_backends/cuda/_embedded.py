"""Reads text that is embedded in a library, without reading all of the library."""

import mmap

_LENGTH_LIMIT = 4096


def text_from(path: str, start: bytes) -> str | None:
    """The last NUL-terminated text in a real file that begins with `start`, or None."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            offset = data.rfind(start)
            text = data[offset : offset + _LENGTH_LIMIT] if offset >= 0 else b""
    except (OSError, ValueError):
        return None
    return text.partition(b"\0")[0].decode(errors="replace") or None
