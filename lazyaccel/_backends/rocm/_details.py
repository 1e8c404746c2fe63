"""What only `devices()` and `free_memory()` read of AMD GPUs: names, memory and links."""

from ..._host import files, pci
from ..._records import Device, Inventory
from ._scan import NODES, Gpus, describe, gpu_nodes, parse_properties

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


def detailed(found: Gpus) -> Gpus:
    nodes = gpu_nodes()[0]
    hives: dict[int | None, set[str]] = {}  # the GPUs that xGMI joins
    for fields in nodes.values():
        if address := describe(fields).pci_address:
            hives.setdefault(fields.get("hive_id"), set()).add(address)
    devices = []
    for device, node in zip(found.devices, found.nodes, strict=True):
        hive = nodes.get(node, {}).get("hive_id")
        others = hives.get(hive, set()) - {device.pci_address} if hive else ()
        peers = None if hive is None else tuple(sorted(others, key=pci.bus_order))
        devices.append(device.replace(name=_name(device), memory=_memory(node), peers=peers))
    return found.replace(devices=tuple(devices))


def _memory(node: int) -> int | None:
    folder = f"{NODES}/{node}/mem_banks"
    texts = (files.read(f"{folder}/{bank}/properties") or "" for bank in files.numbered(folder))
    banks = map(parse_properties, texts)
    video = (bank for bank in banks if bank.get("heap_type") in _VIDEO_MEMORY_HEAPS)
    return sum(bank.get("size_in_bytes", 0) for bank in video) or None


def free_memory(found: Inventory) -> tuple[int | None, ...]:
    nodes = found.nodes if isinstance(found, Gpus) else ()
    # Masked devices are read too, for a snapshot's sake.
    free = {each.index: _free(each, node) for each, node in zip(found.devices, nodes, strict=False)}
    return tuple(free.get(device.index) for device in found.visible)


def _free(device: Device, node: int) -> int | None:
    """The driver counts use for a whole card, so for a partition this is only a lower bound."""
    prefix = f"{pci.DEVICES}/{device.pci_address}/mem_info"
    dedicated = files.read_int(f"{prefix}_vram_total")
    total = device.memory or dedicated
    # An APU with little memory of its own is given the system's instead.
    if device.integrated and total and dedicated is not None and total > dedicated:
        used = files.read_int(f"{prefix}_gtt_used")
    elif (used := files.read_int(f"{prefix}_vram_used")) is None:
        used = files.read_int(f"{NODES}/{node}/mem_banks/0/used_memory")  # in AMD's own module
    return max(total - used, 0) if total and used is not None else None


def _name(device: Device) -> str | None:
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
