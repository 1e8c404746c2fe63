"""What the CUDA driver says of each GPU once it has started. It is asked in a child."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any
from uuid import UUID

from ..._host import root
from ..._records import Device
from .. import _described
from ._in_child import reached_past_the_root
from ._mask import MASK, ORDER

ANSWER = "cuda.properties"  # a key in snapshots
_MASKS = (MASK, ORDER)

# By torch's name: the CUdevice_attribute in cuda.h, and its value on simulate()'s H100.
_ATTRIBUTES = {
    "max_threads_per_block": (1, 1024),
    "shared_memory_per_block": (8, 49152),
    "warp_size": (10, 32),
    "regs_per_block": (12, 65536),
    "clock_rate": (13, 1980000),
    "multi_processor_count": (16, 132),
    "is_integrated": (18, 0),
    "pci_bus_id": (33, 0),
    "pci_device_id": (34, 0),
    "memory_clock_rate": (36, 2619000),
    "memory_bus_width": (37, 5120),
    "L2_cache_size": (38, 50 << 20),
    "max_threads_per_multi_processor": (39, 2048),
    "pci_domain_id": (50, 0),
    "major": (75, 9),
    "minor": (76, 0),
    "shared_memory_per_multiprocessor": (81, 233472),
    "regs_per_multiprocessor": (82, 65536),
    "is_multi_gpu_board": (84, 0),
    "shared_memory_per_block_optin": (97, 232448),
}
SHAPE = _described.shape(["total_memory", *_ATTRIBUTES])


def properties(devices: Sequence[Device]) -> tuple[_described.Properties, ...] | None:
    return _described.described(devices, _MASKS, ANSWER, f"{__name__}:ask_driver")


def ask_driver() -> dict[str, Any]:
    """Runs in the child."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        driver = None
    count = ctypes.c_int()
    refused = driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if root() and (refused or reached_past_the_root()):
        raise RuntimeError("the driver here is not that of LAZYACCEL_ROOT")
    return _described.answer(_MASKS, [_describe(driver, index) for index in range(count.value)])


def _describe(driver: Any, index: int) -> dict[str, Any]:
    def read(function: str, kind: Any, *arguments: int) -> Any:
        output = kind()
        if code := getattr(driver, function)(ctypes.byref(output), *arguments):
            raise RuntimeError(f"{function} failed with error {code}")
        return output

    device = read("cuDeviceGet", ctypes.c_int, index).value
    name = read("cuDeviceGetName", ctypes.c_char * 256, 256, device).value.decode()
    own, whole = (
        UUID(bytes=read(function, ctypes.c_char * 16, device).raw)
        for function in ("cuDeviceGetUuid_v2", "cuDeviceGetUuid")
    )
    return {
        "name": name,
        "gcnArchName": name,
        # They differ for a MIG instance, and which of them cudart reports is not documented.
        **(
            {"identity": f"GPU-{own}", "uuid": str(own)}
            if own == whole
            else {"identity": f"MIG-{own}"}
        ),
        "total_memory": read("cuDeviceTotalMem_v2", ctypes.c_size_t, device).value,
        **{
            field: read("cuDeviceGetAttribute", ctypes.c_int, number, device).value
            for field, (number, _) in _ATTRIBUTES.items()
        },
    }


def modelled(gpus: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The answer for simulate()'s GPUs, given as NVML lists them."""
    devices = [
        {
            **{field: value for field, (_, value) in _ATTRIBUTES.items()},
            **dict.fromkeys(["name", "gcnArchName"], gpu["name"]),
            "identity": gpu["uuid"],
            "uuid": gpu["uuid"].removeprefix("GPU-"),
            "total_memory": gpu["memory"] - (840 << 20),  # The driver keeps a part.
            "pci_domain_id": int(gpu["pci_address"][:4], 16),
            "pci_bus_id": int(gpu["pci_address"][5:7], 16),
        }
        for gpu in gpus
    ]
    return {"masks": [None] * len(_MASKS), "devices": devices}
