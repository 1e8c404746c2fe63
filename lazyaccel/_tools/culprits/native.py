"""Makes shared libraries out of Python functions, with which a trap catches a native call.

It takes no compiler and no file. A library needs no code of its own if its symbols are absolute and
hold the addresses of ctypes callbacks. Once it is loaded, the loader answers any `dlopen` of its
soname with it.
"""

import _imp
import ctypes
import ctypes.util
import itertools
import os
import re
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Kept = TypeVar("Kept")

#: No file's path can begin with this, so such a soname loads nothing in any other program.
NOWHERE = "/dev/null/lazyaccel-"

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_LITTLE_ENDIAN_64 = b"\x7fELF\x02\x01\x01"
_ET_DYN, _PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK, _READ_WRITE = 3, 1, 2, 0x6474E551, 6
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 4, 5, 6, 10, 11, 14
_GLOBAL_FUNCTION, _SHN_ABS = 0x12, 0xFFF1

_serials = itertools.count(1)
_sonames: dict[str, str] = {}  # by stem: {"libcuda": "libcuda.so.1"}
_fallbacks: dict[str, int] = {}  # by the prefix of a library's functions, such as "cu"
_supplied: set[str] = set()


def address_of(function: Callable[..., int], result: Any = ctypes.c_int) -> int:
    """A C entry point for `function`, valid for ever.

    Each argument arrives as one unsigned machine word, so of a C `int` only the low 32 bits count.
    """
    words = [ctypes.c_size_t] * function.__code__.co_argcount
    return ctypes.cast(kept(ctypes.CFUNCTYPE(result, *words)(function)), ctypes.c_void_p).value or 0


def kept(value: Kept) -> Kept:
    """Never free this, even as Python exits, since native code has its address."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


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
        # The loader knows a library by its path, and this descriptor's number will be reused. A
        # growing run of "./" makes each path a new one.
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


class Slot:
    """A variable through which a native library loads a profiler, and our library to name in it.

    We name it by a soname that no file can have, so a program that inherits the variable loads
    nothing. A path into /proc/self/fd would lead that program to some file of its own. The value
    never shows in `os.environ`, so Python code sees the variable as free.
    """

    def __init__(self, variable: str, symbols: Mapping[str, int]) -> None:
        self._variable, self._soname = variable, f"{NOWHERE}{variable.lower()}.so"
        load(self._soname, symbols)
        self._getenv = ctypes.PyDLL(None).getenv
        self._getenv.restype = ctypes.c_char_p

    def take(self) -> None:
        """Name the library there. Raises OSError if somebody else's tool has the slot."""
        if self._holder() not in ("", self._soname):
            raise OSError(f"{self._variable} is in use by another tool")
        os.putenv(self._variable, self._soname)

    def release(self) -> None:
        if self._holder() == self._soname:
            os.unsetenv(self._variable)

    def _holder(self) -> str:
        return os.fsdecode(self._getenv(self._variable.encode()) or b"")


def stand_in_for(stem: str, symbols: Mapping[str, int], prefix: str, fallback: int) -> None:
    """Stand in for `<stem>.so.1`, whether it is linked to, searched for or opened by its path.

    A module that links to a function that is not in `symbols`, and whose name begins with
    `prefix`, gets the one at `fallback`. It cannot be undone, so it is for a disposable child.
    """
    for soname in (f"{stem}.so.1", f"{stem}.so"):
        load(soname, symbols)
    if not _sonames:
        _redirect_loading()
    _sonames[stem] = f"{stem}.so.1"
    _fallbacks[prefix] = fallback


def _redirect_loading() -> None:
    create_module, search = _imp.create_dynamic, ctypes.util.find_library
    dlopen = ctypes._dlopen  # type: ignore[attr-defined]

    def open_library(path: Any, *mode: int) -> Any:
        stem = os.path.basename(os.fsdecode(path or "")).partition(".so")[0]
        return _linked(dlopen, _sonames.get(stem, path), *mode)

    ctypes._dlopen = open_library  # type: ignore[attr-defined]
    ctypes.util.find_library = lambda name: _sonames.get(f"lib{name}") or search(name)
    _imp.create_dynamic = lambda *spec: _linked(create_module, *spec)


def _linked(loader: Callable[..., Any], *arguments: Any) -> Any:
    """Load, supplying each function that the loader misses. A failed load has run no code."""
    while True:
        try:
            return loader(*arguments)
        except (ImportError, OSError) as error:
            missing = re.search(r"undefined symbol: (([a-z]+)[A-Z]\w*)", str(error))
            if not missing or missing[2] not in _fallbacks or missing[1] in _supplied:
                raise
        _supplied.add(missing[1])
        load(NOWHERE + missing[1], {missing[1]: _fallbacks[missing[2]]}, is_global=True)
