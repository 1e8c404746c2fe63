"""Asks the system through ctypes: loaded libraries, C's variables, and macOS's kernel settings.

It loads no library. A setting that is missing, as all are off macOS, is None.
"""

import ctypes
import errno
import os
import sys

from .guest import swallow

if sys.platform == "win32":
    from ctypes import wintypes

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.GetModuleHandleW.restype = wintypes.HMODULE
    _getenv = ctypes.PyDLL("ucrtbase").getenv

    def already_loaded(path: str) -> ctypes.CDLL | None:
        handle = _kernel.GetModuleHandleW(path)
        return ctypes.CDLL(path, handle=handle) if handle else None

    def loaded_paths() -> list[str]:
        this_process = wintypes.HANDLE(-1)
        modules = (wintypes.HMODULE * 8192)()
        size = wintypes.DWORD()
        if not _kernel.K32EnumProcessModules(
            this_process, modules, ctypes.sizeof(modules), ctypes.byref(size)
        ):
            raise ctypes.WinError(ctypes.get_last_error())
        path = ctypes.create_unicode_buffer(32768)
        return [
            path.value
            for module in modules[: size.value // ctypes.sizeof(wintypes.HMODULE)]
            if _kernel.GetModuleFileNameW(wintypes.HMODULE(module), path, len(path))
        ]

else:
    _getenv = ctypes.PyDLL(None).getenv  # With the GIL held, no `os.putenv` runs meanwhile.
    _handles: dict[str, ctypes.CDLL] = {}

    def already_loaded(path: str) -> ctypes.CDLL | None:
        if path not in _handles:
            try:
                _handles[path] = ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY)
            except OSError as error:
                swallow(error)
                return None
        return _handles[path]

    if sys.platform == "darwin":

        def loaded_paths() -> list[str]:
            system = ctypes.CDLL(None)
            system._dyld_get_image_name.restype = ctypes.c_char_p
            names = map(system._dyld_get_image_name, range(system._dyld_image_count()))
            return [os.fsdecode(name) for name in names if name]

    else:
        _RTLD_DI_LINKMAP = 2

        class _LinkMap(ctypes.Structure):
            _fields_ = (
                ("address", ctypes.c_void_p),
                ("name", ctypes.c_char_p),
                ("dynamic", ctypes.c_void_p),
                ("next", ctypes.c_void_p),
            )

        def loaded_paths() -> list[str]:
            # Not dl_iterate_phdr: its callback would wait for the GIL while holding the loader's
            # lock, and deadlock with any thread that imports an extension.
            program, first, paths = ctypes.CDLL(None), ctypes.c_void_p(), []
            handle = ctypes.c_void_p(program._handle)
            if program.dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(first)):
                raise OSError(errno.ENOSYS, "the loader does not list its libraries")
            address = first.value
            while address:
                entry = _LinkMap.from_address(address)
                paths.append(os.fsdecode(entry.name or b""))
                address = entry.next
            return paths


_getenv.restype = ctypes.c_char_p


def native_variable(name: str) -> bytes | None:
    value: bytes | None = _getenv(os.fsencode(name))
    return value


def sysctl_text(name: str) -> str | None:
    return _sysctl(name).rstrip(b"\0").decode(errors="replace") or None


def sysctl_number(name: str) -> int | None:
    value = _sysctl(name)
    return int.from_bytes(value, sys.byteorder) if value else None


def _sysctl(name: str) -> bytes:
    function = None if sys.platform == "win32" else getattr(ctypes.CDLL(None), "sysctlbyname", None)
    buffer = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(buffer))
    if not function or function(name.encode(), buffer, ctypes.byref(size), None, ctypes.c_size_t()):
        return b""
    return buffer.raw[: size.value]
