"""Finds AMD GPUs in the KFD topology, skipping and numbering nodes as the HSA runtime does.

Source: libhsakmt/src/topology.c in ROCm/rocm-systems, projects/rocr-runtime.
"""

import os

from ..._host import files, pci
from ..._host.cache import cached, watch_variables
from ..._host.guest import hints
from ..._records import Device, Inventory
from .. import _missing
from ..base import DTYPES

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
DXG_DETECTION = "HSA_ENABLE_DXG_DETECTION"  # Before 7.13, ROCm needs it under WSL2.
NODES = "/sys/devices/virtual/kfd/kfd/topology/nodes"
VENDOR = 0x1002
# Source: the table of processors in LLVM's AMDGPUUsage.
APUS = (
    "gfx801", "gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx115"
)  # fmt: skip
_MI300A = 0x74A0  # An APU that shares its architecture with cards, so only this PCI id shows it.
# By the beginning of an architecture's name. The first that matches holds.
# Sources: the matrix cores in ROCm's "Data types and precision support", and for the GPUs that it
# omits, Feature16BitInsts and FeatureISAVersion11_5_Common in LLVM's AMDGPU.td.
_DTYPES = (
    (("gfx94", "gfx95", "gfx120"), DTYPES),
    (("gfx908", "gfx90a", "gfx110", "gfx115"), DTYPES[:2]),
    (("gfx8", "gfx90", "gfx10"), DTYPES[:1]),
)
_ACCELERATOR_CLASS = 0x12  # where an MI300 is, having no display


class Gpus(Inventory):
    models: tuple[str | None, ...] = ()  # each device's own architecture, whatever overrides it
    nodes: tuple[int, ...] = ()  # each device's place in the topology, where there is one


def scan() -> Inventory:
    # Only AMD's own build of the module has a version; the kernel's has none.
    return _find().replace(driver_version=files.read("/sys/module/amdgpu/version") or None)


@cached
def node_overrides() -> tuple[str, ...]:
    """The variables that each override the architecture of one of this machine's nodes."""
    variables = tuple(f"{OVERRIDE}_{node}" for node in range(len(files.numbered(NODES))))
    watch_variables(variables)
    return variables


def of_model(model: str | None) -> "dict[str, hints.Any]":
    """The fields of a device that follow from its own architecture."""
    if model is None:
        return {}
    dtypes = next((dtypes for names, dtypes in _DTYPES if model.startswith(names)), None)
    return {"arch": model, "integrated": model.startswith(APUS), "dtypes": dtypes}


def _find() -> Inventory:
    gpus, withheld = gpu_nodes()
    if not gpus:
        reason = "a device cgroup denies this process every AMD GPU"
        return Inventory("denied", reason, cause="cgroup") if withheld else _without_gpus()
    if not files.can_use("/dev/kfd"):
        return _missing.denied("/dev/kfd")
    devices, models, skipped = [], [], list(withheld)
    for node, fields in gpus.items():
        render_node = f"/dev/dri/renderD{fields.get('drm_render_minor')}"
        if not files.can_use(render_node):
            # A cgroup would have withheld the whole node. File permissions fail the start instead.
            if files.exists(render_node):
                return _missing.denied(render_node)
            skipped.append(node)
            continue
        device = describe(fields)
        models.append(device.arch)
        # The runtime numbers the nodes that it keeps, CPUs among them.
        variable = f"{OVERRIDE}_{node - sum(other < node for other in skipped)}"
        variable = variable if variable in os.environ else OVERRIDE
        if (override := os.environ.get(variable)) is not None:
            device = device.replace(arch=_parse_override(override))
            if device.arch is None:
                reason = f"{variable}={override!r} stops the runtime: it is not like 10.3.0"
                return Inventory("broken", reason, variables=(variable,))
        devices.append(device)
    if not devices:
        return _missing.denied("/dev/dri/renderD*")
    nodes = tuple(node for node in gpus if node not in skipped)
    return Gpus("available", "", _numbered(devices), models=tuple(models), nodes=nodes)


