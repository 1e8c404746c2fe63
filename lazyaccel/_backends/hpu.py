"""Intel Gaudi. Its masks hold module ids, which are not the devices' indices."""

import os

from .._errors import LazyAccelError
from .._host import files, pci
from .._host.process import Process
from .._records import Device, Inventory, Sign
from . import _masks, _missing, _numbered, _signs
from .base import DTYPES, Backend
from .catalogue import CATALOGUE

# Sources: HabanaAI/habana-container-runtime (discover.go) for the files, and
# HabanaAI/gaudi-pytorch-bridge (device.cpp) for the masks.
# HABANA_VISIBLE_DEVICES is not one of them: the container runtime has already applied it.
_MODULES, _ONE_MODULE = "HABANA_VISIBLE_MODULES", "HLS_MODULE_ID"
VENDOR = 0x1DA3  # Intel's NPUs and others share the accel class.
# Each class folder with the prefix of its nodes, for new drivers and old.
_LAYOUTS = {"/sys/class/accel": "/dev/accel/accel", "/sys/class/habanalabs": "/dev/hl"}
# Source: the checks for Gaudi 1 in huggingface/accelerate, utils/imports.py and state.py.
_DTYPES = {"gaudi": ("bfloat16",), "gaudi2": DTYPES, "gaudi3": DTYPES}


class Modules(Inventory):
    ids: tuple[int | None, ...] = ()  # one for each device


class Hpu(Backend):
    name = "hpu"
    dist_backend = "hccl"
    masks = (_MODULES, _ONE_MODULE)

    def scan(self, details: bool) -> Inventory:
        nodes = _nodes()
        if not nodes:
            cards = pci.from_vendor(VENDOR)
            return _missing.unusable("Gaudi", cards, ("habanalabs",), "/dev/accel/accel*")
        usable = [folder for folder, node in nodes.items() if files.can_use(node)]
        if not usable:
            return _missing.denied(next(iter(nodes.values())))
        ids = tuple(files.read_int(f"{folder}/module_id") for folder in usable)
        version = files.read("/sys/module/habanalabs/version") or None
        # On a host, hl-smi's index is the node's number.
        numbers = _numbered.before_a_gap([nodes[folder] for folder in usable])
        devices = tuple(map(_describe, usable, numbers))
        return Modules("available", "", devices, version, ids=ids).with_mask_ids(ids)

    def select(self, inventory: Inventory) -> Inventory:
        assert isinstance(inventory, Modules)
        # HLS_MODULE_ID only says which card to try first. With a list, no other card is tried,
        # so one from outside the list is all that the process can get.
        if _MODULES not in os.environ:
            return super().select(inventory)
        listed = [entry.strip(_masks.SPACE) for entry in os.environ[_MODULES].split(",")]
        is_outside = os.environ.get(_ONE_MODULE, listed[0]) not in listed
        return _masks.pick(inventory, _ONE_MODULE if is_outside else _MODULES, inventory.ids)

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        ids = [device.mask_id for device in devices]
        if None in ids:
            raise LazyAccelError("a Gaudi is chosen by its module id, and the driver gives none")
        variables = {_MODULES: ",".join(map(str, ids))}
        # The bridge would otherwise take the parent's card, or this rank's entry in a list of one.
        if len(ids) == 1 or _ONE_MODULE in os.environ:
            variables[_ONE_MODULE] = str(ids[0])
        return variables

    def signs(self, process: Process) -> Sign | None:
        holding = _signs.holding(process, CATALOGUE["hpu"].libraries, _open_device)
        return holding or _signs.initialized(process, "habana_frameworks.torch.hpu")


def _nodes() -> dict[str, str]:
    """Each Gaudi's sysfs folder, with its device node."""
    for layout, node in _LAYOUTS.items():
        prefix = os.path.basename(node)
        found = {}
        for minor in files.numbered(layout, prefix):
            folder = f"{layout}/{prefix}{minor}"
            if prefix == "hl":  # The old class is Gaudi's alone, and holds the attributes itself.
                found[folder] = f"{node}{minor}"
            elif files.read_int(f"{folder}/device/vendor", 16) == VENDOR:
                found[f"{folder}/device"] = f"{node}{minor}"
        if found:
            return found
    return {}


def _describe(folder: str, number: int | None) -> Device:
    name = files.read(f"{folder}/device_type") or None
    address = files.read(f"{folder}/pci_addr") or None
    return Device(
        "hpu",
        kind="accelerator",
        name=name,
        pci_address=address,
        arch=name and name.lower(),
        physical_index=number,
        integrated=False,
        dtypes=_DTYPES.get((name or "").lower()),
    )


def _open_device(process: Process) -> str | None:
    return _signs.open_node(process, *_LAYOUTS.values())


BACKEND = Hpu()
