"""Finds AMD GPUs in the KFD topology, skipping and numbering nodes as the HSA runtime does.

Source: libhsakmt/src/topology.c in ROCm/rocm-systems, projects/rocr-runtime.
"""

import os

from ..._host import files, hints, pci
from ..._host.cache import cached, watch_variables
from ..._records import Device, Inventory
from .. import _missing
from ..base import DTYPES

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
DXG_DETECTION = "HSA_ENABLE_DXG_DETECTION"  # Before 7.13, ROCm needs it under WSL2.
_NODES = "/sys/devices/virtual/kfd/kfd/topology/nodes"
VENDOR, _PROCESSOR_VENDOR = 0x1002, 0x1022
# Source: the table of processors in LLVM's AMDGPUUsage.
_APUS = (
    "gfx801",
    "gfx902",
    "gfx909",
    "gfx90c",
    *(f"gfx{n}" for n in (1033, 1035, 1036, 1103, 115)),
)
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
_VIDEO_MEMORY_HEAPS = (1, 2)
_NAME_TABLES = ("/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids")
# For a machine whose table is old or missing. The key is the PCI device id, with the revision where
# several cards share one. Sources: amdgpu.ids in libdrm 2.4.129, and vLLM's rocm.py for 74B9.
_NAMES = {
    "738C": "AMD Instinct MI100", "7408": "AMD Instinct MI250X",
    "740C": "AMD Instinct MI250X / MI250", "740F": "AMD Instinct MI210",
    "74A0": "AMD Instinct MI300A", "74A1": "AMD Instinct MI300X", "74A2": "AMD Instinct MI308X",
    "74A5": "AMD Instinct MI325X", "74A9": "AMD Instinct MI300X HF",
    "74B5": "AMD Instinct MI300X VF", "74B9": "AMD Instinct MI325X", "75A0": "AMD Instinct MI350X",
    "75A3": "AMD Instinct MI355X", "75B0": "AMD Instinct MI350X VF",
    "75B3": "AMD Instinct MI355X VF", "73A1": "AMD Radeon Pro V620",
    "73A3": "AMD Radeon Pro W6800", "7448": "AMD Radeon Pro W7900",
    "744A": "AMD Radeon Pro W7900 Dual Slot", "745E": "AMD Radeon Pro W7800",
    "7460": "AMD Radeon Pro V710", "7470": "AMD Radeon Pro W7700",
    "7551.C0": "AMD Radeon AI PRO R9700", "150E": "AMD Radeon 890M Graphics",
    "1586.C1": "AMD Radeon 8060S Graphics", "1586.D1": "AMD Radeon 8060S Graphics",
    "73A5": "AMD Radeon RX 6950 XT", "73BF.C0": "AMD Radeon RX 6900 XT",
    "73BF.C1": "AMD Radeon RX 6800 XT", "73BF.C3": "AMD Radeon RX 6800",
    "73DF.C1": "AMD Radeon RX 6700 XT", "73DF.C5": "AMD Radeon RX 6700 XT",
    "73FF.C1": "AMD Radeon RX 6600 XT", "73FF.C7": "AMD Radeon RX 6600",
    "744C.C8": "AMD Radeon RX 7900 XTX", "744C.CC": "AMD Radeon RX 7900 XT",
    "744C.CE": "AMD Radeon RX 7900 GRE", "747E.C8": "AMD Radeon RX 7800 XT",
    "747E.FF": "AMD Radeon RX 7700 XT", "7480.C0": "AMD Radeon RX 7600 XT",
    "7480.CF": "AMD Radeon RX 7600", "7550.C0": "AMD Radeon RX 9070 XT",
    "7550.C2": "AMD Radeon RX 9070 GRE", "7550.C3": "AMD Radeon RX 9070",
    "7590.C0": "AMD Radeon RX 9060 XT", "7590.C7": "AMD Radeon RX 9060",
}  # fmt: skip


class Gpus(Inventory):
    models: tuple[str | None, ...] = ()  # each device's own architecture, whatever overrides it
    nodes: tuple[int, ...] = ()  # each device's place in the topology, where there is one


def scan(details: bool) -> Inventory:
    found = _find(details)
    # Only AMD's own build of the module has a version; the kernel's has none.
    return found.replace(driver_version=files.read("/sys/module/amdgpu/version") or None)


@cached
def node_overrides() -> tuple[str, ...]:
    """The variables that each override the architecture of one of this machine's nodes."""
    variables = tuple(f"{OVERRIDE}_{node}" for node in range(len(files.numbered(_NODES))))
    watch_variables(variables)
    return variables


def _is_apu(model: str | None) -> bool:
    return (model or "").startswith(_APUS)


def of_model(model: str | None) -> "dict[str, hints.Any]":
    """The fields of a device that follow from its own architecture."""
    if model is None:
        return {}
    dtypes = next((dtypes for names, dtypes in _DTYPES if model.startswith(names)), None)
    return {"arch": model, "integrated": _is_apu(model), "dtypes": dtypes}


