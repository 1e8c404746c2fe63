"""triton's NVIDIA and AMD drivers, whose native code expects a runtime that has started."""

import re
from pathlib import Path
from typing import Any

from ._intercept import Interception
from ._runtime import Runtime, UnknownError

# triton's names for a device's properties, with ours.
_NAMES = {
    "max_num_regs": "regs_per_block",
    "multiprocessor_count": "multi_processor_count",
    "warpSize": "warp_size",
    "sm_clock_rate": "clock_rate",
    "mem_clock_rate": "memory_clock_rate",
    "mem_bus_width": "memory_bus_width",
    "arch": "gcnArchName",
    "max_threads_per_sm": "max_threads_per_multi_processor",
    "cooperativeLaunch": "cooperative_launch",
}
_OVERSIZED = (10, 7)  # For this capability triton reads its shared memory from another attribute.


def adapt(driver: Any) -> None:
    is_hip = hasattr(driver, "HIPUtils")
    utils_class = getattr(driver, "HIPUtils" if is_hip else "CudaUtils", None)
    if utils_class is None:
        return
    runtime = Runtime("rocm" if is_hip else "cuda")
    shared_memory = "shared_memory_per_block" if is_hip else "shared_memory_per_block_optin"
    names = {**_NAMES, "max_shared_mem": shared_memory}

    def capability(index: int, /) -> tuple[int, int]:
        device = runtime.properties(index)
        return device["major"], device["minor"]

    def properties(index: int, /) -> dict[str, object]:
        device, keys = runtime.properties(index), _keys(driver)
        if (
            not keys
            or any(names.get(k) not in device for k in keys)
            or capability(index) == _OVERSIZED
        ):
            raise UnknownError
        return {key: device[names[key]] for key in keys}

    def adapt_utils(utils: object) -> None:
        # A launch follows load_binary, and must not be slowed.
        for name in vars(utils).keys() - {"launch", "build_signature_metadata"}:
            runtime.use(utils, name)
        runtime.answer(utils, "get_device_properties", properties)
        runtime.answer(utils, "get_device_capability", capability)
        runtime.answer(utils, "get_current_device", runtime.current_device)

    def initialize(method: Interception, utils: object, *arguments: Any, **named: Any) -> None:
        method.original(utils, *arguments, **named)  # It builds the native code.
        if not runtime.has_started():
            adapt_utils(utils)

    Interception(utils_class, "__init__", initialize)
    if hasattr(utils_class, "instance"):
        adapt_utils(utils_class.instance)
    runtime.answer(driver, "_cuda_driver_is_active", lambda: runtime.count() > 0)


def _keys(driver: Any) -> list[str]:
    """Which properties this version gives, according to the C source that it builds."""
    try:
        source = Path(driver.__file__).with_suffix(".c").read_text(encoding="utf-8")
    except OSError:
        return []
    result = re.search(r"\*getDeviceProperties\(.*?Py_BuildValue\((.*?);", source, re.DOTALL)
    return re.findall(r'"(\w+)"', result[1]) if result else []
