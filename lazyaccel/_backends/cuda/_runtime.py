"""Starts the CUDA driver, and tells whether anyone has."""

import ctypes

from ..._errors import InitError, LazyAccelError
from ..._host import files
from ..._host.guest import swallow
from ..._host.process import Process
from ..._records import Record, Sign
from .. import _signs

_DRIVER = ("libcuda.so", "nvcuda.dll")
_RENAMED = ("libcuda.", "libcuda-", "libcuda_", "nvcuda-")  # as by auditwheel; not libcudart
_NVML = "libnvidia-ml"
_LOG_SIZE = 25600  # the most that the driver's log can hold
_RESERVATION = 0x200000000  # where a successful cuInit reserves its unified address space
_SOCKET = "@cuda-uvmfd-"  # on which a successful cuInit listens
_UVM = "/dev/nvidia-uvm"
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
        swallow(error)
        raise LazyAccelError(f"the CUDA driver cannot be loaded: {error}\n{advice}") from error
    if result != _SUCCESS:
        kind = LazyAccelError if result == _STUB_LIBRARY else InitError  # A stub starts nothing.
        raise kind(f"cuInit failed with {result.name} ({int(result)}). {advice}")


def signs(process: Process) -> Sign | None:
    if (drivers := _drivers(process)) and (sign := _driver_signs(process, drivers)):
        return sign
    if process.libraries(_NVML) and files.exists("/dev/dxg"):
        return Sign("uncertain", "NVML is loaded, and under WSL2 its use does not survive a fork.")
    return None


def _drivers(process: Process) -> list[ctypes.CDLL | None]:
    """Each loaded driver that is no stub. None stands for one that cannot be called."""
    found: list[ctypes.CDLL | None] = []
    for path in process.libraries(*_DRIVER, *_RENAMED):
        # An upgrade may have removed the file; the loader still knows the library by its soname.
        library = process.handle(path) or process.handle("libcuda.so.1")
        if library is not None and hasattr(library, "cuDeviceGetCount"):
            found += [library] if _count_devices(library) != _STUB_LIBRARY else []
        elif path in process.libraries(*_DRIVER):
            found.append(None)
    return found


def _driver_signs(process: Process, drivers: list[ctypes.CDLL | None]) -> Sign | None:
    """The strongest evidence of a cuInit. Only a success in this very process shows directly."""
    codes = {_count_devices(driver) for driver in drivers if driver}
    if _SUCCESS in codes:
        return Sign("started", "The CUDA driver answers cuDeviceGetCount, so cuInit has run.")
    logs = [_read_log(driver) for driver in drivers]
    if error := next(filter(None, (log.init_error for log in logs)), None):
        evidence = f"The CUDA driver's log says that cuInit failed with error {error}"
        if _looks_forked(process):
            return Sign("inherited", f"{evidence}, before this process was forked.")
        return Sign("failed", f"{evidence}.")
    none_failed = all(log.is_whole for log in logs)  # or a log would have said so
    has_thread = _has_driver_thread(process)  # A fork leaves it behind in the parent.
    if not has_thread and _was_inherited(process, none_failed):
        return Sign("inherited", "The CUDA driver was started before this process was forked.")
    if errors := codes - {_NOT_INITIALIZED}:
        return Sign("failed", f"The CUDA driver answers with error {errors.pop()}: cuInit failed.")
    if has_thread and not process.libraries(_NVML):  # Recent NVML starts the thread too.
        if none_failed:
            return Sign("uncertain", "The CUDA driver's thread runs: cuInit may be under way.")
        return Sign("failed", "The CUDA driver's thread runs, left by a cuInit that failed.")
    if has_thread and not none_failed:
        return Sign(
            "uncertain", "The CUDA driver's thread runs: a cuInit failed, or NVML began it."
        )
    if _has_uvm_open(process):
        return Sign("uncertain", f"The CUDA driver is loaded, and {_UVM} is open.")
    if None in drivers:
        return Sign("uncertain", "A CUDA driver is loaded, and cannot be asked about its state.")
    return None


def _count_devices(driver: ctypes.CDLL) -> int:
    """cuDeviceGetCount's result code. Before cuInit the call does nothing at all."""
    return int(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())))


class _Log(Record):
    """What a driver has logged. Those from 575 on keep their last 100 errors, across forks too."""

    init_error: str | None = None  # "100 (CUDA_ERROR_NO_DEVICE)"
    is_whole: bool = False


def _read_log(driver: ctypes.CDLL | None) -> _Log:
    """Source: "Error Log Management" in the CUDA Programming Guide. Reading changes nothing."""
    dump = getattr(driver, "cuLogsDumpToMemory", None)
    buffer, size = ctypes.create_string_buffer(_LOG_SIZE), ctypes.c_size_t(_LOG_SIZE)
    if dump is None or dump(None, buffer, ctypes.byref(size), 0):
        return _Log()
    # [10:29:40.908][1406][CUDA][E] Returning 100 (CUDA_ERROR_NO_DEVICE) from cuInit
    lines = buffer.value.decode(errors="replace").splitlines()
    inits = [line.removesuffix(" from cuInit") for line in lines if line.endswith(" from cuInit")]
    # A log that has rolled over says so in a first line that is no entry.
    is_whole = not lines or lines[0].startswith("[")
    return _Log(inits[-1].rpartition("Returning ")[2] if inits else None, is_whole)


def _has_driver_thread(process: Process, older_than: Process | None = None) -> bool:
    # "cuda00001400006", on drivers from 550
    return any(
        len(name) == 15 and name.startswith("cuda") and not name[4:].strip("0123456789abcdef")
        for name in process.thread_names(older_than)
    )


def _has_uvm_open(process: Process) -> bool:
    """Whether the CUDA driver holds that node. NVML opens it too, and harms no fork."""
    if _UVM not in process.open_files():
        return False
    return not process.libraries(_NVML) or process.has_mapping_at(_RESERVATION)


def _looks_forked(process: Process) -> bool:
    """Whether a cuInit that is known to have run did so before a fork that nobody saw."""
    try:
        return process.forked_from() is not None and not _has_driver_thread(process)
    except OSError as error:  # Forked or not, the caller reports a certain hazard.
        swallow(error, strict=True)
        return False


def _was_inherited(process: Process, none_failed: bool) -> bool:
    """Whether cuInit ran before a fork that lazyaccel was not there to see."""
    parent = process.forked_from()
    if parent is None:
        return False
    # A daemon closes its descriptors, and keeps the reservation.
    if _has_uvm_open(process) or process.has_mapping_at(_RESERVATION):
        return True
    # The reservation is elsewhere if its usual address was taken.
    if _UVM in process.open_files() and process.has_socket(_SOCKET):
        return True
    is_rocm = process.flag("torch.version", "hip")  # There the same flag is about HIP.
    if not is_rocm and _signs.bad_fork(process, "torch._C", "_cuda_isInBadFork"):
        return True
    # A failed cuInit leaves only an eventfd and pipes here, and its thread in an ancestor.
    if none_failed or "anon_inode:[eventfd]" not in process.open_files():
        return False
    while parent is not None and not _has_driver_thread(parent, older_than=process):
        process, parent = parent, parent.forked_from()
    return parent is not None
