"""What doctor finds wrong with NVIDIA's driver."""

import os
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from ...._backends import _missing
from ...._backends.cuda import _libcuda, _mask, _nvml, _scan
from ...._host import files, pci
from ...._records import Build, Device, Inventory
from ...environment import installers
from .._cards import idle_cards, no_device, switched_off
from .._contract import Finding
from . import _builds, _cures
from ._cures import REMEDIES, WSL_LIBRARIES, how_to_get_libcuda, how_to_match, how_to_revive

_UVM = "/dev/nvidia-uvm"
#: NVML's reasons why CUDA cannot use a listed GPU: words that follow the GPU's name, and the cure.
OBSTACLES = {
    "unlicensed": (
        "is a virtual GPU without a licence, so it soon slows down and then refuses CUDA",
        "Put the licence server's token in /etc/nvidia/ClientConfigToken, and restart "
        "nvidia-gridd. `nvidia-smi -q` shows the licence's state.",
    ),
    "no-fabric": (
        "waits for its NVLink fabric, so CUDA fails with error 802",
        _cures.START_THE_FABRIC,
    ),
    "prohibited": (
        "is in the compute mode that prohibits every CUDA process",
        "Run `sudo nvidia-smi --compute-mode=DEFAULT`.",
    ),
    "taken": (
        "is in exclusive mode, and another process has it",
        "Wait for the process that `nvidia-smi` shows, or use another GPU. To share it, run "
        "`sudo nvidia-smi --compute-mode=DEFAULT`.",
    ),
}
_WITHOUT_THE_STUB = (
    "It is only for linking, and every call to it fails with error 34. Take its folder out of "
    "LD_LIBRARY_PATH and /etc/ld.so.conf.d, and remove any link to it named libcuda.so.1."
)
# Snapshots from before 0.3.0 hold no "cause" beside NVML's error.
_CAUSES_IN_OLD_SNAPSHOTS = {"cannot be imported": "no-bindings", "version mismatch": "mismatch"}


def diagnose(inventory: Inventory, builds: Sequence[Build]) -> Iterator[Finding]:
    if inventory.devices and not isinstance(inventory, _scan.Gpus):
        return  # A framework has computed on them, perhaps with another vendor's driver.
    found = list(_library(inventory)) if inventory.devices else []
    if isinstance(inventory, _scan.Gpus) and inventory.is_detailed:
        if "gpus" in (_nvml.answer().value or {}):
            found += [*_lost(inventory), *_obstacles(inventory)]
        else:
            found += _without_nvml(is_explained=any(each.is_fault for each in found))
    if inventory.unordered and not any(each.is_fault for each in found):
        found.append(_unknown_order())
    yield from found
    if inventory.devices:
        yield from _idle_cards()
        yield from _builds.too_new(inventory, builds)
        yield from _uvm_node()
    else:
        yield from _without_gpus(inventory, builds)


def _library(inventory: Inventory) -> Iterator[Finding]:
    library = _libcuda.find()
    is_suspect = _libcuda.mismatch(library, inventory) or (library.release and _libcuda.is_wsl())
    looks_sound = library.state == "found" and not is_suspect and _scan.vouched_for(inventory)
    if why := not looks_sound and _libcuda.unusable(inventory):  # That may start the driver.
        if library.state == "missing":
            code, advice = "library-missing", how_to_get_libcuda()
        elif library.state == "stub":
            code, advice = "library-stub", _cures.how_to_prefer_mounted() or _WITHOUT_THE_STUB
        else:
            code, advice = "library-mismatch", how_to_match()
        driver = f"Driver {inventory.driver_version}" if inventory.driver_version else "The driver"
        yield Finding("cuda", code, f"{driver} offers a GPU, but a program {why}.", advice)
    elif library.state != "found":
        problem = f"libcuda was not checked: {library.detail}."
        advice = "Run `lazyaccel verify` on that machine to see whether CUDA starts."
        yield Finding("cuda", "library-unknown", problem, advice, is_fault=False)


def _named(gpu: Device) -> str:
    return f"the {gpu.name or 'GPU'}" + (f" at {gpu.pci_address}" if gpu.pci_address else "")


