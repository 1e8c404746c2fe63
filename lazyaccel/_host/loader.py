"""Asks the platform's dynamic loader what it has loaded, without loading anything."""

from __future__ import annotations

import ctypes
import os
import sys

if sys.platform == "win32":
    from ctypes import wintypes

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.GetModuleHandleW.restype = wintypes.HMODULE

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
    _handles: dict[str, ctypes.CDLL] = {}

    def already_loaded(path: str) -> ctypes.CDLL | None:
        if path not in _handles:
            try:
                _handles[path] = ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY)
            except OSError:
                return None
        return _handles[path]

    if sys.platform == "darwin":

        def loaded_paths() -> list[str]:
            system = ctypes.CDLL(None)
            system._dyld_get_image_name.restype = ctypes.c_char_p
            names = map(system._dyld_get_image_name, range(system._dyld_image_count()))
            return [os.fsdecode(name) for name in names if name]

    else:

        class _Image(ctypes.Structure):
            _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))

        _Visitor = ctypes.CFUNCTYPE(
            ctypes.c_int, ctypes.POINTER(_Image), ctypes.c_size_t, ctypes.c_void_p
        )

        def loaded_paths() -> list[str]:
            # Only for when /proc fails: this runs Python while holding the loader's lock.
            paths = []

            def visit(image: ctypes._Pointer[_Image], size: int, data: int) -> int:
                paths.append(os.fsdecode(image.contents.name or b""))
                return 0

            ctypes.CDLL(None).dl_iterate_phdr(_Visitor(visit), None)
            return paths
