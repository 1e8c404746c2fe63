"""Catches cuInit: through the real driver's injection hook, or by standing in for the driver.

The stand-ins are a libcuda and an NVML for the one GPU of a simulated machine.
"""

import ctypes
import os
import struct
from _thread import get_ident
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int, c_void_p
from functools import partial
from traceback import StackSummary
from typing import Any

from ...._backends.cuda import _scan
from ...._host.files import on_real_machine
from ...._records import Device
from ...culprits import gates, native
from .._contract import Report, Trap
from ._driver_names import NAMES

_INJECTION = "CUDA_INJECTION64_PATH"
_TORCH = 'package="torch"'
_DEVICE = f"lazyaccel.devices({_TORCH})[index]"
_FREE = f"lazyaccel.free_memory(lazyaccel.current({_TORCH}))"
_NOT_INITIALIZED, _NOT_SUPPORTED = 3, 801
_NVML_INVALID_ARGUMENT, _NVML_NOT_SUPPORTED = 2, 3
_VERSION, _ANY_VERSION = 13020, 99000
_ERROR_TEXT = ctypes.create_string_buffer(b"not part of lazyaccel's simulated GPU")
_CAPABILITY, _MEMORY = (9, 0), 80 << 30
_INT = 0xFFFFFFFF
_ANSWERS = {
    "cuDeviceGetCount": (c_int, 1),
    "cuDeviceGet": (c_int, 0),
    "cuCtxGetCurrent": (c_void_p, 0),
}


class CudaTrap(Trap):
    # torch's answers depend on its build, and torch.cuda means ROCm too.
    advice = {
        "torch.cuda.is_available": f'lazyaccel.current({_TORCH}) in ("cuda", "rocm")',
        "torch.cuda.device_count": f'lazyaccel.device_count("cuda", {_TORCH})',
        "torch.cuda.get_device_name": f"{_DEVICE}.name",
        "torch.cuda.get_device_capability": f"{_DEVICE}.capability (on ROCm, .arch)",
        "torch.cuda.memory.mem_get_info": f"{_FREE}[index] (for the free bytes)",
        "torch.accelerator.is_available": f"lazyaccel.device_count({_TORCH}) > 0",
        "torch.accelerator.device_count": f"lazyaccel.device_count({_TORCH})",
        "cupy.is_available": 'lazyaccel.device_count(package="cupy") > 0',
        "cupy.cuda.is_available": 'lazyaccel.device_count(package="cupy") > 0',
        "getDeviceCount": 'lazyaccel.device_count(package="cupy")',
        "cudaGetDeviceCount": 'lazyaccel.device_count("cuda")',
    }
    _slot: native.Slot | None = None

    def arm(self) -> None:
        if self._slot is None:
            hook = gates.under_a_lock(native.address_of(lambda: self._injected()), self._injected)
            self._slot = native.Slot(_INJECTION, {"InitializeInjection": hook})
        self._slot.take()

    def disarm(self) -> None:
        if self._slot is not None:
            self._slot.release()

    def stand_in(self) -> None:
        _provide_driver(self.report, lambda call: self.refused(call))
        inventory = _scan.from_files()
        _provide_nvml(inventory.devices[0], inventory.driver_version or "")
        # Native code can still open a real driver by its path.
        os.environ.pop(_INJECTION, None)
        with suppress(OSError):
            self.arm()

    def _injected(self, stack: StackSummary | None = None) -> int:
        self.report(stack, certain=True)
        self.disarm()  # The driver calls only once.
        return 1


