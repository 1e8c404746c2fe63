"""Stands for torch's _CudaDeviceProperties, which only a started runtime can make."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NoReturn
from uuid import UUID

_IN_REPR = (
    *("name", "major", "minor", "gcnArchName", "total_memory", "multi_processor_count", "uuid"),
    *("pci_bus_id", "pci_device_id", "pci_domain_id", "L2_cache_size"),
)


class DeviceProperties:
    """It has the fields of this torch's own class, and is taken for one by `isinstance`."""

    __slots__ = ("__dict__", "__weakref__", "_torch")
    _torch: Any

    def __init__(self, torch: Any, described: Mapping[str, Any]) -> None:
        object.__setattr__(self, "_torch", torch)
        vars(self).update({k: v for k, v in described.items() if hasattr(self.__class__, k)})
        if "uuid" in vars(self):
            vars(self)["uuid"] = _uuid(described["uuid"])

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._torch.cuda._CudaDeviceProperties

    def __getattr__(self, name: str) -> object:
        """A field that lazyaccel does not know comes from torch, which starts the runtime."""
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"'_CudaDeviceProperties' object has no attribute {name!r}")
        return getattr(self._real(), name)

    def _real(self) -> object:
        cuda = self._torch.cuda
        cuda.init()
        # A mask set meanwhile may have given the device another index.
        for real in map(cuda.get_device_properties, range(cuda.device_count())):
            if self == real:
                return real
        raise RuntimeError(f"this {self.name} cannot be read further, since a mask now hides it")

    def __eq__(self, other: object) -> bool:
        """torch has one object for each device, so a device's properties equal each other."""
        if not isinstance(other, self.__class__):
            return NotImplemented
        return all(str(getattr(other, k)) == str(v) for k, v in vars(self).items() if k in _IN_REPR)

    def __hash__(self) -> int:
        return hash(vars(self).get("name"))

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"{name!r} of '_CudaDeviceProperties' object cannot be changed")

    __delattr__ = __setattr__

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("cannot pickle 'torch._C._CudaDeviceProperties' object")

    def __repr__(self) -> str:
        fields = {name: getattr(self, name) for name in _IN_REPR if hasattr(self.__class__, name)}
        if not self._torch.version.hip:
            fields.pop("gcnArchName", None)
        return (
            f"_CudaDeviceProperties({', '.join(f'{k}={_shown(k, v)}' for k, v in fields.items())})"
        )


def _shown(name: str, value: Any) -> str:
    if name in ("total_memory", "L2_cache_size"):
        return f"{value >> 20}MB"
    return f"'{value}'" if isinstance(value, str) else str(value)


class _Uuid:
    def __init__(self, text: str) -> None:
        self._text, self.bytes = text, list(UUID(text).bytes)

    def __str__(self) -> str:
        return self._text


_uuid = cache(_Uuid)  # As in torch, a device has one, which is equal only to itself.
