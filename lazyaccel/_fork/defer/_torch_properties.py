"""Stands for torch's _CudaDeviceProperties, which only a started runtime can make."""

from collections.abc import Mapping
from typing import Any
from uuid import UUID


class DeviceProperties:
    """It has the fields of torch's own class. One that is not known starts the runtime."""

    _cuda: Any

    def __init__(self, cuda: Any, described: Mapping[str, Any]) -> None:
        fields = {k: v for k, v in described.items() if hasattr(cuda._CudaDeviceProperties, k)}
        if "uuid" in fields:
            fields["uuid"] = _Uuid(fields["uuid"])
        vars(self).update(fields, _cuda=cuda)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(self._cuda._CudaDeviceProperties, name):
            raise AttributeError(f"'_CudaDeviceProperties' object has no attribute {name!r}")
        self._cuda.init()
        return getattr(self._cuda.get_device_properties(0), name)


class _Uuid:
    def __init__(self, text: str) -> None:
        self._uuid = UUID(text)
        self.bytes = list(self._uuid.bytes)

    def __str__(self) -> str:
        return str(self._uuid)
