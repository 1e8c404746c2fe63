"""What doctor finds wrong with NVIDIA's driver, and with a build that is too new for it."""

import os
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from ...._backends import _missing, cuda
from ...._backends.cuda import _libcuda, _mask, _nvml, _scan
from ...._backends.cuda._scan import major
from ...._host import files, pci
from ...._records import Build, Device, Inventory
from ...environment import installers
from .._cards import how_to_allow, idle_cards
from .._contract import Finding
from ._cures import (
    REMEDIES,
    START_THE_FABRIC,
    WSL_LIBRARIES,
    capabilities,
    capability_at,
    driver_cuda,
    has_uvm,
    how_to_get_driver,
    how_to_get_libcuda,
    how_to_match,
    how_to_prefer_mounted,
    how_to_revive,
    how_to_upgrade,
    is_antique,
    replacement,
)

_UVM = "/dev/nvidia-uvm"


#: NVML's reasons why CUDA cannot use a listed GPU: words that follow the GPU's name, and the cure.
OBSTACLES = {
    "unlicensed": (
        "is a virtual GPU without a licence, so it soon slows down and then refuses CUDA",
        "Put the licence server's token in /etc/nvidia/ClientConfigToken, and restart "
        "nvidia-gridd. `nvidia-smi -q` shows the licence's state.",
    ),
    "no-fabric": ("waits for its NVLink fabric, so CUDA fails with error 802", START_THE_FABRIC),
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
        yield from list(_too_new(inventory, builds)) or _bindings_too_new(inventory)
        yield from _uvm_node()
    else:
        yield from _without_gpus(inventory, builds)


def _library(inventory: Inventory) -> Iterator[Finding]:
    library = _libcuda.find()
    if library.state == "missing":
        problem = f"The driver offers a GPU, but its library cannot be loaded: {library.detail}."
        yield Finding("cuda", "library-missing", problem, how_to_get_libcuda())
    elif library.state == "stub":
        yield Finding(
            "cuda",
            "library-stub",
            f"The loader's libcuda is {library.path}, the toolkit's stub. It is only for linking, "
            "and every call to it fails with error 34.",
            how_to_prefer_mounted()
            or "Take the stub's folder out of LD_LIBRARY_PATH and /etc/ld.so.conf.d, and remove "
            "any link to it named libcuda.so.1.",
        )
    elif library.state != "found":
        problem = f"libcuda was not checked: {library.detail}."
        advice = "Run `lazyaccel verify` on that machine to see whether CUDA starts."
        yield Finding("cuda", "library-unknown", problem, advice, is_fault=False)
    elif library.release and _libcuda.is_wsl():
        problem = f"{library.path} is the Linux driver's libcuda, and WSL needs the Windows one."
        yield Finding("cuda", "library-mismatch", problem, how_to_match())
    elif why := _libcuda.mismatch(library, inventory):
        problem = (
            f"libcuda {library.release} ({library.path}) does not match the kernel module, "
            f"{inventory.driver_version}: {why}."
        )
        yield Finding("cuda", "library-mismatch", problem, how_to_match())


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
    listed = files.names(f"{_scan.PROC}/gpus")
    # An antique beside a newer card is only there for the screen.
    cards = [c for c in pci.displays(_scan.VENDOR) if not is_antique(capability_at(c))]
    if listed:
        cards = [card for card in cards if card not in listed]
        yield from idle_cards("cuda", cards, ("nvidia",), lambda card: how_to_get_driver([card]))


def _too_new(inventory: Inventory, builds: Sequence[Build]) -> Iterator[Finding]:
    gpus = _scan.possibly_visible(inventory)
    for build in builds:
        # No driver would help one that has no code for the GPU.
        if not build.toolkit or cuda.no_code(build, gpus):
            continue
        if objection := _libcuda.too_new(inventory, build.toolkit):
            upgrade = how_to_upgrade(inventory, major(build.toolkit) or 0)
        elif objection := _ptx_too_new(build, gpus):
            upgrade = f"{how_to_upgrade(inventory, 0)} to one for CUDA {build.toolkit}"
        else:
            continue
        advice, needed = replacement(inventory, build)
        advice = f"{advice} " if advice and needed <= driver_cuda(inventory) else ""
        advice += f"To keep this build, {upgrade}."
        if _has_forward_compatibility(inventory):
            advice += " On a data-centre GPU, NVIDIA's cuda-compat package also serves."
        problem = f"{build.package} {objection}."
        yield Finding("cuda", "build-too-new", problem, advice, package=build.package)


def _bindings_too_new(inventory: Inventory) -> Iterator[Finding]:
    version = installers.version_of("cuda-python")
    if (needed := major(version) or 0) > (runs := driver_cuda(inventory)) and needed in cuda.OLDEST:
        problem = (
            f"cuda-python {version} is for CUDA {needed}, and the driver runs only CUDA {runs}. "
            "Its driver API works, but its runtime API fails with error 35."
        )
        advice = f"{installers.install(f'cuda-python=={runs}.*')} That downgrades it. To keep it, "
        advice += f"{how_to_upgrade(inventory, needed)}."
        yield Finding("cuda", "build-too-new", problem, advice, is_fault=False)


def _has_forward_compatibility(inventory: Inventory) -> bool:
    """Whether a newer libcuda might run over this kernel module."""
    is_server = not (_libcuda.is_wsl() or _libcuda.is_jetson() or _scan.consumer_gpu(inventory))
    return files.platform() == "linux" and is_server


def _ptx_too_new(build: Build, gpus: Sequence[Device]) -> str | None:
    """A driver runs a later minor version's compiled code, but cannot compile its PTX."""
    driver = _libcuda.find().cuda_version
    compiled = build.replace(archs=tuple(a for a in build.archs or () if a.startswith("sm_")))
    in_need = [gpu for gpu in gpus if cuda.can_run(build, gpu) and not cuda.can_run(compiled, gpu)]
    if in_need and cuda.is_before(driver, build.toolkit):
        return (
            f"has only PTX for {in_need[0].arch}, from CUDA {build.toolkit}, and a driver for CUDA "
            f"{driver} cannot compile that (error 222)"
        )
    return None


def _without_gpus(inventory: Inventory, builds: Sequence[Build]) -> Iterator[Finding]:
    problem = f"No device can be used: {inventory.reason}."
    if inventory.state == "no-driver" and any(map(is_antique, capabilities(inventory))):
        advice = "CUDA 11 dropped this GPU, so no driver would let today's frameworks use it."
        yield Finding("cuda", "no-driver", problem, advice, is_fault=False)
    elif inventory.state == "no-driver":
        yield Finding("cuda", "no-driver", problem, how_to_get_driver(pci.displays(_scan.VENDOR)))
    elif inventory.state == "broken" and not inventory.lost:
        yield Finding("cuda", "broken", problem, f"{how_to_revive()} {how_to_match()}")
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
    elif inventory.state == "absent" and (cure := _how_to_switch_on(builds)):
        problem = "No NVIDIA GPU is on the bus, but one may have been switched off."
        yield Finding("cuda", "no-driver", problem, cure, is_fault=False)


def _how_to_switch_on(builds: Sequence[Build]) -> str | None:
    is_expected = builds or files.exists("/usr/bin/nvidia-smi")
    return how_to_allow("nvidia", []) if is_expected else None


def _is_unlinked_under_wsl() -> bool:
    is_there = _libcuda.is_wsl() and files.exists(f"{WSL_LIBRARIES}/libcuda.so.1")
    return is_there and _libcuda.find().state == "missing"


def _shows_only_the_hosts_files() -> bool:
    """As in a container that leaves no mark, such as containerd's or enroot's."""
    has_no_node = files.names(f"{_scan.PROC}/gpus") and not files.numbered("/dev", "nvidia")
    return bool(has_no_node) and _libcuda.find().state == "missing"


def _uvm_node() -> Iterator[Finding]:
    if not has_uvm():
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
