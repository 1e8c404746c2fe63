"""AMD GPUs on Windows and WSL2, where no file shows them and HIP has to list them in a child."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from typing import Any

from ..._errors import InitError, LazyAccelError
from ..._host import files, packages
from ..._records import Device, Inventory
from .. import _masks, _missing
from ..base import Backend
from . import _mask, _scan
from ._runtime import first_library

ANSWER, MASKED_ANSWER = "rocm.hip", "rocm.hip_under_mask"
_TARGET = f"{__name__}:answer"
_STEM, _FOLDER = ("amdhip64", "bin") if sys.platform == "win32" else ("libamdhip64.so", "lib")
_NO_DEVICE = 100
_NAME_SIZE = 256  # The name is the properties' first field, in every version.


def scan(backend: Backend) -> Inventory:
    listed = _missing.ask_for_gpus(backend, "AMD GPU", ANSWER, _TARGET)
    if isinstance(listed, Inventory):
        return listed
    devices = tuple(map(_as_device, listed))
    return _scan.Gpus("available", "", devices, models=tuple(each.arch for each in devices))


def select_on_windows(backend: Backend, found: Inventory) -> Inventory:
    """Windows has no ROCR_, and a grammar of its own. Only rising indices are sure to agree."""
    variable = _mask.hip_variable()
    named = found.with_mask_ids(range(len(found.devices)))
    if variable is None:
        return named.showing(range(len(found.devices)))
    mask = os.environ[variable]
    positions = sorted(_mask.parse_hip(mask, [None] * len(found.devices)).entries)
    if not mask or mask != ",".join(map(str, positions)):
        said = _missing.ask_under(backend, MASKED_ANSWER, _TARGET, {variable: mask}).value or {}
        listed = list(map(_as_device, said.get("gpus", ())))
        if said.get("mask") != mask or any(found.devices.count(each) != 1 for each in listed):
            return _masks.undecided(found, variable, "HIP could not say what it leaves")
        positions = list(map(found.devices.index, listed))
    return _masks.applied(named, positions, {variable: ""})


def _as_device(fields: dict[str, Any]) -> Device:
    return Device("rocm", **fields | _scan.of_model(fields["arch"]))


# Every call into HIP starts it, so only `init()` and children come past this point.


def start() -> ctypes.CDLL:
    hip = _load()
    if code := hip.hipInit(0):
        raise InitError(f"hipInit failed with error {code}")
    return hip


def answer() -> dict[str, Any]:
    """The GPUs under the present masks. It runs only in a disposable child."""
    try:
        gpus = list_gpus(_load())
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
    return first_library([*paths, _STEM], "HIP")


def list_gpus(hip: ctypes.CDLL) -> list[dict[str, Any]]:
    count = ctypes.c_int()
    if (code := hip.hipGetDeviceCount(ctypes.byref(count))) not in (0, _NO_DEVICE):
        raise InitError(f"hipGetDeviceCount failed with error {code}")
    return [] if code else [_describe(hip, index) for index in range(count.value)]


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
