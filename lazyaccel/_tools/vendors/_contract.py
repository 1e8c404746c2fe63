"""What a backend gives the tools. Plugins are written against this too."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from traceback import StackSummary
from typing import Any, Protocol, TypeVar

from ..._errors import InitError
from ..._records import Build, Device, Inventory, Record

TEXT, NUMBER = (str, type(None)), (int, type(None))  # shapes of a field that may be null
NOT_LISTED = {"value": {"error": "the snapshot does not hold its runtime's answer"}}
Chip = TypeVar("Chip")


class Finding(Record):
    """What is wrong and what to do. It is a fault if it keeps an accelerator from being used."""

    backend: str | None
    code: str  # for programs, such as "not-built"
    problem: str
    advice: str
    is_fault: bool = True
    package: str | None = None  # if it is about one package's build


class Report(Protocol):
    def __call__(self, stack: StackSummary | None = None, *, certain: bool) -> None:
        """Called inside the call that starts the runtime, or that may, on the caller's thread.

        Where that could deadlock, it is called from elsewhere, with the caller's `stack`.
        """


class Trap:
    """Catches the very call that starts a runtime.

    `arm` and `stand_in` raise OSError, with the reason, where they cannot work.
    """

    #: What answers the same question, by the function that the culprit called: its module and
    #: name, such as "torch.cuda.is_available", or its name alone if it is native.
    advice: Mapping[str, str] = {}

    def __init__(self, report: Report) -> None:
        self.report = report
        #: A stand-in calls this with the name of each call that it refuses for want of a start.
        self.refused: Callable[[str], None] = lambda call: None

    def arm(self) -> None:
        """Watch the real runtime, without changing what it does."""
        raise NotImplementedError

    def disarm(self) -> None:
        """Give up what `arm` took that others may want."""
        raise NotImplementedError

    def imported(self, module: str) -> None:
        """A module has just been imported while this was armed."""

    def stand_in(self) -> None:
        """Take the driver's place for good, in a disposable child."""
        raise NotImplementedError


class Model:
    """A snapshot under construction: a server with two NUMA nodes. Paths have no leading slash."""

    GPU, ACCELERATOR = 0x030200, 0x120000  # PCI classes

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

    def answer(self, key: str, value: object) -> None:
        self.snapshot["answers"][key] = {"value": value}

    def pci(self, address: str) -> str:
        return f"sys/bus/pci/devices/{address}"

    def cards(self, count: int, vendor: int, device: int, kind: int, driver: str) -> list[str]:
        """Plug cards into the PCI bus, and return their addresses."""
        return self.mixed_cards([device] * count, vendor, kind, driver)

    def mixed_cards(self, devices: Sequence[int], vendor: int, kind: int, driver: str) -> list[str]:
        """Like `cards`, given each card's PCI device id."""
        addresses, count = [], len(devices)
        for number, device in enumerate(devices):
            domain, slot = divmod(self._functions, 0xE0)
            self._functions += 1
            address = f"{domain:04x}:{0x10 + slot:02x}:00.0"
            folder = self.pci(address)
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
        self.write(f"{self.pci(address)}/drm/renderD{minor}", dev=f"226:{minor}")
        return minor


class BackendTools(Record):
    """What `Backend.tools()` returns. Each field is optional. See docs/plugins.md."""

    #: doctor's advice, by a finding's code.
    remedies: Mapping[str, str] = {}
    #: doctor's other findings, given the detailed scan under its masks, and the builds for it.
    diagnose: Callable[[Inventory, Sequence[Build]], Iterable[Finding]] | None = None
    #: Whether all its hardware here, usable or not, is part of the processor.
    is_integrated: Callable[[], bool] | None = None
    #: In verify's child: start the runtime, and give each device's name, uuid and pci_address.
    list_devices: Callable[[], list[dict[str, str | None]]] | None = None
    #: In verify's child: use the runtime. True means a use that must break after a bad fork.
    use_runtime: Callable[[], bool] | None = None
    #: Lays out the files of so many devices, for `simulate`.
    model: Callable[[Model, int], None] | None = None
    #: The settings that a stranger's snapshot may set, since they load no code.
    inert_settings: tuple[str, ...] = ()
    #: What each of its answers and facts in a snapshot must look like.
    shapes: Mapping[str, Any] = {}
    #: The "answers" and "facts" of a snapshot that has only files.
    unasked: Mapping[str, Mapping[str, Any]] = {}
    #: For `watch` and check-import.
    trap: type[Trap] | None = None
    #: For verify: the likely cause of an error from `list_devices`, and its cure; or "".
    explain: Callable[[InitError], str] | None = None
    #: For doctor: whether a build has code for a device, or None if that is not known.
    can_run: Callable[[Build, Device], bool | None] | None = None
    #: For doctor: what to install in place of a build, so as to run on these devices.
    suggest_build: Callable[[Inventory, Build], str] | None = None
    #: For the report: the newest version of the vendor's toolkit that the driver runs.
    newest_toolkit: Callable[[Inventory], str | None] | None = None
    #: Like `model`, given the name of each device's model. It raises ValueError for an unknown one.
    named_model: Callable[[Model, Sequence[str]], None] | None = None
    #: For doctor: whether the runtime refuses a mask whose entries are not in rising order.
    mask_must_rise: bool = False


def listing_of(gpu: Mapping[str, Any]) -> Any:
    """The shape of a runtime's list of GPUs, as it is asked on Windows and WSL2."""
    return {"gpus": [gpu], "mask?": TEXT}, {"error": str}


def look_up(names: Sequence[str], chips: Mapping[str, Chip]) -> list[Chip]:
    """The row of a vendor's table for each model that `simulate` was asked for."""
    for name in names:
        if name not in chips:
            raise ValueError(f"cannot simulate the model {name!r}: choose from {', '.join(chips)}")
    return [chips[name] for name in names]