def _lost(inventory: _scan.Gpus) -> Iterator[Finding]:
    """The GPUs that the driver lists and that NVML shows to be of no use."""
    # NVML also refuses the GPUs of other jobs, which is no fault.
    errors = [each for each in _nvml.answer().value["unreachable"] if each != _scan.NO_PERMISSION]
    for gpu, error in zip_longest(inventory.dead, errors):
        problem = f"The driver lists {_named(gpu) if gpu else 'a GPU'}, but NVML cannot reach it, "
        problem += f"and so neither can CUDA ({error})." if error else "and so neither can CUDA."
        # Where files list this process's GPUs, one that is not among them is another job's.
        is_ours = bool(gpu or _missing.platform_without_files())
        if not is_ours:
            problem += " It is not among this process's GPUs."
        advice = how_to_revive([gpu.pci_address] if gpu and gpu.pci_address else [])
        yield Finding("cuda", "lost", problem, advice, is_ours)
    undivided = [gpu.device for gpu in inventory.gpus if gpu.instances == ()]
    # Where no GPU is left, the inventory keeps only the lost ones.
    for gpu in undivided if inventory.gpus else inventory.lost[len(inventory.dead) :]:
        problem = f"MIG mode is on for {_named(gpu)}, and this process may use no instance of it."
        yield Finding("cuda", "mig", problem, REMEDIES["mig"])


def _obstacles(inventory: Inventory) -> Iterator[Finding]:
    visible = _scan.possibly_visible(inventory) if inventory.visible else []
    for entry in _nvml.answer().value["gpus"]:
        gpu = next((each for each in visible if each.physical_index == entry.get("index")), None)
        if gpu and (obstacle := entry.get("obstacle")):
            problem, advice = OBSTACLES[obstacle]
            # On a shared machine some GPU is always taken. Programs use the first one.
            is_fault = obstacle != "taken" or gpu.index == 0
            yield Finding(
                "cuda", obstacle, f"NVML says that {_named(gpu)} {problem}.", advice, is_fault
            )


def _without_nvml(is_explained: bool) -> Iterator[Finding]:
    """What it means that NVML gave no list. A faulty libcuda may have explained that already."""
    answer = _nvml.answer()
    said = answer.value or {"error": f"the NVML child {answer.failure}", "cause": "no-child"}
    error, state = said["error"], said.get("state")
    old_causes = (cause for words, cause in _CAUSES_IN_OLD_SNAPSHOTS.items() if words in error)
    cause = said["cause"] if "cause" in said else next(old_causes, None)
    if cause in ("no-bindings", "no-child"):
        advice = installers.install("nvidia-ml-py", instead_of=["pynvml", "nvidia-ml-py"])
        if cause == "no-child":
            advice = f"If it is only slow, raise LAZYACCEL_TIMEOUT. {how_to_revive()}"
        problem = f"The GPUs' health and memory are not known, because {error}."
        yield Finding("cuda", "no-details", problem, advice, is_fault=False)
    elif state == "denied" and not _libcuda.is_jetson():
        yield Finding(
            "cuda",
            "permission",
            f"The device nodes look usable, but the driver refuses this process. {error}.",
            "Look for an SELinux or AppArmor denial in the system's log, and for `nodev` on the "
            "mount of /dev. Under SELinux, a container needs `--security-opt label=disable`.",
        )
    elif cause == "mismatch" and not is_explained:
        yield Finding("cuda", "library-mismatch", f"{error}.", how_to_match())
    elif state in ("broken", "no-driver") and not is_explained and not _libcuda.is_jetson():
        yield Finding("cuda", "broken", f"The driver does not answer. {error}.", how_to_revive())


def _unknown_order() -> Finding:
    problem = "The GPUs are of mixed models, and it is not known which has which index"
    advice = f"Set {_scan.ORDER}=PCI_BUS_ID to number them as nvidia-smi does."
    if failure := _mask.driver_order().failure:
        problem += f": the child that asked the driver {failure}"
    return Finding("cuda", "no-order", f"{problem}.", advice, is_fault=False)


def _idle_cards() -> Iterator[Finding]:
    if listed := files.names(f"{_scan.PROC}/gpus"):
        cards = [c for c in _cures.worth_driving(pci.displays(_scan.VENDOR)) if c not in listed]
        yield from idle_cards("cuda", cards, ("nvidia",), lambda c: _cures.how_to_get_driver([c]))


