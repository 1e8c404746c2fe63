"""Starts the HSA runtime, and tells whether anyone has. No HIP call is passive, so none is made."""

import ctypes
import os

from ..._errors import InitError, LazyAccelError
from ..._host import packages
from ..._host.guest import swallow
from ..._host.process import Process
from ..._records import Sign
from .. import _signs

_HSA = "libhsa-runtime64"
_SONAME = "libhsa-runtime64.so.1"
_BUNDLERS = ("torch", "_rocm_sdk_core")
_SUCCESS, _NOT_INITIALIZED = 0, 0x100B
_VERSION_MAJOR = 0


def signs(process: Process) -> Sign | None:
    if process.flag("torch.version", "hip"):
        if sign := _signs.bad_fork(process, "torch._C", "_cuda_isInBadFork"):
            return sign
        if sign := _signs.initialized(process, "torch.cuda"):
            return sign
    codes = {_ask_version(process, path) for path in process.libraries(_HSA)}
    if _SUCCESS in codes:
        evidence = "The HSA runtime answers hsa_system_get_info, so hsa_init has run."
        return _signs.started(process, evidence, _has_kfd_open)
    if _has_kfd_open(process):
        return Sign(
            "uncertain",
            "The HSA runtime is loaded and /dev/kfd is open: a start failed or was shut down, "
            "or a management library opened it.",
        )
    if codes - {_NOT_INITIALIZED}:
        return Sign("uncertain", "An HSA runtime is loaded, and cannot be asked about its state.")
    return None


def _ask_version(process: Process, path: str) -> int | None:
    """hsa_system_get_info's result code. Before hsa_init the call does nothing at all."""
    # An upgrade may have removed the file; the loader still knows the library by its soname.
    library = process.handle(path) or process.handle(_SONAME)
    function = getattr(library, "hsa_system_get_info", None)
    return function(_VERSION_MAJOR, ctypes.byref(ctypes.c_uint16())) if function else None


def _has_kfd_open(process: Process) -> bool:
    return "/dev/kfd" in _signs.open_nodes(process)


def start() -> ctypes.CDLL:
    """Call hsa_init, which leaves HIP itself to start on first use."""
    hsa = _load()
    check(hsa, "hsa_init")
    return hsa


def check(hsa: ctypes.CDLL, function: str, *arguments: object) -> None:
    if code := getattr(hsa, function)(*arguments):
        text = ctypes.c_char_p()
        hsa.hsa_status_string(code, ctypes.byref(text))
        name = (text.value or b"an error").decode(errors="replace").partition(":")[0]
        raise InitError(
            f"{function} failed with {name} ({code:#x}). Run `lazyaccel doctor` to see why."
        )


def _load() -> ctypes.CDLL:
    """The copy that the framework uses, or will: two runtimes cannot share a process."""
    try:
        loaded = Process().libraries(_HSA)
    except OSError as error:
        swallow(error, strict=True)
        loaded = []
    bundled = [
        f"{folder}/lib/{name}"
        for package in _BUNDLERS
        for folder in packages.folders(package)
        for name in packages.entries(package, "lib")
        if name.startswith(_HSA)
    ]
    home = os.environ.get("ROCM_PATH") or "/opt/rocm"
    return first_library([*loaded, *bundled, _SONAME, f"{home}/lib/{_SONAME}"], "HSA")


def first_library(paths: list[str], runtime: str) -> ctypes.CDLL:
    failures = []
    for path in paths:
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            swallow(error)
            failures.append(error)
    raise LazyAccelError(f"the {runtime} runtime cannot be loaded ({failures[0]}). Install ROCm.")
