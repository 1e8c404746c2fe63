"""What only the tools ask of Intel's GPUs, mostly through Level Zero in a child."""

import ctypes
import os
from ctypes import byref, c_size_t, c_uint32, c_void_p

from ..._backends.xpu import _scan
from ..._backends.xpu._mask import SELECTOR, parse_selector
from ..._backends.xpu._runtime import HEADER, LOADER, Gpu, check, every_gpu, pci_address, start
from ..._host import pci

_DRIVERS = ["libze_intel_gpu.so.1", "libze_intel_gpu_legacy1.so.1"]
_CONTEXT, _DEVICE_MEMORY = 0xD, 0x15  # what a description is of


class _Description(ctypes.Structure):
    """What a context and an allocation are asked for with. Zero is each field's default."""

    _fields_ = (*HEADER, ("flags", c_uint32), ("ordinal", c_uint32))


def has_only_integrated() -> bool:
    cards = pci.displays(_scan.VENDOR)
    return bool(cards) and not any(map(_scan.is_discrete, cards))


def discrete_cards() -> list[str]:
    """The cards of a known family, with a driver or without."""
    return [card for card in pci.displays(_scan.VENDOR) if _scan.family_at(card) in _scan.DISCRETE]


def missing_libraries() -> list[str]:
    """Why Level Zero's loader or GPU driver cannot be loaded on Linux. It runs only in a child."""
    problems = []
    for names in ((LOADER,), os.environ.get("ZE_ENABLE_ALT_DRIVERS", "").split(",") + _DRIVERS):
        failures = []
        for name in filter(None, names):
            try:
                ctypes.CDLL(name)
                break
            except OSError as error:
                failures.append(str(error))
        else:
            problems.append(failures[0])
    return problems


def list_devices() -> list[dict[str, str | None]]:
    """The GPUs as PyTorch lists them. The driver has applied its mask; the rest is done here."""
    loader = start()
    return [
        {"name": gpu.name, "uuid": None, "pci_address": pci_address(loader, gpu.handle)}
        for gpu in _gpus(loader)
    ]


def allocate() -> bool:
    """Reach the kernel, as zeInit and listing devices do not in a forked child."""
    loader = start()
    for gpu in _gpus(loader)[:1]:
        driver, context, memory = c_void_p(gpu.driver), c_void_p(), c_void_p()
        check(loader, "zeContextCreate", driver, byref(_Description(_CONTEXT)), byref(context))
        request = (byref(_Description(_DEVICE_MEMORY)), c_size_t(4096), c_size_t(0))
        check(loader, "zeMemAllocDevice", context, *request, c_void_p(gpu.handle), byref(memory))
        return True
    return False


def _gpus(loader: ctypes.CDLL) -> list[Gpu]:
    gpus = every_gpu(loader)
    if SELECTOR in os.environ:
        gpus = [gpus[n] for n in parse_selector(os.environ[SELECTOR], len(gpus)).entries]
    gpus = [gpu for gpu in gpus if gpu.is_discrete] or gpus
    return [gpu for gpu in gpus if gpu.driver == gpus[0].driver]
