"""What doctor and verify know about NVIDIA's driver, and which builds suit which GPUs."""

from collections.abc import Iterator, Sequence

from ..._errors import InitError
from ..._host import files, pci
from ..._records import Build, Device, Inventory
from .. import _missing
from .._advice import TORCH_FAMILY, from_index, how_to_take_back
from .._tools import Finding
from . import _arch, _libcuda, _nvml, _scan
from ._scan import FIRST_BRANCH, major

_UVM, _NIX_LIBRARIES = "/dev/nvidia-uvm", "/run/opengl-driver/lib"
_WSL_LIBRARIES = "/usr/lib/wsl/lib"
_KERNEL_LOG = "`sudo dmesg | grep NVRM`"
_FERMI, _MAXWELL, _TURING, _BLACKWELL = (2, 0), (5, 0), (7, 5), (10, 0)
# The PCI ids of Fermi and all before it. Source: pci-ids.ucw.cz/read/PC/10de
_FERMI_AND_OLDER = (
    range(1, 0x0E40),
    range(0x0F00, 0x0FC0),
    range(0x1040, 0x1180),
    range(0x1200, 0x1280),
)
# PyTorch's indexes, the best first: the major version of CUDA, and the oldest and newest GPU.
# Source: PYTORCH_RELEASES_CODE_CC in torch/cuda/__init__.py. The last two hold older releases.
_TORCH_INDEXES = {
    "cu130": (13, _TURING, (12, 9)),
    "cu126": (12, _MAXWELL, (9, 0)),
    "cu128": (12, _TURING, (12, 9)),
    "cu118": (11, (3, 7), (9, 0)),
}
# Given the major version of CUDA: what to install, and the distributions that must go first.
_PIP = {
    "jax": ('--upgrade "jax[cuda{0}]"', "jax-cuda{0}-plugin jax-cuda{0}-pjrt"),
    "cupy": ("cupy-cuda{0}x", "cupy-cuda{0}x"),
    "mlx": ('--upgrade "mlx[cuda{0}]"', "mlx-cuda-{0}"),
    "tensorflow": ('"tensorflow[and-cuda]"', ""),
}
REMEDIES = {
    "container": "Start it with `--gpus all` (Docker), `--device nvidia.com/gpu=all` (Podman), "
    "`--nv` (Apptainer) or a `nvidia.com/gpu` limit (Kubernetes).",
    "permission": "Give this user read and write access to the device nodes. Where they belong to "
    "the video group, run `sudo usermod -aG video $USER`, and log in again.",
    "mig": "Create an instance with `nvidia-smi mig -cgi PROFILE -C` and grant it to this job, or "
    "leave MIG mode with `nvidia-smi -mig 0`.",
    "excluded": "Remove NVreg_ExcludedGpus from the options in /etc/modprobe.d, and reboot.",
}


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


def explain(error: InitError) -> str:
    """Why cuInit fails. Source: CUresult in NVIDIA's driver API reference."""
    match error.code if isinstance(error, _libcuda.CuInitError) else None:
        case 2:
            return "The driver could not reserve its address space. Lift any `ulimit -v`."
        case 46:
            return "A GPU is busy or out of order. `nvidia-smi` shows its state and its users."
        case 100:
            return f"The driver could start no GPU. {_how_to_revive()}"
        case 101:
            return (
                f"The driver rejects a device. Try without {_scan.MASK}. If that fails too, "
                "`nvidia-smi` shows which GPU is out of order."
            )
        case 102:
            return "This virtual GPU has no licence. `nvidia-smi -q` shows the licence's state."
        case 304:
            return (
                "The system refused one of the driver's calls. Look for a seccomp filter or a "
                "sandbox around this process."
            )
        case 802:
            return (
                "The GPUs wait for their NVSwitch fabric. On the host, install the Fabric Manager "
                "of the driver's own version, and run `sudo systemctl start nvidia-fabricmanager`."
            )
        case 803:
            return f"libcuda does not match the kernel module. {_how_to_match()}"
        case 804:
            return (
                "libcuda is newer than the kernel module, which only a data-centre GPU allows. "
                f"{_how_to_match()}"
            )
        case 805 | 806 | 807 | 808 | 809 | 810:
            return (
                "The MPS server cannot take this process. Restart nvidia-cuda-mps-control, or "
                "point CUDA_MPS_PIPE_DIRECTORY at an empty folder to go without it."
            )
        case 999 if _has_uvm():
            return (
                "The driver's state is bad, as it often is after a suspend. Close the programs "
                "that use the GPU, and on the host run `sudo rmmod nvidia_uvm && sudo modprobe "
                f"nvidia_uvm`. Otherwise see {_KERNEL_LOG} and reboot."
            )
    return f"The driver refuses to start. {_how_to_revive()}"


