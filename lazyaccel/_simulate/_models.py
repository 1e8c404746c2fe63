"""The machine behind each of simulate()'s counts: its driver's files and its children's answers."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from typing import Any
from uuid import NAMESPACE_OID, uuid5

_GIB = 1 << 30
_3D_CONTROLLER, _ACCELERATOR = 0x030200, 0x120000  # PCI classes


class Model:
    """A snapshot under construction: a server with two NUMA nodes."""

    def __init__(self, snapshot: dict[str, Any]) -> None:
        self.snapshot = snapshot
        self.files: dict[str, str] = snapshot["files"]
        self.links: dict[str, str] = snapshot["links"]
        self._functions = 0
        self._render_minors = itertools.count(128)
        # The real CPUs, so that a process can be bound to its device's node.
        cpus = os.cpu_count() or 1
        self.write("sys/devices/system/node/node0", cpulist=f"0-{(cpus - 1) // 2}")
        self.write("sys/devices/system/node/node1", cpulist=f"{cpus // 2}-{cpus - 1}")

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
            self.link(f"{folder}/driver", f"sys/bus/pci/drivers/{driver}")
            self.link(f"sys/bus/pci/drivers/{driver}/{address}", folder)
            addresses.append(address)
        return addresses

    def render_node(self, address: str) -> int:
        """Give a card the next /dev/dri/renderD, and return its minor."""
        minor = next(self._render_minors)
        self.nodes(f"dri/renderD{minor}")
        self.write(f"{_pci(address)}/drm/renderD{minor}", dev=f"226:{minor}")
        return minor


def _pci(address: str) -> str:
    return f"sys/bus/pci/devices/{address}"


def _cuda(model: Model, count: int) -> None:
    name, version, proc = "NVIDIA H100 80GB HBM3", "580.65.06", "proc/driver/nvidia"
    model.write("sys/module/nvidia", version=version)
    model.write(
        proc,
        version=f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}",
        params="ModifyDeviceFiles: 1",
    )
    model.nodes("nvidiactl", "nvidia-uvm", *(f"nvidia{minor}" for minor in range(count)))
    gpus = []
    for minor, address in enumerate(model.cards(count, 0x10DE, 0x2330, _3D_CONTROLLER, "nvidia")):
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
    library = {"state": "found", "path": f"/usr/lib/libcuda.so.{version}", "cuda_version": "13.0"}
    model.answer("cuda._libcuda:examine", library)


def _rocm(model: Model, count: int) -> None:
    nodes = "sys/devices/virtual/kfd/kfd/topology/nodes"
    model.nodes("kfd")
    model.files["usr/share/libdrm/amdgpu.ids"] = "1.0.0\n74A1,\t00,\tAMD Instinct MI300X\n"
    for cpu in (0, 1):
        model.write(f"{nodes}/{cpu}", gpu_id=0, properties="cpu_cores_count 48\nsimd_count 0")
    for number, address in enumerate(model.cards(count, 0x1002, 0x74A1, _ACCELERATOR, "amdgpu")):
        domain, bus, _ = address.split(":")
        properties = {
            "simd_count": 1216,
            "gfx_target_version": 90402,
            "domain": int(domain, 16),
            "location_id": int(bus, 16) << 8,
            "drm_render_minor": model.render_node(address),
            "unique_id": uuid5(NAMESPACE_OID, f"rocm {number}").int >> 64,
        }
        node = f"{nodes}/{2 + number}"
        model.write(_pci(address), revision="0x00")
        model.write(
            node,
            gpu_id=1000 + number,
            properties="\n".join(f"{key} {value}" for key, value in properties.items()),
        )
        model.write(f"{node}/mem_banks/0", properties=f"heap_type 1\nsize_in_bytes {192 * _GIB}")


def _xpu(model: Model, count: int) -> None:
    for address in model.cards(count, 0x8086, 0xE20B, _3D_CONTROLLER, "xe"):
        model.render_node(address)


def _hpu(model: Model, count: int) -> None:
    for minor, address in enumerate(model.cards(count, 0x1DA3, 0x1020, _ACCELERATOR, "habanalabs")):
        model.nodes(f"accel/accel{minor}", f"accel/accel_controlD{minor}")
        model.link(f"sys/class/accel/accel{minor}/device", _pci(address))
        model.write(_pci(address), module_id=minor, device_type="GAUDI2", pci_addr=address)


def _npu(model: Model, count: int) -> None:
    model.cards(count, 0x19E5, 0xD802, _ACCELERATOR, "devdrv_device_driver")
    model.nodes("davinci_manager", *(f"davinci{minor}" for minor in range(count)))


def _neuron(model: Model, count: int) -> None:
    if count % 2:
        raise ValueError(f"neuron counts cores, and a chip has two: {count} must be even")
    for chip, _ in enumerate(model.cards(count // 2, 0x1D0F, 0x7264, 0x088000, "neuron-driver")):
        model.nodes(f"neuron{chip}")
        folder = f"sys/devices/virtual/neuron_device/neuron{chip}/info/architecture"
        model.write(folder, device_name="Inferentia2")


def _tpu(model: Model, count: int) -> None:
    for group, address in enumerate(model.cards(count, 0x1AE0, 0x0063, 0xFF0000, "vfio-pci")):
        model.nodes("vfio/vfio", f"vfio/{group}")
        model.link(f"{_pci(address)}/iommu_group", f"sys/kernel/iommu_groups/{group}")


def _mps(model: Model, count: int) -> None:
    if count > 1:
        raise ValueError(f"mps cannot be {count}: a Mac has one GPU")
    model.snapshot["platform"] = "darwin"
    model.snapshot["facts"] |= {
        "mps.kernel": "Darwin Kernel Version 24.1.0: root:xnu/RELEASE_ARM64_T8112",
        "mps.chip": ["Apple M2", 16 * _GIB],
    }


def _opencl(model: Model, count: int) -> None:
    model.snapshot["facts"]["opencl.drivers"] = ["libSimulatedOpenCL.so"]
    model.snapshot["modules"]["pyopencl"] = True
    devices = [{"kind": "gpu", "name": "Simulated OpenCL GPU", "memory": 8 * _GIB}] * count
    model.answer(
        "opencl._runtime:list_devices", {"devices": devices, "driver_version": "1.0", "errors": []}
    )


MODELS: dict[str, Callable[[Model, int], None]] = {
    "cuda": _cuda,
    "rocm": _rocm,
    "xpu": _xpu,
    "hpu": _hpu,
    "npu": _npu,
    "neuron": _neuron,
    "tpu": _tpu,
    "mps": _mps,
    "opencl": _opencl,
}
