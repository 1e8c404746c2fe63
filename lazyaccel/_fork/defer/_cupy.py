"""cupy's device count, on CUDA and ROCm."""

import ctypes
import sys
from typing import Any

from ._runtime import Runtime, UnknownError

_NO_DEVICE = 100  # cudaErrorNoDevice and hipErrorNoDevice


def adapt(api: Any) -> None:
    is_hip = getattr(api, "is_hip", False)
    # The number is built in. HIP's would take a start to learn.
    major = None if is_hip else api.runtimeGetVersion() // 1000
    runtime = Runtime("rocm") if is_hip else Runtime("cuda", f"{major}.0")

    def get_device_count() -> int:
        if count := runtime.count():
            return count
        if not runtime.visible() and (major is None or _driver_version() // 1000 >= major):
            raise api.CUDARuntimeError(_NO_DEVICE) if is_hip else _no_device(api.CUDARuntimeError)
        raise UnknownError  # Only cupy knows which error it would give.

    runtime.answer(api, "getDeviceCount", get_device_count)


def _no_device(kind: Any) -> Any:
    """Made without its constructor, which asks cudart for the words and so starts the driver."""
    error = kind.__new__(kind, "cudaErrorNoDevice: no CUDA-capable device is detected")
    error.status = _NO_DEVICE
    return error


def _driver_version() -> int:
    """Asked of the driver itself, since cupy's `driverGetVersion` starts it."""
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value