def _without_gpus(inventory: Inventory, builds: Sequence[Build]) -> Iterator[Finding]:
    cards = pci.displays(_scan.VENDOR)
    if inventory.state == "no-driver" and cards and not _cures.worth_driving(cards):
        advice = "CUDA 11 dropped this GPU, so no driver would let today's frameworks use it."
        yield no_device("cuda", inventory, advice).replace(is_fault=False)
    elif inventory.state == "no-driver":
        yield no_device("cuda", inventory, _cures.how_to_get_driver(cards))
    elif inventory.state == "broken" and not inventory.lost:
        yield no_device("cuda", inventory, f"{how_to_revive()} {how_to_match()}")
    elif inventory.state == "unknown" and _shows_only_the_hosts_files():
        problem = (
            "The kernel has NVIDIA GPUs, but neither their nodes nor the driver's libraries are "
            "here. That is how a container looks that was started without them."
        )
        advice = f"{REMEDIES['container']} Outside a container: {how_to_get_libcuda()}"
        yield Finding("cuda", "container", problem, advice)
    elif inventory.state == "absent" and _is_unlinked_under_wsl():
        problem = f"Windows has NVIDIA's driver, but the loader does not look in {WSL_LIBRARIES}."
        yield Finding("cuda", "library-missing", problem, how_to_get_libcuda())
    elif inventory.state == "absent" and builds and _missing.platform_without_files():
        problem = f"{builds[0].package} was built for CUDA, but {inventory.reason}."
        advice = "If this machine has an NVIDIA GPU, install NVIDIA's driver in Windows."
        yield Finding("cuda", "no-driver", problem, advice, is_fault=False)
    elif inventory.state == "absent" and (builds or files.exists("/usr/bin/nvidia-smi")):
        yield from switched_off("cuda", "nvidia")


def _is_unlinked_under_wsl() -> bool:
    is_there = _libcuda.is_wsl() and files.exists(f"{WSL_LIBRARIES}/libcuda.so.1")
    return is_there and _libcuda.find().state == "missing"


def _shows_only_the_hosts_files() -> bool:
    """As in a container that leaves no mark, such as containerd's or enroot's."""
    has_no_node = files.names(f"{_scan.PROC}/gpus") and not files.numbered("/dev", "nvidia")
    return bool(has_no_node) and _libcuda.find().state == "missing"


def _uvm_node() -> Iterator[Finding]:
    if not _cures.has_uvm():
        return
    if files.can_use(_UVM):
        yield from _stale_uvm_node()
        return
    effect = "Without it nvidia-smi works and CUDA does not."
    if files.exists(_UVM):
        advice = "Make it readable and writable (mode 666), and allow it in any device cgroup."
        yield Finding("cuda", "no-uvm", f"This process may not open {_UVM}. {effect}", advice)
        return
    advice = "Run `sudo nvidia-modprobe -u -c 0`"
    advice += " on the host, then restart the container." if files.in_container() else "."
    may_appear = _scan.nodes_are_made_on_demand() and files.exists("/usr/bin/nvidia-modprobe")
    if may_appear:
        effect = "The first use of CUDA should create it."
    yield Finding("cuda", "no-uvm", f"There is no {_UVM}. {effect}", advice, not may_appear)


def _stale_uvm_node() -> Iterator[Finding]:
    """The module's major number can change at each boot, and a container's node may not follow."""
    found = files.fact("cuda.uvm_major", _uvm_major)
    listed = re.findall(r"(\d+) nvidia-uvm$", files.read("/proc/devices") or "", re.MULTILINE)
    if type(found) is int and listed and str(found) not in listed:
        problem = (
            f"{_UVM} has the major number {found}, but the kernel's nvidia-uvm has {listed[0]}."
        )
        advice = (
            f"On the host, run `sudo rm {_UVM}*` and `sudo nvidia-modprobe -u -c 0`. For a "
            "container, make its CDI file anew, as by `sudo nvidia-ctk cdi generate "
            "--output=/etc/cdi/nvidia.yaml`, and create the container again."
        )
        yield Finding("cuda", "no-uvm", problem, advice)


def _uvm_major() -> int | None:
    node = files.location(_UVM)
    if sys.platform == "win32" or not os.path.exists(node):
        return None
    status = os.stat(node)
    return os.major(status.st_rdev) if stat.S_ISCHR(status.st_mode) else None
