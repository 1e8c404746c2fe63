"""What doctor finds wrong with NVIDIA's driver, and with a build that is too new for it."""

from collections.abc import Iterator, Sequence

from ..._host import files
from ..._records import Build, Device, Inventory
from .. import _missing
from .._tools import Finding
from . import _arch, _libcuda, _nvml, _scan
from ._cures import (
    REMEDIES,
    WSL_LIBRARIES,
    has_uvm,
    how_to_get_libcuda,
    how_to_match,
    how_to_revive,
)
from ._scan import major
from ._wheels import (
    capabilities,
    driver_cuda,
    how_to_get_driver,
    how_to_upgrade,
    is_antique,
    replacement,
)

_UVM = "/dev/nvidia-uvm"


def diagnose(inventory: Inventory, builds: Sequence[Build]) -> Iterator[Finding]:
    library = list(_library(inventory)) if inventory.devices else []
    yield from library
    for trouble in getattr(inventory, "troubles", ()):
        yield from _from_nvml(trouble, is_explained=any(each.is_fault for each in library))
    if inventory.devices:
        yield from _too_new(inventory, builds)
        yield from _unified_memory()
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
            "Take the stub's folder out of LD_LIBRARY_PATH and /etc/ld.so.conf.d, and remove any "
            "link to it named libcuda.so.1.",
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


def _from_nvml(trouble: _nvml.Trouble, is_explained: bool) -> Iterator[Finding]:
    device, detail = trouble.device, trouble.detail
    gpu = f"the {device.name or 'GPU'}" if device else "a GPU"
    gpu += f" at {device.pci_address}" if device and device.pci_address else ""
    if trouble.cause == "dead":
        problem = f"The driver lists {gpu}, but NVML cannot reach it, and so neither can CUDA"
        # Where files list this process's GPUs, one that is not among them is another job's.
        is_ours = bool(device or _missing.platform_without_files())
        problem += f" ({detail})." if detail else "."
        problem += " It is not among this process's GPUs." * (not is_ours)
        yield Finding("cuda", "lost", problem, how_to_revive(), is_ours)
    elif trouble.cause == "denied" and not _libcuda.is_jetson():
        yield Finding(
            "cuda",
            "permission",
            f"The device nodes look usable, but the driver refuses this process. {detail}.",
            "Look for an SELinux or AppArmor denial in the system's log, and for `nodev` on the "
            "mount of /dev. Under SELinux, a container needs `--security-opt label=disable`.",
        )
    elif trouble.cause == "mig":
        problem = f"MIG mode is on for {gpu}, and this process may use no instance of it."
        yield Finding("cuda", "mig", problem, REMEDIES["mig"])
    elif trouble.cause == "mismatch" and not is_explained:
        yield Finding("cuda", "library-mismatch", f"{detail}.", how_to_match())
    elif trouble.cause == "refused" and not is_explained and not _libcuda.is_jetson():
        yield Finding("cuda", "broken", f"The driver does not answer. {detail}.", how_to_revive())
    elif trouble.cause in ("no-bindings", "no-child"):
        advice = "Run `pip uninstall pynvml`, then `pip install --force-reinstall nvidia-ml-py`."
        if trouble.cause == "no-child":
            advice = f"If it is only slow, raise LAZYACCEL_TIMEOUT. {how_to_revive()}"
        problem = f"The GPUs' health and memory are not known, because {detail}."
        yield Finding("cuda", "no-details", problem, advice, is_fault=False)


def _too_new(inventory: Inventory, builds: Sequence[Build]) -> Iterator[Finding]:
    gpus = _scan.possibly_visible(inventory)
    for build in builds:
        # No driver would help one that has no code for the GPU.
        if not build.toolkit or _arch.no_code(build, gpus):
            continue
        if objection := _libcuda.too_new(inventory, build.toolkit):
            upgrade = how_to_upgrade(inventory, major(build.toolkit) or 0)
        elif objection := _ptx_too_new(build, gpus):
            upgrade = f"{how_to_upgrade(inventory, 0)} to one for CUDA {build.toolkit}"
        else:
            continue
        advice, cuda = replacement(inventory, build)
        advice = f"{advice} " if advice and cuda <= driver_cuda(inventory) else ""
        advice += f"To keep this build, {upgrade}."
        if _libcuda.is_forward_compatible(inventory):
            advice += " On a data-centre GPU, NVIDIA's cuda-compat package also serves."
        problem = f"{build.package} {objection}."
        yield Finding("cuda", "build-too-new", problem, advice, package=build.package)


def _ptx_too_new(build: Build, gpus: Sequence[Device]) -> str | None:
    """A driver runs a later minor version's compiled code, but cannot compile its PTX."""
    driver = _libcuda.find().cuda_version
    compiled = build.replace(archs=tuple(a for a in build.archs or () if a.startswith("sm_")))
    in_need = [
        gpu for gpu in gpus if _arch.can_run(build, gpu) and not _arch.can_run(compiled, gpu)
    ]
    if in_need and _arch.is_before(driver, build.toolkit):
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
        yield Finding("cuda", "no-driver", problem, how_to_get_driver(inventory))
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


def _is_unlinked_under_wsl() -> bool:
    is_there = _libcuda.is_wsl() and files.exists(f"{WSL_LIBRARIES}/libcuda.so.1")
    return is_there and _libcuda.find().state == "missing"


def _shows_only_the_hosts_files() -> bool:
    """As in a container that leaves no mark, such as containerd's or enroot's."""
    has_no_node = files.names(f"{_scan.PROC}/gpus") and not files.numbered("/dev", "nvidia")
    return bool(has_no_node) and _libcuda.find().state == "missing"


def _unified_memory() -> Iterator[Finding]:
    if not has_uvm() or files.can_use(_UVM):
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
