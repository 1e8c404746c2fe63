"""Calls HIP, the only runtime that Windows has. Every call starts it."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from typing import Any

from ..._errors import InitError, LazyAccelError
from ..._host import files, packages
from . import _mask

_STEM, _FOLDER = ("amdhip64", "bin") if sys.platform == "win32" else ("libamdhip64.so", "lib")
_NO_DEVICE = 100
_NAME_SIZE = 256  # The name is the properties' first field, in every version.


def start() -> ctypes.CDLL:
    hip = _load()
    _check(hip.hipInit(0), "hipInit")
    return hip


def list_devices() -> list[dict[str, Any]]:
    return _gpus(start())


def answer() -> dict[str, Any]:
    """The GPUs under the present masks. It runs only in a disposable child."""
    try:
        hip = _load()
        gpus = _gpus(hip)
    except LazyAccelError as error:
        return {"error": str(error)}
    variable = _mask.hip_variable()
    return {"gpus": gpus, "mask": variable and os.environ[variable]}


def _load() -> ctypes.CDLL:
    """The copy that the framework would use: its wheels' own, or else the system's."""
    folders = [
        *(f"{folder}/lib" for folder in packages.folders("torch")),
        *(f"{folder}/{_FOLDER}" for folder in packages.folders("_rocm_sdk_core")),
        *(f"{os.environ[n]}/{_FOLDER}" for n in ("HIP_PATH", "ROCM_PATH") if n in os.environ),
        os.path.expandvars(r"%WINDIR%\System32") if sys.platform == "win32" else "/opt/rocm/lib",
    ]
    paths = [
        os.path.abspath(f"{folder}/{name}")
        for folder in folders
        for name in reversed(files.names_real(folder))  # the newest first
        if name.startswith(_STEM)
    ]
    failures = []
    for path in (*paths, _STEM):
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            failures.append(error)
    raise LazyAccelError(f"the HIP runtime cannot be loaded ({failures[0]})")


def _check(code: int, function: str) -> None:
    if code:
        raise InitError(f"{function} failed with error {code}")


def _gpus(hip: ctypes.CDLL) -> list[dict[str, Any]]:
    count = ctypes.c_int()
    if (code := hip.hipGetDeviceCount(ctypes.byref(count))) == _NO_DEVICE:
        return []
    _check(code, "hipGetDeviceCount")
    return [_describe(hip, index) for index in range(count.value)]


def _describe(hip: ctypes.CDLL, index: int) -> dict[str, Any]:
    properties, address, uuid = (ctypes.create_string_buffer(1 << 14) for _ in range(3))
    memory = ctypes.c_size_t()
    for function, *arguments in (
        ("hipGetDeviceProperties", properties, index),
        ("hipDeviceGetPCIBusId", address, len(address), index),
        ("hipDeviceGetUuid", uuid, index),
        ("hipDeviceTotalMem", ctypes.byref(memory), index),
    ):
        with suppress(AttributeError):  # A call that is missing or fails leaves its field empty.
            getattr(hip, function)(*arguments)
    # The layout of the other fields differs between versions, and only gcnArchName looks so.
    arch = re.search(rb"gfx[0-9a-f]+", properties.raw[_NAME_SIZE:])
    digits = re.fullmatch(rb"[0-9a-f]{16}", uuid.value)
    return {
        "name": properties.value.decode(errors="replace") or None,
        "uuid": digits and f"GPU-{digits[0].decode()}",
        "pci_address": address.value.decode(errors="replace").lower() or None,
        "arch": arch and arch[0].decode(),
        "memory": memory.value or None,
    }
