"""AWS Inferentia and Trainium. A device is a logical NeuronCore, which is what the mask counts."""

import os

from .._errors import LazyAccelError
from .._host import files, packages, pci
from .._host.process import Process
from .._records import Device, Inventory, Sign
from . import _masks, _missing, _signs
from .base import DTYPES, Backend
from .catalogue import CATALOGUE

_CORES, _HOW_MANY = "NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES"
_GROUPING = "NEURON_LOGICAL_NC_CONFIG"
_SYSFS = "/sys/devices/virtual/neuron_device"  # It has no link to the PCI device.
VENDOR = 0x1D0F  # Amazon's network cards and disks have it too.
# Source: aws-neuron/aws-neuron-driver, neuron_device.h and address_map.h.
_MODELS: dict[int | None, str] = {
    **dict.fromkeys(range(0x7064, 0x7068), "Inferentia"),
    0x7164: "Trainium1",
    0x7264: "Inferentia2",
    0x7364: "Trainium2",
    **dict.fromkeys((0x7564, 0x7565), "Trainium3"),
}
# For the chips that have only one.
_PCI_IDS: dict[str | None, str | None] = {
    _MODELS[model]: pci.spell_id(VENDOR, model) for model in (0x7164, 0x7264, 0x7364)
}
_PHYSICAL_CORES = {"Inferentia": 4, "Trainium1": 2, "Inferentia2": 2}
# These join their cores in pairs unless told otherwise. Source: NCC_EARG001 in Neuron's manual.
_PAIRED_CORES = {"Trainium2": 8, "Trainium3": 8}
# Source: "Data Types" and the pages on each NeuronCore in Neuron's manual.
_DTYPES: dict[str | None, tuple[str, ...]] = {
    **dict.fromkeys(_MODELS.values(), DTYPES),
    "Inferentia": DTYPES[:2],
}


class Cores(Inventory):
    # Each core's number on the host, by which AWS's scheduler names it in a pod too.
    numbers: tuple[int, ...] = ()

    @property
    def starts_at_zero(self) -> bool:
        """Whether the chips here are the host's first, so that no runtime could renumber them."""
        return self.numbers[-1] == len(self.numbers) - 1


