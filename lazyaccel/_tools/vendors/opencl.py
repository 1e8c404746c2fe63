"""What the tools know of OpenCL."""

import ctypes
import functools
import os
import sys
from contextlib import suppress
from ctypes import c_size_t, c_uint, c_void_p
from typing import Any

from ..._backends.opencl import _runtime, _scan
from ..._errors import InitError
from ..culprits import gates, native
from ._contract import NUMBER, TEXT, BackendTools, Model, Trap

_DEVICE_NOT_FOUND, _INVALID_VALUE = -1, -30
_LAYER_API_VERSION, _LAYER_API_100 = 0x4240, 100
# Positions in cl_icd_dispatch, the table through which loaders call drivers and layers.
_GET_PLATFORM_INFO, _GET_DEVICE_IDS, _CREATE_CONTEXT_FROM_TYPE, _TABLE_SIZE = 1, 2, 5, 256
_PLATFORM_INFO = {
    0x0900: b"FULL_PROFILE",
    0x0901: b"OpenCL 3.0 lazyaccel",
    0x0902: b"lazyaccel's stand-in",
    0x0903: b"lazyaccel",
    0x0904: b"cl_khr_icd",
    0x0920: b"LAZYACCEL",
}
_INT = 0xFFFFFFFF
_DEVICE = {
    "kind?": {"gpu", "accelerator", "cpu"},
    "name?": TEXT,
    "memory?": NUMBER,
    "integrated?": (bool, type(None)),
    "compute_units?": NUMBER,
}


class OpenCLTrap(Trap):
    """Catches the calls that start OpenCL: in pyopencl, as a loader's layer, or as its only driver.

    Listing devices starts a driver for certain. Listing platforms does on some machines: with two
    drivers installed, the loader counts their devices.
    """

    _slot: native.Slot | None = None
    _has_wrapped = False

    def arm(self) -> None:
        self.imported("pyopencl._cl")
        if self._slot is None:
            self._slot = native.Slot("OPENCL_LAYERS", self._layer())
        self._slot.take()

    def disarm(self) -> None:
        if self._slot is not None:
            self._slot.release()

    def imported(self, module: str) -> None:
        # The loader in pyopencl's wheel takes no layers.
        if module != "pyopencl._cl" or module not in sys.modules or self._has_wrapped:
            return
        self._has_wrapped = True
        binding = sys.modules[module]
        for owner, name, certain in (
            (binding, "get_platforms", False),
            (sys.modules.get("pyopencl"), "get_platforms", False),
            (getattr(binding, "Platform", None), "get_devices", True),
            (getattr(binding, "Context", None), "__init__", True),
        ):
            with suppress(AttributeError, TypeError):
                setattr(owner, name, self._reporting(getattr(owner, name), certain))

    def stand_in(self) -> None:
        symbols = self._driver()
        native.load(driver := f"{native.NOWHERE}opencl.so", symbols)
        # Khronos' loader takes a library only from OCL_ICD_FILENAMES. The newer ocl-icd reads both
        # variables, and would count devices if it found two platforms, so this one offers none.
        native.load(witness := f"{native.NOWHERE}witness.so", self._witness())
        for variable in _scan.VARIABLES:
            os.environ.pop(variable, None)
        os.environ.update(OCL_ICD_VENDORS=driver, OCL_ICD_FILENAMES=witness)
        try:
            ctypes.CDLL("libOpenCL.so.1")
        except OSError:
            native.stand_in_for(
                "libOpenCL", symbols, "cl", native.address_of(lambda: _INVALID_VALUE)
            )

    def _reporting(self, function: Any, certain: bool) -> Any:
        @functools.wraps(function)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            self.report(certain=certain)
            return function(*arguments, **options)

        return wrapper

    def _layer(self) -> dict[str, int]:
        """A layer that passes everything on. A process can have several loaders."""
        tables = []

        def describe(name: int, size: int, output: int, length: int) -> int:
            if name & _INT != _LAYER_API_VERSION:
                return _INVALID_VALUE
            native.store(output, c_uint, _LAYER_API_100)
            native.store(length, c_size_t, ctypes.sizeof(c_uint))
            return 0

        def passing_on(address: Any, result: Any) -> int:
            call = ctypes.CFUNCTYPE(result, *[c_size_t] * 5)(address)

            def layer(a: int, b: int, c: int, d: int, e: int) -> int:
                self.report(certain=True)
                return int(call(a, b, c, d, e))

            tell = functools.partial(self.report, certain=True)
            return gates.for_python(native.address_of(layer, result), tell, address)

        def attach(count: int, below: int, count_output: int, table_output: int) -> int:
            self.report(certain=False)  # A loader does this within the first call made to it.
            table = (c_void_p * (count & _INT)).from_buffer_copy(
                ctypes.string_at(below, (count & _INT) * ctypes.sizeof(c_void_p))
            )
            table[_GET_DEVICE_IDS] = passing_on(table[_GET_DEVICE_IDS], ctypes.c_int)
            table[_CREATE_CONTEXT_FROM_TYPE] = passing_on(
                table[_CREATE_CONTEXT_FROM_TYPE], c_size_t
            )
            tables.append(table)
            native.store(count_output, c_uint, len(table))
            native.store(table_output, c_void_p, ctypes.addressof(table))
            return 0

        tell = functools.partial(self.report, certain=False)  # It then declines to be a layer.
        return {
            "clGetLayerInfo": gates.under_a_lock(native.address_of(describe), tell),
            "clInitLayer": native.address_of(attach),
        }

    def _witness(self) -> dict[str, int]:
        def look_up() -> int:
            self.report(certain=False)
            return 0

        return {"clGetExtensionFunctionAddress": native.address_of(look_up, c_size_t)}

    def _driver(self) -> dict[str, int]:
        """A driver with one platform and no device."""
        table = (c_void_p * _TABLE_SIZE)(*[native.address_of(lambda: _INVALID_VALUE)] * _TABLE_SIZE)
        platform = ctypes.pointer(table)

        def list_platforms(room: int, output: int, count: int) -> int:
            self.report(certain=False)
            native.store(output, c_void_p, ctypes.addressof(platform))
            native.store(count, c_uint, 1)
            return 0

        def describe(_: int, name: int, room: int, output: int, length: int) -> int:
            text = _PLATFORM_INFO.get(name & _INT, b"") + b"\0"
            if text == b"\0" or (output and room < len(text)):
                return _INVALID_VALUE
            if output:
                ctypes.memmove(output, text, len(text))
            native.store(length, c_size_t, len(text))
            return 0

        def list_devices(_: int, kind: int, room: int, output: int, count: int) -> int:
            self.report(certain=True)
            native.store(count, c_uint, 0)
            return _DEVICE_NOT_FOUND

        def create_context(_: int, kind: int, callback: int, data: int, error: int) -> int:
            self.report(certain=True)
            native.store(error, ctypes.c_int, _DEVICE_NOT_FOUND)
            return 0

        def look_up(name: int) -> int:
            return symbols.get(ctypes.string_at(name).decode(), 0)

        symbols = {
            "clGetExtensionFunctionAddress": native.address_of(look_up, c_size_t),
            "clIcdGetPlatformIDsKHR": native.address_of(list_platforms),
            "clGetPlatformIDs": native.address_of(list_platforms),
            "clGetPlatformInfo": native.address_of(describe),
            "clGetDeviceIDs": native.address_of(list_devices),
            "clCreateContextFromType": native.address_of(create_context, c_size_t),
        }
        table[_GET_PLATFORM_INFO] = symbols["clGetPlatformInfo"]
        table[_GET_DEVICE_IDS] = symbols["clGetDeviceIDs"]
        table[_CREATE_CONTEXT_FROM_TYPE] = symbols["clCreateContextFromType"]
        return symbols