def suggest_build(inventory: Inventory, build: Build) -> str:
    """The build that has code for all these GPUs and runs on this driver, and how to get it."""
    advice, cuda = _replacement(inventory, build)
    if cuda > _driver_cuda(inventory):
        return f"{advice} For that, first {_how_to_upgrade(inventory, cuda)}."
    return advice


def _replacement(inventory: Inventory, build: Build) -> tuple[str, int]:
    """How to get the best build, and the major version of CUDA that it needs, or else 0."""
    package, gpus, driver = build.package, _capabilities(inventory), _driver_cuda(inventory)
    if _libcuda.is_jetson():
        return f"Install a build of {package} for this JetPack. The usual ones lack Jetsons.", 0
    if files.platform() == "win32" and package in ("jax", "tensorflow", "mlx"):
        return f"{package} has no CUDA build for Windows. Run it under WSL2.", 0
    able = [cuda for cuda, oldest in _arch.OLDEST.items() if all(oldest <= gpu for gpu in gpus)]
    if package in _PIP and package != "cupy":
        able = [cuda for cuda in able if cuda >= 12]
    if not able:
        return "", 0
    cuda = max((each for each in able if each <= driver), default=min(able))
    indexes = {
        name: needed
        for name, (needed, oldest, newest) in _TORCH_INDEXES.items()
        if all(oldest <= gpu <= newest for gpu in gpus)
    }
    if package in TORCH_FAMILY and indexes:
        index = next((name for name in indexes if indexes[name] <= driver), [*indexes][-1])
        return from_index(package, index), indexes[index]
    present = major(build.toolkit)
    if package in _PIP:
        wanted, unwanted = _PIP[package]
        is_in_the_way = unwanted and present not in (None, cuda)
        first = f"`pip uninstall {unwanted.format(present)}`, then " if is_in_the_way else ""
        return f"Run {first}`pip install {wanted.format(cuda)}`.", cuda
    if present and present in able and present <= driver:  # The toolkit is not what is wrong.
        return _how_to_compile(build, gpus), 0
    if package == "onnxruntime":
        return f"Uninstall every onnxruntime, then install onnxruntime-gpu for CUDA {cuda}.", cuda
    if build.archs and not any(_arch.can_run(build, gpu) for gpu in inventory.devices):
        return _how_to_compile(build, gpus), 0
    return f"Install a build of {package} for CUDA {cuda}.", cuda


def _how_to_compile(build: Build, gpus: Sequence[tuple[int, int]]) -> str:
    targets = ";".join("{}.{}".format(*gpu) for gpu in gpus)
    compiling = f'compile it for "{targets}" (for a torch extension, in TORCH_CUDA_ARCH_LIST)'
    codes = filter(None, map(_arch.capability_of, build.archs or ()))
    if gpus and gpus[0] < min(codes, default=gpus[0]):
        return f"Its kernels may need a newer GPU. If its manual lists this one, {compiling}."
    return f"Look for another release of {build.package}, or {compiling}."


def _driver_cuda(inventory: Inventory) -> int:
    return major(_libcuda.newest_cuda(inventory)) or max(_arch.OLDEST)


def _capabilities(inventory: Inventory) -> list[tuple[int, int]]:
    """Of the visible GPUs; without any, of those on the bus."""
    if inventory.devices:
        known = [gpu.capability for gpu in _scan.possibly_visible(inventory)]
    else:
        known = [_capability_of(pci.device_id(card) or 0) for card in _cards()]
        # An antique beside a newer card is only there for the screen.
        known = [each for each in known if not _is_antique(each)] or known
    return sorted(set(filter(None, known)))


def _capability_of(pci_id: int) -> tuple[int, int] | None:
    if any(pci_id in ids for ids in _FERMI_AND_OLDER):
        return _FERMI
    return _scan._of_chip(pci_id).get("capability")


def _is_antique(capability: tuple[int, int] | None) -> bool:
    return capability is not None and capability < min(_arch.OLDEST.values())