class Neuron(Backend):
    name = "neuron"
    masks = (_CORES, _HOW_MANY)
    settings = (_GROUPING,)

    @property
    def device_type(self) -> str:  # type: ignore[override]
        has = packages.is_installed
        return "neuron" if has("torch_neuronx") and not has("torch_xla") else "xla"

    dist_backend = device_type

    def scan(self, details: bool) -> Inventory:
        chips = files.numbered("/dev", "neuron")
        usable = [chip for chip in chips if files.can_use(f"/dev/neuron{chip}")]
        if not usable:
            if known := chips or files.numbered(_SYSFS, "neuron"):
                return _missing.denied(f"/dev/neuron{known[0]}")
            cards = pci.of_models(VENDOR, _MODELS)
            return _missing.unusable("Neuron chip", cards, ("neuron-driver",), "/dev/neuron*")
        devices: list[Device] = []
        numbers: list[int] = []
        for chip in usable:
            name = files.read(f"{_SYSFS}/neuron{chip}/info/architecture/device_name")
            if not name and (cards := pci.of_models(VENDOR, _MODELS)):
                name = _MODELS[pci.device_id(cards[0])]
            if not (count := _count_cores(chip, name)):
                return Inventory("unknown", _why_uncounted(chip, name))
            core = Device("neuron", kind="accelerator", name=name, integrated=False)
            core = core.replace(dtypes=_DTYPES.get(name), pci_id=_PCI_IDS.get(name))
            devices += [core] * count
            numbers += range(chip * count, (chip + 1) * count)
        version = files.read("/sys/module/neuron/version") or None
        found = Cores("available", "", tuple(devices), version, numbers=tuple(numbers))
        return _numbered(found) if found.starts_at_zero else found

    def select(self, inventory: Inventory) -> Inventory:
        assert isinstance(inventory, Cores)
        total = len(inventory.devices)
        if _CORES in os.environ:
            variable, cores = _CORES, parse_cores(os.environ[_CORES])
            if cores is None:
                return _masks.undecided(inventory, _CORES, "it is not one rising run, like 2-5")
            named = [position for position, n in enumerate(inventory.numbers) if n in cores]
            if len(named) == cores.stop - cores.start:
                return _masks.applied(_numbered(inventory), named, {_CORES: ""})
            if not inventory.starts_at_zero:
                why = "this process has only some of the host's chips, which may be renumbered"
                return _masks.undecided(inventory, _CORES, why)
        elif _HOW_MANY in os.environ:
            if (count := files.number(os.environ[_HOW_MANY])) is None:
                return _masks.undecided(inventory, _HOW_MANY, "it is not a number")
            variable, cores = _HOW_MANY, range(count or total)
        else:
            return super().select(inventory)
        if cores.stop <= total:
            return _masks.applied(inventory, cores, {variable: ""})
        problem = f"there are only {total} cores"
        if cores.start < total:
            return _masks.undecided(inventory, variable, problem)
        return _masks.applied(inventory, (), {variable: problem})

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        found, mask = self.scan(False), parse_cores(os.environ.get(_CORES, ""))
        if isinstance(found, Cores) and not (found.starts_at_zero or mask):
            return {_HOW_MANY: str(len(devices))}  # The runtime then takes that many free cores.
        cores = sorted((mask.start if mask else 0) + (device.index or 0) for device in devices)
        if cores[-1] - cores[0] >= len(cores):
            raise LazyAccelError(f"a process's NeuronCores must be consecutive, unlike {cores}")
        return {_CORES: f"{cores[0]}-{cores[-1]}" if len(cores) > 1 else str(cores[0])}

    def signs(self, process: Process) -> Sign | None:
        return _signs.holding(process, CATALOGUE["neuron"].libraries, _open_chip)


def _numbered(found: Cores) -> Cores:
    pairs = zip(found.devices, found.numbers, strict=True)
    cores = tuple(core.replace(physical_index=number) for core, number in pairs)
    return found.replace(devices=cores).with_mask_ids(found.numbers)


def parse_cores(mask: str) -> range | None:
    """Read "3", "3-6", "3,4,5,6" or "3-5,6". None unless the cores form one rising run.

    Source: aws-neuron/aws-neuron-sdk, nrt-developer-guide.rst.
    """
    run = None
    for entry in mask.split(","):
        low, dash, high = entry.strip(_masks.SPACE).partition("-")
        first, last = files.number(low), files.number(high if dash else low)
        if first is None or last is None or last < first or (run and first != run.stop):
            return None
        run = range(run.start if run else first, last + 1)
    return run


def _count_cores(chip: int, name: str | None) -> int:
    """A chip's logical cores, or 0. The driver's own core_count is for root alone."""
    if name in _PHYSICAL_CORES:
        return _PHYSICAL_CORES[name]
    physical = _PAIRED_CORES.get(name or "") or len(
        files.numbered(f"{_SYSFS}/neuron{chip}", "neuron_core")
    )
    grouping = os.environ.get(_GROUPING, "2" if name in _PAIRED_CORES else "")
    return physical // int(grouping) if grouping in ("1", "2") else 0


def _why_uncounted(chip: int, name: str | None) -> str:
    what = f"how many cores /dev/neuron{chip} ({name or 'an unnamed chip'}) offers is not known"
    if _GROUPING in os.environ:
        return f"{what} with {_masks.quote(_GROUPING)}"
    return f"{what} unless {_GROUPING} is set"


def _open_chip(process: Process) -> str | None:
    return _signs.open_node(process, "/dev/neuron")


BACKEND = Neuron()
