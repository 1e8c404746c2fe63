"""The PCI bus as sysfs shows it, and where a device sits among the NUMA nodes and CPUs.

None of these files wakes a suspended device.
"""

from _collections_abc import Container

from .._records import Device
from . import files
from .cache import cached

DEVICES = "/sys/bus/pci/devices"
_DISPLAY_CLASS = 0x03
_NODES = "/sys/devices/system/node"
_MOST_CPUS = 1 << 16  # Linux allows 8,192. A stranger's snapshot could name billions.


def from_vendor(vendor: int) -> list[str]:
    """The addresses of a vendor's functions, in bus order."""
    return [address for address, found in _vendors().items() if found == vendor]


def displays(vendor: int) -> list[str]:
    """Those of a vendor's functions that are GPUs."""
    return list(filter(is_display, from_vendor(vendor)))


def of_models(vendor: int, models: Container[int | None]) -> list[str]:
    """Those of a vendor's functions that have one of these device ids."""
    return [address for address in from_vendor(vendor) if device_id(address) in models]


def device_id(address: str) -> int | None:
    return files.read_int(f"{DEVICES}/{address}/device", 16)


def spell_id(vendor: int | None, device: int | None) -> str | None:
    """A model as lspci writes it, such as "10de:2330"."""
    return f"{vendor:04x}:{device:04x}" if vendor and device else None


@cached
def id_at(address: str) -> str | None:
    return spell_id(files.read_int(f"{DEVICES}/{address}/vendor", 16), device_id(address))


def driver(address: str) -> str | None:
    return files.link_name(f"{DEVICES}/{address}/driver")


def is_display(address: str) -> bool:
    """Whether a function is a GPU rather than, say, its audio device or a bridge."""
    return (files.read_int(f"{DEVICES}/{address}/class", 16) or 0) >> 16 == _DISPLAY_CLASS


def is_suspended(address: str) -> bool:
    return files.read(f"{DEVICES}/{address}/power/runtime_status") in ("suspended", "suspending")


def numa_node(address: str) -> int | None:
    # The kernel writes -1 for "none", which is no plain number.
    return files.number(files.read(f"{DEVICES}/{address}/numa_node") or "")


def bus_order(address: str) -> tuple[int, str]:
    """A sort key. The domain, alone of the fields, can be longer than its usual width."""
    return len(address), address


@cached
def _vendors() -> dict[str, int | None]:
    addresses = sorted(files.names(DEVICES), key=bus_order)
    return {address: files.read_int(f"{DEVICES}/{address}/vendor", 16) for address in addresses}


def numa_node_count() -> int:
    return len(files.numbered(_NODES, "node"))


def placed(device: Device) -> Device:
    """The device with its `numa_node`, `cpus` and `pci_id`, unless its backend has given them."""
    node, cpus = _place(device.pci_address, device.numa_node)
    pci_id = device.pci_id or (id_at(device.pci_address) if device.pci_address else None)
    return device.replace(numa_node=node, cpus=device.cpus or cpus, pci_id=pci_id)


@cached
def _place(address: str | None, node: int | None) -> tuple[int | None, tuple[int, ...] | None]:
    if node is None and address:
        node = numa_node(address)
    nodes = files.numbered(_NODES, "node") if node is None else [node]
    if len(nodes) > 1:  # The kernel would call every CPU local.
        return None, None
    text = files.read(f"{_NODES}/node{nodes[0]}/cpulist") if nodes else None
    if text is None and address:
        text = files.read(f"{DEVICES}/{address}/local_cpulist")
    return node, parse_cpu_list(text or "")


@cached  # so that the devices of one node share one tuple
def parse_cpu_list(text: str) -> tuple[int, ...] | None:
    """Read a rising list such as "0-23,48-71,96". None if it is anything else."""
    cpus: list[int] = []
    for entry in text.split(","):
        low, dash, high = entry.partition("-")
        first, last = files.number(low), files.number(high if dash else low)
        if first is None or last is None or not (cpus or [-1])[-1] < first <= last < _MOST_CPUS:
            return None
        cpus += range(first, last + 1)
    return tuple(cpus)
