"""Starts the CUDA driver, and tells whether anyone has."""

import ctypes

from ..._errors import InitError, LazyAccelError
from ..._host import files
from ..._host.process import Process
from ..._records import Sign
from .. import _signs

_DRIVER = ("libcuda.so", "nvcuda.dll")
_NVML = "libnvidia-ml.so"
_SUCCESS, _NOT_INITIALIZED, _STUB_LIBRARY = 0, 3, 34


def start() -> None:
    """Call cuInit, which creates no context and so takes no device memory."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise LazyAccelError(
            f"starting CUDA needs cuda-python ({error}). Install the extra: lazyaccel[cuda]"
        ) from error
    advice = "Run `lazyaccel doctor` to see why."
    try:
        (result,) = driver.cuInit(0)
    except Exception as error:
        raise LazyAccelError(f"the CUDA driver cannot be loaded: {error}\n{advice}") from error
    if result != _SUCCESS:
        kind = LazyAccelError if result == _STUB_LIBRARY else InitError  # A stub starts nothing.
        raise kind(f"cuInit failed with {result.name} ({int(result)}). {advice}")


def signs(process: Process) -> Sign | None:
    drivers = process.libraries(*_DRIVER)
    if drivers and (sign := _driver_signs(process, drivers)):
        return sign
    if process.libraries(_NVML) and files.exists("/dev/dxg"):
        return Sign("uncertain", "NVML is loaded, and under WSL2 its use does not survive a fork.")
    return None


def _driver_signs(process: Process, drivers: list[str]) -> Sign | None:
    codes = {_count_devices(process, path) for path in drivers} - {_STUB_LIBRARY}
    if not codes:
        return None
    if _SUCCESS in codes:
        return Sign("started", "The CUDA driver answers cuDeviceGetCount, so cuInit has run.")
    has_thread = _has_driver_thread(process)
    if not has_thread and _was_inherited(process):
        return Sign("inherited", "The CUDA driver was started before this process was forked.")
    if errors := codes - {_NOT_INITIALIZED, None}:
        return Sign("failed", f"The CUDA driver answers with error {errors.pop()}: cuInit failed.")
    if has_thread and process.libraries(_NVML):
        return Sign(
            "uncertain", "The CUDA driver's thread runs: a cuInit failed, or NVML began it."
        )
    if has_thread:
        return Sign("failed", "The CUDA driver's thread runs, left by a cuInit that failed.")
    if "/dev/nvidia-uvm" in process.open_files():
        return Sign("uncertain", "The CUDA driver is loaded, and /dev/nvidia-uvm is open.")
    if None in codes:
        return Sign("uncertain", "A CUDA driver is loaded, and cannot be asked about its state.")
    return None


def _count_devices(process: Process, path: str) -> int | None:
    """cuDeviceGetCount's result code. Before cuInit the call does nothing at all."""
    # An upgrade may have removed the file; the loader still knows the library by its soname.
    library = process.handle(path) or process.handle("libcuda.so.1")
    function = getattr(library, "cuDeviceGetCount", None)
    return function(ctypes.byref(ctypes.c_int())) if function else None


def _has_driver_thread(process: Process) -> bool:
    # "cuda00001400006", on drivers from 550
    return any(
        len(name) == 15 and name.startswith("cuda") and not name[4:].strip("0123456789abcdef")
        for name in process.thread_names()
    )


def _was_inherited(process: Process) -> bool:
    """The evidence that is left when lazyaccel was not there to see the fork."""
    parent = process.forked_from()
    if parent is None:
        return False
    if "/dev/nvidia-uvm" in process.open_files():
        return True
    is_rocm = process.flag("torch.version", "hip")  # whose torch keeps the same flag
    if not is_rocm and _signs.bad_fork(process, "torch._C", "_cuda_isInBadFork"):
        return True
    # A failed cuInit leaves only an eventfd and pipes here, and its thread in an ancestor.
    if "anon_inode:[eventfd]" not in process.open_files():
        return False
    while parent is not None and not _has_driver_thread(parent):
        parent = parent.forked_from()
    return parent is not None
