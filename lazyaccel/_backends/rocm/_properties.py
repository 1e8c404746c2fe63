"""What HIP says of each GPU once it has started. It is asked in a child."""

import ctypes
import os
import struct
from collections.abc import Sequence
from typing import Any
from uuid import UUID

from ..._host import packages, root
from ..._host.process import Process
from ..._records import Device
from .. import _described
from ._mask import CUDA, HIP, ROCR
from ._scan import OVERRIDE

ANSWER = "rocm.properties"  # a key in snapshots
_MASKS = (ROCR, HIP, CUDA, OVERRIDE)
_LIBRARY = "libamdhip64.so"

# By torch's name: the field's place and type in hipDeviceProp_tR0600, whose layout is frozen
# (hip_runtime_api.h), and its value on simulate()'s MI300X.
_SIZE, _NAME, _UUID, _ARCH = 1472, 0, 256, 1160
_FIELDS = {
    "total_memory": (288, "N", 196592 << 20),
    "shared_memory_per_block": (296, "N", 65536),
    "regs_per_block": (304, "i", 65536),
    "warp_size": (308, "i", 64),
    "max_threads_per_block": (320, "i", 1024),
    "clock_rate": (348, "i", 2100000),
    "major": (360, "i", 9),
    "minor": (364, "i", 4),
    "multi_processor_count": (388, "i", 304),
    "is_integrated": (396, "i", 0),
    "pci_bus_id": (584, "i", 0),
    "pci_device_id": (588, "i", 0),
    "pci_domain_id": (592, "i", 0),
    "memory_clock_rate": (608, "i", 1300000),
    "memory_bus_width": (612, "i", 8192),
    "L2_cache_size": (616, "i", 4 << 20),
    "max_threads_per_multi_processor": (624, "i", 2048),
    "shared_memory_per_multiprocessor": (640, "N", 65536),
    "regs_per_multiprocessor": (648, "i", 65536),
    "is_multi_gpu_board": (656, "i", 0),
    "cooperative_launch": (688, "i", 1),
    "shared_memory_per_block_optin": (696, "N", 65536),
}
SHAPE = _described.shape(_FIELDS)


def properties(devices: Sequence[Device]) -> tuple[_described.Properties, ...] | None:
    return _described.described(devices, _MASKS, ANSWER, f"{__name__}:ask_runtime")


def ask_runtime() -> dict[str, Any]:
    """Runs in the child."""
    hip, count = _load(), ctypes.c_int()
    refused = hip.hipGetDeviceCount(ctypes.byref(count))
    if root() and (refused or "/dev/kfd" in Process().open_files()):
        raise RuntimeError("the runtime here is not that of LAZYACCEL_ROOT")
    indices = range(0 if refused else count.value)
    return _described.answer(_MASKS, [_describe(hip, index) for index in indices])


def _load() -> ctypes.CDLL:
    """torch's own copy if it has one, since versions differ in what they report."""
    for package in ("torch", "_rocm_sdk_core"):
        for name in packages.entries(package, "lib"):
            if name.startswith(_LIBRARY):
                return ctypes.CDLL(f"{packages.folders(package)[0]}/lib/{name}")
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        return ctypes.CDLL(f"{os.environ.get('ROCM_PATH') or '/opt/rocm'}/lib/{_LIBRARY}")


def _describe(hip: ctypes.CDLL, index: int) -> dict[str, Any]:
    buffer = ctypes.create_string_buffer(_SIZE)
    if code := hip.hipGetDevicePropertiesR0600(buffer, index):
        raise RuntimeError(f"hipGetDeviceProperties failed with error {code}")
    data = buffer.raw
    return {
        "name": data[_NAME:].partition(b"\0")[0].decode(),
        "gcnArchName": data[_ARCH:].partition(b"\0")[0].decode(),
        **_identified(data[_UUID : _UUID + 16]),
        **{name: struct.unpack_from(kind, data, at)[0] for name, (at, kind, _) in _FIELDS.items()},
    }


def _identified(uuid: bytes) -> dict[str, str]:
    """HIP's 16 bytes are the text of the kernel's unique_id, in hexadecimal."""
    return {"identity": f"GPU-{uuid.decode('latin-1')}", "uuid": str(UUID(bytes=uuid))}


def modelled(gpus: Sequence[tuple[str, int]]) -> dict[str, Any]:
    """The answer for simulate()'s GPUs, each given as its PCI address and its unique_id."""
    devices = [
        {
            **{name: value for name, (_, _, value) in _FIELDS.items()},
            "name": "AMD Instinct MI300X",
            "gcnArchName": "gfx942:sramecc+:xnack-",
            **_identified(b"%016x" % unique_id),
            "pci_domain_id": int(address[:4], 16),
            "pci_bus_id": int(address[5:7], 16),
        }
        for address, unique_id in gpus
    ]
    return {"masks": [None] * len(_MASKS), "devices": devices}
