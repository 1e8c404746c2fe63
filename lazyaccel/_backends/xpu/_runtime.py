"""Starts Level Zero through its loader: for `init()`, or in a disposable child."""

import ctypes
import sys
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import Any

from ..._errors import InitError, LazyAccelError
from ..._host.guest import swallow
from ..._records import Record

LOADER = "ze_loader.dll" if sys.platform == "win32" else "libze_loader.so.1"
_GPU_ONLY, _GPU, _INTEGRATED = 1, 1, 1
_UNINITIALIZED = 0x78000001
# The first field of each structure says which one it is.
_DEVICE_PROPERTIES, _PCI_PROPERTIES = 0x3, 0x10008
HEADER = (("stype", c_uint32), ("next", c_void_p))


class _Properties(ctypes.Structure):
    _fields_ = (
        *HEADER,
        *((name, c_uint32) for name in ("type", "vendor", "model", "flags")),
        ("unread", c_uint64 * 10),
        ("name", ctypes.c_char * 256),
    )


class _Pci(ctypes.Structure):
    _fields_ = (
        *HEADER,
        *((name, c_uint32) for name in ("domain", "bus", "slot", "function")),
        ("unread", c_uint64 * 2),
    )


class Gpu(Record):
    driver: int
    handle: int
    name: str | None
    model: int
    is_discrete: bool


def start() -> ctypes.CDLL:
    """Call zeInit for GPUs alone. It creates no context."""
    loader = _load()
    check(loader, "zeInit", _GPU_ONLY)
    return loader


def _load() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(LOADER)
    except OSError as error:
        swallow(error)
        source = "Intel's graphics driver" if sys.platform == "win32" else "libze1, on Debian,"
        raise LazyAccelError(
            f"the Level Zero loader, which {source} brings, cannot be loaded ({error})"
        ) from error


def answer() -> dict[str, Any]:
    """Every GPU, whether or not PyTorch would list it. It runs only in a disposable child."""
    try:
        loader = _load()
        gpus = [] if loader.zeInit(_GPU_ONLY) == _UNINITIALIZED else every_gpu(loader)
    except LazyAccelError as error:
        return {"error": str(error)}
    return {
        "gpus": [
            {
                "name": gpu.name,
                "pci_address": pci_address(loader, gpu.handle),
                "model": gpu.model,
                "is_discrete": gpu.is_discrete,
            }
            for gpu in gpus
        ]
    }


def every_gpu(loader: ctypes.CDLL) -> list[Gpu]:
    gpus = []
    for driver in _handles(loader, "zeDriverGet"):
        for device in _handles(loader, "zeDeviceGet", c_void_p(driver)):
            found = _Properties(_DEVICE_PROPERTIES)
            check(loader, "zeDeviceGetProperties", c_void_p(device), byref(found))
            if found.type == _GPU:
                name = found.name.decode(errors="replace") or None
                gpus.append(Gpu(driver, device, name, found.model, not found.flags & _INTEGRATED))
    return gpus


def _handles(loader: ctypes.CDLL, function: str, *owner: c_void_p) -> list[int]:
    count = c_uint32()
    check(loader, function, *owner, byref(count), None)
    handles = (c_void_p * count.value)()
    if count.value:
        check(loader, function, *owner, byref(count), handles)
    return list(filter(None, handles[: count.value]))


def pci_address(loader: ctypes.CDLL, device: int) -> str | None:
    found = _Pci(_PCI_PROPERTIES)
    function = getattr(loader, "zeDevicePciGetPropertiesExt", None)
    if function is None or function(c_void_p(device), byref(found)):
        return None
    return f"{found.domain:04x}:{found.bus:02x}:{found.slot:02x}.{found.function}"


def check(loader: ctypes.CDLL, function: str, *arguments: object) -> None:
    if code := getattr(loader, function)(*arguments):
        meaning = ": no Level Zero driver found a GPU" if code == _UNINITIALIZED else ""
        raise InitError(
            f"{function} failed with {code:#x}{meaning}. Run `lazyaccel doctor` to see why."
        )