def free_by_index(found: Inventory) -> dict[int | None, int | None]:
    """Each device's free bytes, by index. Masked ones are read too, for a snapshot's sake."""
    nodes = found.nodes if isinstance(found, Gpus) else ()
    return {each.index: _free(each, node) for each, node in zip(found.devices, nodes, strict=False)}


def has_only_apus() -> bool:
    """Whether every GPU is part of the processor, even where none can be used."""
    if gpus := _gpu_nodes()[0]:
        return all(_is_apu(_describe(fields).arch) for fields in gpus.values())
    # An APU shares its PCI slot with the processor's own functions, such as its USB controllers.
    slots = {address[:-1] for address in pci.from_vendor(_PROCESSOR_VENDOR)}
    return bool(cards()) and all(card[:-1] in slots for card in cards())


def _find(details: bool) -> Inventory:
    gpus, withheld = _gpu_nodes()
    if not gpus:
        if withheld:
            return Inventory(
                "denied", "a device cgroup denies this process every AMD GPU", cause="cgroup"
            )
        return _without_gpus()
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
        device = _describe(fields)
        models.append(device.arch)
        # The runtime numbers the nodes that it keeps, CPUs among them.
        variable = f"{OVERRIDE}_{node - sum(other < node for other in skipped)}"
        variable = variable if variable in os.environ else OVERRIDE
        if (override := os.environ.get(variable)) is not None:
            device = device.replace(arch=_parse_override(override))
            if device.arch is None:
                reason = f"{variable}={override!r} stops the runtime: it is not like 10.3.0"
                return Inventory("broken", reason, variables=(variable,))
        devices.append(_with_details(device, node) if details else device)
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


def _gpu_nodes() -> tuple[dict[int, dict[str, int]], list[int]]:
    """Each GPU node's properties, and the nodes that a device cgroup withholds."""
    gpus, withheld = {}, []
    for node in files.numbered(_NODES):
        gpu_id = files.read(f"{_NODES}/{node}/gpu_id")
        if gpu_id is None and files.exists(f"{_NODES}/{node}/gpu_id"):
            withheld.append(node)
        elif gpu_id != "0":
            fields = _parse_properties(files.read(f"{_NODES}/{node}/properties") or "")
            if fields.get("simd_count"):
                gpus[node] = fields
    return gpus, withheld


def _parse_properties(text: str) -> dict[str, int]:
    # simd_count 416
    # gfx_target_version 90010
    pairs = (line.partition(" ") for line in text.split("\n"))
    return {key: number for key, _, value in pairs if (number := files.number(value)) is not None}


def _describe(fields: dict[str, int]) -> Device:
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


def _with_details(device: Device, node: int) -> Device:
    folder = f"{_NODES}/{node}/mem_banks"
    banks = (files.read(f"{folder}/{bank}/properties") or "" for bank in files.numbered(folder))
    memory = sum(
        bank.get("size_in_bytes", 0)
        for bank in map(_parse_properties, banks)
        if bank.get("heap_type") in _VIDEO_MEMORY_HEAPS
    )
    return device.replace(memory=memory or None, name=_marketing_name(device))


def _free(device: Device, node: int) -> int | None:
    """The driver counts use for a whole card, so for a partition this is only a lower bound."""
    prefix = f"{pci.DEVICES}/{device.pci_address}/mem_info"
    dedicated = files.read_int(f"{prefix}_vram_total")
    total = device.memory or dedicated
    # An APU with little memory of its own is given the system's instead.
    if device.integrated and total and dedicated is not None and total > dedicated:
        used = files.read_int(f"{prefix}_gtt_used")
    elif (used := files.read_int(f"{prefix}_vram_used")) is None:
        used = files.read_int(f"{_NODES}/{node}/mem_banks/0/used_memory")  # in AMD's own module
    return max(total - used, 0) if total and used is not None else None


def _marketing_name(device: Device) -> str | None:
    """The name in libdrm's table, which is where the runtime looks it up, or else in our own."""
    address = device.pci_address or ""
    model = (pci.id_at(address) or device.pci_id or "").partition(":")[2].upper()
    revision = files.read_int(f"{pci.DEVICES}/{address}/revision", 16)
    if revision is None:
        return _NAMES.get(model)
    # 740F,\t02,\tAMD Instinct MI210
    key = f"\n{model},\t{revision:02X},\t"
    rests = ((files.read(table) or "").partition(key)[2] for table in _NAME_TABLES)
    listed = next(filter(None, rests), "").partition("\n")[0].strip()
    return listed or _NAMES.get(f"{model}.{revision:02X}") or _NAMES.get(model)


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
        if pci.driver(card) == "amdgpu" and (files.exists(_NODES) or not files.in_container()):
            return Inventory("no-driver", f"amdgpu offers no compute node for the GPU at {card}")
    return _missing.unusable("AMD GPU", recent, ("amdgpu",), "/dev/kfd")