def _cards() -> list[str]:
    return list(filter(pci.is_display, pci.from_vendor(0x10DE)))


def _library(inventory: Inventory) -> Iterator[Finding]:
    library = _libcuda.find()
    if library.state == "missing":
        problem = f"The driver offers a GPU, but its library cannot be loaded: {library.detail}."
        yield Finding("cuda", "library-missing", problem, _how_to_get_libcuda())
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
        yield Finding("cuda", "library-mismatch", problem, _how_to_match())
    elif why := _libcuda.mismatch(library, inventory):
        problem = (
            f"libcuda {library.release} ({library.path}) does not match the kernel module, "
            f"{inventory.driver_version}: {why}."
        )
        yield Finding("cuda", "library-mismatch", problem, _how_to_match())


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
        yield Finding("cuda", "lost", problem, _how_to_revive(), is_ours)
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
        yield Finding("cuda", "library-mismatch", f"{detail}.", _how_to_match())
    elif trouble.cause == "refused" and not is_explained and not _libcuda.is_jetson():
        yield Finding("cuda", "broken", f"The driver does not answer. {detail}.", _how_to_revive())
    elif trouble.cause in ("no-bindings", "no-child"):
        advice = "Run `pip uninstall pynvml`, then `pip install --force-reinstall nvidia-ml-py`."
        if trouble.cause == "no-child":
            advice = f"If it is only slow, raise LAZYACCEL_TIMEOUT. {_how_to_revive()}"
        problem = f"The GPUs' health and memory are not known, because {detail}."
        yield Finding("cuda", "no-details", problem, advice, is_fault=False)


def _too_new(inventory: Inventory, builds: Sequence[Build]) -> Iterator[Finding]:
    gpus = _scan.possibly_visible(inventory)
    for build in builds:
        # No driver would help one that has no code for the GPU.
        if not build.toolkit or _arch.no_code(build, gpus):
            continue
        if objection := _libcuda.too_new(inventory, build.toolkit):
            upgrade = _how_to_upgrade(inventory, major(build.toolkit) or 0)
        elif objection := _ptx_too_new(build, gpus):
            upgrade = f"{_how_to_upgrade(inventory, 0)} to one for CUDA {build.toolkit}"
        else:
            continue
        advice, cuda = _replacement(inventory, build)
        advice = f"{advice} " if advice and cuda <= _driver_cuda(inventory) else ""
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
    if inventory.state == "no-driver" and any(map(_is_antique, _capabilities(inventory))):
        advice = "CUDA 11 dropped this GPU, so no driver would let today's frameworks use it."
        yield Finding("cuda", "no-driver", problem, advice, is_fault=False)
    elif inventory.state == "no-driver":
        yield Finding("cuda", "no-driver", problem, _how_to_get_driver(inventory))
    elif inventory.state == "broken" and not inventory.lost:
        yield Finding("cuda", "broken", problem, f"{_how_to_revive()} {_how_to_match()}")
    elif inventory.state == "unknown" and _shows_only_the_hosts_files():
        problem = (
            "The kernel has NVIDIA GPUs, but neither their nodes nor the driver's libraries are "
            "here. That is how a container looks that was started without them."
        )
        advice = f"{REMEDIES['container']} Outside a container: {_how_to_get_libcuda()}"
        yield Finding("cuda", "container", problem, advice)
    elif inventory.state == "absent" and _is_unlinked_under_wsl():
        problem = f"Windows has NVIDIA's driver, but the loader does not look in {_WSL_LIBRARIES}."
        yield Finding("cuda", "library-missing", problem, _how_to_get_libcuda())
    elif inventory.state == "absent" and builds and _missing.platform_without_files():
        problem = f"{builds[0].package} was built for CUDA, but {inventory.reason}."
        advice = "If this machine has an NVIDIA GPU, install NVIDIA's driver in Windows."
        yield Finding("cuda", "no-driver", problem, advice, is_fault=False)


def _is_unlinked_under_wsl() -> bool:
    is_there = _libcuda.is_wsl() and files.exists(f"{_WSL_LIBRARIES}/libcuda.so.1")
    return is_there and _libcuda.find().state == "missing"


def _shows_only_the_hosts_files() -> bool:
    """As in a container that leaves no mark, such as containerd's or enroot's."""
    has_no_node = files.names(f"{_scan.PROC}/gpus") and not files.numbered("/dev", "nvidia")
    return bool(has_no_node) and _libcuda.find().state == "missing"


