"""The machine behind each of simulate()'s counts: its driver's files and its children's answers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from uuid import NAMESPACE_OID, uuid5

_GIB = 1 << 30


class Model:
    """A snapshot under construction: a server with two NUMA nodes."""

    def __init__(self, snapshot: dict[str, Any]) -> None:
        self.snapshot = snapshot
        self.files: dict[str, str] = snapshot["files"]
        self.links: dict[str, str] = snapshot["links"]
        self._functions = 0

    def write(self, folder: str, **contents: object) -> None:
        self.files.update({f"{folder}/{name}": f"{text}\n" for name, text in contents.items()})

    def nodes(self, *names: str) -> None:
        self.files.update({f"dev/{name}": "" for name in names})

    def link(self, path: str, target: str) -> None:
        self.links[path] = "../" * path.count("/") + target

    def answer(self, target: str, value: object) -> None:
        self.snapshot["answers"][f"lazyaccel._backends.{target}"] = {"value": value}

    def cards(self, count: int, vendor: int, device: int, kind: int, driver: str) -> list[str]:
        """Plug cards into the PCI bus, and return their addresses."""
        addresses = []
        for number in range(count):
            domain, slot = divmod(self._functions, 0xE0)
            self._functions += 1
            address = f"{domain:04x}:{0x10 + slot:02x}:00.0"
            folder = _pci(address)
            self.write(folder, vendor=f"{vendor:#06x}", device=f"{device:#06x}")
            self.write(folder, numa_node=2 * number // count, **{"class": f"{kind:#08x}"})
            self.write(folder, uevent=f"DRIVER={driver}\nPCI_SLOT_NAME={address}")
            self.link(f"{folder}/driver", f"sys/bus/pci/drivers/{driver}")
            self.link(f"sys/bus/pci/drivers/{driver}/{address}", folder)
            addresses.append(address)
        return addresses


def _pci(address: str) -> str:
    return f"sys/bus/pci/devices/{address}"


def _cuda(model: Model, count: int) -> None:
    name, version, proc = "NVIDIA H100 80GB HBM3", "580.65.06", "proc/driver/nvidia"
    model.write("sys/module/nvidia", version=version)
    model.write("sys/module/nvidia_uvm", initstate="live")
    model.write(
        proc,
        version=f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}",
        params="ModifyDeviceFiles: 1",
    )
    model.nodes("nvidiactl", "nvidia-uvm", *(f"nvidia{minor}" for minor in range(count)))
    gpus = []
    for minor, address in enumerate(model.cards(count, 0x10DE, 0x2330, 0x030200, "nvidia")):
        uuid = f"GPU-{uuid5(NAMESPACE_OID, f'cuda {minor}')}"
        model.write(
            f"{proc}/gpus/{address}",
            information=f"Model: \t\t {name}\nGPU UUID: \t {uuid}\nBus Location: \t {address}\n"
            f"Device Minor: \t {minor}\nGPU Excluded:\t No",
        )
        gpus.append(
            {
                "name": name,
                "uuid": uuid,
                "memory": 80 * _GIB,
                "pci_address": address,
                "minor": minor,
                "capability": [9, 0],
                "instances": None,
            }
        )
    model.answer(
        "cuda._in_child:ask_nvml", {"driver_version": version, "gpus": gpus, "unreachable": []}
    )


MODELS: dict[str, Callable[[Model, int], None]] = {"cuda": _cuda}
