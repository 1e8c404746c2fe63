"""torch.cuda, on CUDA and ROCm. Its other questions, and torch.accelerator's, are made of these."""

import sys
from typing import Any

from ._runtime import Runtime, UnknownError
from ._torch_properties import DeviceProperties


def adapt(cuda: Any) -> None:
    torch = sys.modules["torch"]
    if not hasattr(
        getattr(torch, "_C", None), "_cuda_getDeviceCount"
    ):  # a build for another device
        return
    runtime = Runtime("rocm") if torch.version.hip else Runtime("cuda", torch.version.cuda)

    def current_device() -> int:
        if not runtime.count():
            raise UnknownError
        return 0  # Choosing another starts the runtime.

    def get_device_properties(device: object = None) -> DeviceProperties:
        index = cuda._get_device_index(device, optional=True)
        return DeviceProperties(cuda, runtime.properties(index))

    runtime.answer(torch._C, "_cuda_getDeviceCount", runtime.count)
    # Before the start torch counts with a management library, even where the runtime would fail.
    runtime.answer(cuda, "device_count", lambda: len(runtime.visible()))
    runtime.answer(cuda, "current_device", current_device)
    runtime.answer(cuda, "get_device_properties", get_device_properties)
