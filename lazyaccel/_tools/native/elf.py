"""Makes a shared library out of Python functions, with no compiler and no file.

A library needs no machine code if its symbols are absolute and hold the addresses of ctypes
callbacks. Once it is loaded, the loader answers any `dlopen` of its soname with it.
"""

import ctypes
import itertools
import os
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any

#: A soname that starts so can never name a file, so in any other program it loads nothing.
NOWHERE = "/dev/null/lazyaccel-"

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_LITTLE_ENDIAN_64 = b"\x7fELF\x02\x01\x01"
_ET_DYN, _PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK, _READ_WRITE = 3, 1, 2, 0x6474E551, 6
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 4, 5, 6, 10, 11, 14
_GLOBAL_FUNCTION, _SHN_ABS = 0x12, 0xFFF1

_serials = itertools.count(1)


def address_of(function: Callable[..., int], result: Any = ctypes.c_int) -> int:
    """A C entry point for `function`, valid for ever.

    Each argument arrives as one unsigned machine word, so of a C `int` only the low 32 bits count.
    """
    words = [ctypes.c_size_t] * function.__code__.co_argcount
    callback = ctypes.CFUNCTYPE(result, *words)(function)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    return ctypes.cast(callback, ctypes.c_void_p).value or 0


def store(address: int, kind: Any, value: object) -> None:
    """Fill in a C function's output argument, unless the caller passed NULL."""
    if address:
        kind.from_address(address).value = value


def load(soname: str, symbols: Mapping[str, int], *, is_global: bool = False) -> None:
    """Load a library that exports these addresses. Raises OSError where that cannot work."""
    if sys.platform != "linux":
        raise OSError("catching a native call needs Linux")
    with open("/proc/self/exe", "rb") as python:
        image = _image(python.read(_HEADER.size), soname, symbols)
    with open(_memory_file(), "wb") as file:
        file.write(image)
        file.flush()
        # The loader remembers a library by its path, and the descriptor's number will be reused.
        path = f"/proc/{os.readlink('/proc/self')}/fd/{'./' * next(_serials)}{file.fileno()}"
        library = ctypes.CDLL(path, os.RTLD_NODELETE | (os.RTLD_GLOBAL if is_global else 0))
    name, address = next(iter(symbols.items()))
    if ctypes.cast(library[name], ctypes.c_void_p).value != address:
        raise OSError("catching a native call needs glibc 2.28 or later")


def _memory_file() -> int:
    # Not os.memfd_create: a Python that was built against an old glibc, as conda's is, lacks it.
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError("catching a native call needs glibc 2.28 or later")
    descriptor: int = create(b"lazyaccel", 1)  # MFD_CLOEXEC
    if descriptor < 0:
        raise OSError(f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
    return descriptor


def _image(model: bytes, soname: str, symbols: Mapping[str, int]) -> bytes:
    """A shared object for the same processor as the ELF header `model`."""
    if not model.startswith(_LITTLE_ENDIAN_64):
        raise OSError("catching a native call needs a 64-bit little-endian processor")
    identity, _, machine, _, _, _, _, flags, *_ = _HEADER.unpack(model)

    strings, table = bytearray(b"\0" + soname.encode() + b"\0"), bytearray(_SYMBOL.size)
    for name, address in symbols.items():
        table += _SYMBOL.pack(len(strings), _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
        strings += name.encode() + b"\0"
    hashes = _hash_table(list(symbols))

    dynamic_at, dynamic_size = _HEADER.size + 3 * _SEGMENT.size, 7 * 16
    table_at = dynamic_at + dynamic_size
    hashes_at = table_at + len(table)
    strings_at = hashes_at + len(hashes)
    size = strings_at + len(strings)
    dynamic = {
        _DT_SONAME: 1,
        _DT_SYMTAB: table_at,
        _DT_SYMENT: _SYMBOL.size,
        _DT_HASH: hashes_at,
        _DT_STRTAB: strings_at,
        _DT_STRSZ: len(strings),
        0: 0,  # the end
    }

    def segment(kind: int, start: int, length: int, alignment: int) -> bytes:
        return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, length, length, alignment)

    sizes = (_HEADER.size, _SEGMENT.size, 3, 0, 0, 0)
    return b"".join(
        [
            _HEADER.pack(identity, _ET_DYN, machine, 1, 0, _HEADER.size, 0, flags, *sizes),
            segment(_PT_LOAD, 0, size, 1 << 16),
            segment(_PT_DYNAMIC, dynamic_at, dynamic_size, 8),
            segment(_PT_GNU_STACK, 0, 0, 16),  # Without it, every stack would become executable.
            *(struct.pack("<QQ", *entry) for entry in dynamic.items()),
            table,
            hashes,
            strings,
        ]
    )


def _hash_table(names: list[str]) -> bytes:
    """The System V table. Every library that links to this one searches it for every symbol."""
    buckets, chains = [0] * (len(names) + 1), [0]
    for index, name in enumerate(names, 1):
        value = 0
        for byte in name.encode():
            value = (value << 4) + byte
            value = (value ^ (value >> 24 & 0xF0)) & 0x0FFFFFFF
        chains.append(buckets[value % len(buckets)])
        buckets[value % len(buckets)] = index
    words = [len(buckets), len(chains), *buckets, *chains]
    return struct.pack(f"<{len(words)}I", *words)