def _provide_driver(report: Report, on_refusal: Callable[[str], None]) -> None:
    """`report` runs inside every cuInit, and `on_refusal` in each call that needed one first."""
    started = runtime_is_asking = False

    def init() -> int:
        nonlocal started
        started = True
        report(certain=True)
        return 0

    def export_table() -> int:
        nonlocal runtime_is_asking
        runtime_is_asking = True
        return _NOT_SUPPORTED

    def version(output: int) -> int:
        # cudart asks for a private table, then for the version, and gives up before cuInit if the
        # driver is older than itself. That must not pass for a clean import.
        nonlocal runtime_is_asking
        answer, runtime_is_asking = _ANY_VERSION if runtime_is_asking else _VERSION, False
        return _answer(output, c_int, answer)

    def once_started(name: str) -> Callable[[int], int]:
        def call(output: int) -> int:
            # The start is hidden from our own fork signs. So defer() goes on answering after it,
            # and the import runs the same lines as it would on a machine with a GPU.
            if get_ident() in on_real_machine:
                return _NOT_INITIALIZED
            if started:
                return _answer(output, *_ANSWERS[name]) if name in _ANSWERS else _NOT_SUPPORTED
            on_refusal(name)
            return _NOT_INITIALIZED

        return call

    def look_up(name: int, output: int, status: int = 0) -> int:
        native.store(status, c_int, 0)
        return _answer(output, c_void_p, symbols.get(ctypes.string_at(name).decode(), other))

    functions: dict[str, Callable[..., int]] = {
        "cuInit": init,
        "cuDriverGetVersion": version,
        "cuGetExportTable": export_table,
        "cuGetProcAddress": lambda name, output: look_up(name, output),
        "cuGetProcAddress_v2": lambda name, output, _, __, status: look_up(name, output, status),
        "cuGetErrorName": _describe_error,
        "cuGetErrorString": _describe_error,
    }
    other = native.address_of(once_started("a function of the driver"))
    symbols = _addresses({**{name: once_started(name) for name in NAMES}, **functions})
    for name in functions:  # If one of these is turned away, cudart never reaches cuInit.
        tell = partial(report, certain=name == "cuInit")
        symbols[name] = gates.for_any_thread(symbols[name], tell)
    native.stand_in_for("libcuda", symbols, "cu", other)


def _provide_nvml(gpu: Device, driver_version: str) -> None:
    def succeed() -> int:
        return 0

    def by_index(index: int, output: int) -> int:
        return _NVML_INVALID_ARGUMENT if index & _INT else _answer(output, c_void_p, 1)

    def capability(_: int, major: int, minor: int) -> int:
        return _answer(major, c_int, _CAPABILITY[0]) or _answer(minor, c_int, _CAPABILITY[1])

    def fill(output: int, layout: str, *values: object) -> int:
        data = struct.pack(layout, *values)
        ctypes.memmove(output, data, len(data))
        return 0

    def text(output: int, size: int, value: str | None) -> int:
        data = (value or "").encode()[: (size & _INT) - 1]
        return fill(output, f"{len(data)}sx", data)

    address = (gpu.pci_address or "").upper().encode()
    functions: dict[str, Callable[..., int]] = {
        **dict.fromkeys(["Init", "Init_v2", "InitWithFlags", "Shutdown"], succeed),
        "SystemGetDriverVersion": lambda output, size: text(output, size, driver_version),
        "SystemGetCudaDriverVersion": lambda output: _answer(output, c_int, _VERSION),
        "DeviceGetCount": lambda output: _answer(output, c_int, 1),
        "DeviceGetHandleByIndex": by_index,
        "DeviceGetHandleByUUID": lambda _, output: by_index(0, output),
        "DeviceGetHandleByPciBusId": lambda _, output: by_index(0, output),
        "DeviceGetIndex": lambda _, output: _answer(output, c_int, 0),
        "DeviceGetMinorNumber": lambda _, output: _answer(output, c_int, 0),
        "DeviceGetName": lambda _, output, size: text(output, size, gpu.name),
        "DeviceGetUUID": lambda _, output, size: text(output, size, gpu.uuid),
        "DeviceGetCudaComputeCapability": capability,
        "DeviceGetMemoryInfo": lambda _, output: fill(output, "3Q", _MEMORY, _MEMORY, 0),
        "DeviceGetMemoryInfo_v2": lambda _, output: fill(output + 8, "4Q", _MEMORY, 0, _MEMORY, 0),
        "DeviceGetPciInfo_v3": lambda _, out: fill(out, "16s20x32s", address, b"0000" + address),
        "DeviceGetMigMode": lambda _, now, pending: (
            _answer(now, c_int, 0) or _answer(pending, c_int, 0)
        ),
    }
    for name in (
        "SystemGetCudaDriverVersion",
        "DeviceGetCount",
        "DeviceGetHandleByIndex",
        "DeviceGetHandleByPciBusId",
    ):
        functions[f"{name}_v2"] = functions[name]
    symbols = _addresses({f"nvml{name}": function for name, function in functions.items()})
    symbols["nvmlErrorString"] = native.address_of(lambda: ctypes.addressof(_ERROR_TEXT), c_void_p)
    native.stand_in_for(
        "libnvidia-ml", symbols, "nvml", native.address_of(lambda: _NVML_NOT_SUPPORTED)
    )


def _addresses(functions: dict[str, Callable[..., int]]) -> dict[str, int]:
    return {name: native.address_of(function) for name, function in functions.items()}


def _answer(output: int, kind: Any, value: int) -> int:
    native.store(output, kind, value)
    return 0


def _describe_error(code: int, output: int) -> int:
    return _answer(output, c_void_p, ctypes.addressof(_ERROR_TEXT))