def _unified_memory() -> Iterator[Finding]:
    if not _has_uvm() or files.can_use(_UVM):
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


def _has_uvm() -> bool:
    return files.platform() == "linux" and not (_libcuda.is_wsl() or _libcuda.is_jetson())


def _how_to_get_driver(inventory: Inventory) -> str:
    if files.platform() == "win32" or _libcuda.is_wsl():
        return _how_to_match()
    if advice := how_to_take_back(_cards()):
        return advice
    oldest = min(_capabilities(inventory), default=_TURING)
    if oldest < _MAXWELL:
        which = " of branch 470, the last for this GPU"
    elif oldest < _TURING:
        which = " of branch 580, the last for this GPU, with the proprietary kernel modules"
    else:
        which = " with the open kernel modules, which this GPU needs" * (oldest >= _BLACKWELL)
    where = " on the host" * files.in_container()
    return (
        f"Install NVIDIA's driver{where}{which}, and reboot. If it is installed, {_KERNEL_LOG} "
        "says why it did not load: often Secure Boot, or a kernel upgrade."
    )


def _how_to_get_libcuda() -> str:
    if files.platform() == "win32":
        return "Reinstall NVIDIA's driver."
    if files.exists("/.singularity.d"):
        return "Start Apptainer with `--nv`. Without it the nodes show, and the libraries do not."
    if files.in_container():
        return (
            "Start the container through NVIDIA's container toolkit, with `compute` among "
            "NVIDIA_DRIVER_CAPABILITIES. Passing the device nodes alone brings no library."
        )
    if _libcuda.is_wsl():
        return f"Add {_WSL_LIBRARIES} to LD_LIBRARY_PATH. Install no Linux driver inside WSL."
    if files.exists(f"{_NIX_LIBRARIES}/libcuda.so.1"):
        return f"Add {_NIX_LIBRARIES} to LD_LIBRARY_PATH. Only Nix's own packages look there."
    if files.exists("/etc/NIXOS"):
        return f"Set hardware.graphics.enable, and add {_NIX_LIBRARIES} to LD_LIBRARY_PATH."
    if _libcuda.is_jetson():
        return "Run `sudo apt install --reinstall nvidia-l4t-cuda`."
    return (
        "Install the driver's libcuda (libcuda1, libnvidia-compute or nvidia-driver-cuda-libs) "
        "and run `sudo ldconfig`, or add its folder to LD_LIBRARY_PATH."
    )


def _how_to_match() -> str:
    """The cure for libraries that are not the running driver's own."""
    if files.platform() == "win32":
        return "Reinstall NVIDIA's driver, and restart Windows."
    if _libcuda.is_wsl():
        return (
            "Remove NVIDIA's Linux driver from this distribution, so that the loader finds the "
            f"Windows driver's libraries in {_WSL_LIBRARIES}. Then run `wsl --shutdown`."
        )
    if files.in_container():
        return (
            "If the host's driver was upgraded, reboot the host. Otherwise remove the image's own "
            "driver libraries, such as /usr/local/cuda/compat, so that the host's are found."
        )
    return (
        "If the driver was upgraded, reboot. Otherwise take other versions' folders out of "
        "LD_LIBRARY_PATH and /etc/ld.so.conf.d, so that the module's own libraries are found."
    )


def _how_to_upgrade(inventory: Inventory, cuda: int) -> str:
    if _libcuda.is_jetson():
        return "upgrade JetPack"
    whose = "the host's" if files.in_container() else "the"
    whose = "the Windows" if _libcuda.is_wsl() else whose
    branch = f" to {FIRST_BRANCH[cuda]} or later" if cuda in FIRST_BRANCH else ""
    if branch and min(_capabilities(inventory), default=_TURING) < _TURING:
        branch += " (580 is the last for this GPU)"
    return f"upgrade {whose} driver{branch}"


def _how_to_revive() -> str:
    if files.platform() == "win32" or _libcuda.is_wsl():
        return "Look at the GPU in Windows's Device Manager, and restart Windows."
    advice = (
        f"{_KERNEL_LOG} says why, as in RmInitAdapter or an Xid. Reboot, and if it comes back "
        "check the card's power and seating."
    )
    return "Restart the container. If that fails, on the host " * files.in_container() + advice