def _start_and_list() -> list[dict[str, str | None]]:
    os.environ.update(_scan.confined())
    _runtime.start()
    listed = _runtime.list_devices()["devices"]
    return [{"name": device["name"], "uuid": None, "pci_address": None} for device in listed]


def _copy_on_each_device() -> bool:
    """Wait for queued work. A poisoned child can still list devices; it is here that it hangs."""
    _start_and_list()
    import pyopencl as cl

    devices = []
    for platform in cl.get_platforms():
        try:
            devices += platform.get_devices()
        except cl.Error:  # This platform has no devices.
            continue
    sent = bytes(range(256))
    for device in devices:
        received = bytearray(len(sent))
        try:
            context = cl.Context([device])
            queue = cl.CommandQueue(context)
            buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, len(sent))
            cl.enqueue_copy(queue, buffer, sent)
            cl.enqueue_copy(queue, received, buffer)
            queue.finish()
        except cl.Error as error:
            raise InitError(str(error)) from error
        if received != sent:
            raise InitError(f"{device.name} gave back other bytes than it was sent")
    return True


def _model(model: Model, count: int) -> None:
    model.snapshot["facts"]["opencl.drivers"] = ["libSimulatedOpenCL.so"]
    model.snapshot["modules"]["pyopencl"] = True
    gpu = {"kind": "gpu", "name": "Simulated OpenCL GPU", "memory": 8 << 30}
    devices = [{**gpu, "integrated": False, "compute_units": 32}] * count
    model.answer(_scan.ANSWER, {"devices": devices, "driver_version": "1.0", "errors": []})


TOOLS = BackendTools(
    list_devices=_start_and_list,
    use_runtime=_copy_on_each_device,
    model=_model,
    shapes={
        _scan.ANSWER: {
            "devices": [_DEVICE],
            "driver_version": TEXT,
            "errors": [str],
        },
        "opencl.drivers": [str],
    },
    unasked={"facts": {"opencl.drivers": []}},
    trap=OpenCLTrap,
)