def _numbered(devices: list[Device]) -> tuple[Device, ...]:
    """AMD's tools count in PCI order, unlike its runtime. Source: rocm_smi_main.cc in AMD SMI."""
    addresses = [each.pci_address for each in devices if each.pci_address]
    if len(addresses) < len(devices):
        return tuple(devices)
    order = sorted(range(len(devices)), key=lambda position: pci.bus_order(addresses[position]))
    return tuple(each.replace(physical_index=order.index(n)) for n, each in enumerate(devices))


def gpu_nodes() -> tuple[dict[int, dict[str, int]], list[int]]:
    """Each GPU node's properties, and the nodes that a device cgroup withholds."""
    gpus, withheld = {}, []
    for node in files.numbered(NODES):
        gpu_id = files.read(f"{NODES}/{node}/gpu_id")
        if gpu_id is None and files.exists(f"{NODES}/{node}/gpu_id"):
            withheld.append(node)
        elif gpu_id != "0":
            fields = parse_properties(files.read(f"{NODES}/{node}/properties") or "")
            if fields.get("simd_count"):
                gpus[node] = fields
    return gpus, withheld


def parse_properties(text: str) -> dict[str, int]:
    # simd_count 416
    # gfx_target_version 90010
    pairs = (line.partition(" ") for line in text.split("\n"))
    return {key: number for key, _, value in pairs if (number := files.number(value)) is not None}


def describe(fields: dict[str, int]) -> Device:
    version, unique_id = fields.get("gfx_target_version"), fields.get("unique_id")
    model = _arch(version // 10000, version // 100 % 100, version % 100) if version else None
    address = pci_address(fields.get("domain", 0), fields.get("location_id", 0))
    simds_per_unit = fields.get("simd_per_cu")
    device = Device(
        "rocm",
        uuid=f"GPU-{unique_id:016x}" if unique_id else None,
        pci_address=address,
        pci_id=pci.spell_id(fields.get("vendor_id"), fields.get("device_id")),
        compute_units=fields["simd_count"] // simds_per_unit if simds_per_unit else None,
        **of_model(model),
    )
    is_mi300a = model == "gfx942" and address and pci.device_id(address) == _MI300A
    return device.replace(integrated=True) if is_mi300a else device


def pci_address(domain: int, location: int) -> str | None:
    if not location:
        return None
    slot, function = f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}", location & 7
    # A partition's number stands where the function's would, and may match the audio function.
    return f"{slot}.{function if function and _is_gpu(f'{slot}.{function}') else 0}"


def _arch(major: int, minor: int, step: int) -> str:
    return f"gfx{major}{minor:x}{step:x}"


def _parse_override(text: str) -> str | None:
    parts = [files.number(part.lstrip()) for part in text.split(".")]
    match parts:
        case [int(major), int(minor), int(step)] if major < 64 and max(minor, step) < 256:
            return _arch(major, minor, step)
    return None


def _is_gpu(address: str) -> bool:
    pci_class = files.read_int(f"{pci.DEVICES}/{address}/class", 16) or 0
    return pci_class >> 16 == _ACCELERATOR_CLASS or pci.is_display(address)


def cards() -> list[str]:
    return list(filter(_is_gpu, pci.from_vendor(VENDOR)))


def _without_gpus() -> Inventory:
    every = cards()
    recent = [card for card in every if pci.driver(card) != "radeon"]
    if every and not recent:
        return Inventory("absent", f"the AMD GPU at {every[0]} is too old for ROCm")
    for card in recent:
        if pci.driver(card) == "amdgpu" and (files.exists(NODES) or not files.in_container()):
            return Inventory("no-driver", f"amdgpu offers no compute node for the GPU at {card}")
    return _missing.unusable("AMD GPU", recent, ("amdgpu",), "/dev/kfd")
