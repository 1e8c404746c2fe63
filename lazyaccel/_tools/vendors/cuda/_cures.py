"""What to do about NVIDIA's driver on each platform, and which build suits which GPU."""

from collections.abc import Sequence

from ...._backends.cuda import OLDEST, _libcuda, _scan, can_run, capability_of, is_before, runs
from ...._backends.cuda._in_child import CuInitError
from ...._backends.cuda._scan import FIRST_BRANCH, major
from ...._errors import InitError
from ...._host import files, pci
from ...._records import Build, Inventory
from ...environment import indexes, installers
from ...environment.indexes import TORCH_FAMILY, is_arm
from .._cards import how_to_allow, how_to_get_regions

_NIX_LIBRARIES = "/run/opengl-driver/lib"
WSL_LIBRARIES = "/usr/lib/wsl/lib"
# Where a platform puts the driver's libraries without telling the loader: GKE's pods, its nodes,
# Container-Optimized OS, NVIDIA's GPU operator, Colab and Apptainer.
_MOUNTED_LIBRARIES = (
    "/usr/local/nvidia/lib64",
    "/home/kubernetes/bin/nvidia/lib64",
    "/var/lib/nvidia/lib64",
    "/run/nvidia/driver/usr/lib/x86_64-linux-gnu",
    "/run/nvidia/driver/usr/lib/aarch64-linux-gnu",
    "/run/nvidia/driver/usr/lib64",
    "/usr/lib64-nvidia",
    "/.singularity.d/libs",
)
_FERMI, _MAXWELL, _TURING, _BLACKWELL = (2, 0), (5, 0), (7, 5), (10, 0)
# The PCI ids of Fermi and all before it. Source: pci-ids.ucw.cz/read/PC/10de
_FERMI_AND_OLDER = (
    range(1, 0x0E40),
    range(0x0F00, 0x0FC0),
    range(0x1040, 0x1180),
    range(0x1200, 0x1280),
)
_GRACE_HOPPER = (0x2342, 0x2348)  # Source: the README of NVIDIA's open kernel modules
# The first driver branch for GPUs from each capability on. Source: the CUDA release notes.
_FIRST_BRANCHES = (((10, 0), 570), ((8, 9), 520), ((8, 0), 450))
START_THE_FABRIC = (
    "On the host, install the Fabric Manager of the driver's own version, and run "
    "`sudo systemctl start nvidia-fabricmanager`."
)
KERNEL_LOG = "`sudo dmesg | grep NVRM`"
REMEDIES = {
    "container": "Start it with `--gpus all` (Docker), `--device nvidia.com/gpu=all` (Podman), "
    "`--nv` (Apptainer) or a `nvidia.com/gpu` limit (Kubernetes).",
    "permission": "Give this user read and write access to the device nodes. Where they belong to "
    "the video group, run `sudo usermod -aG video $USER`, and log in again.",
    "mig": "Create an instance with `nvidia-smi mig -cgi PROFILE -C` and grant it to this job, or "
    "leave MIG mode with `nvidia-smi -mig 0`.",
    "excluded": "Remove NVreg_ExcludedGpus from the options in /etc/modprobe.d, and reboot.",
}
# Given the major version of CUDA: what to install, and the distributions that must go first.
_WHEELS = {
    "jax": ("jax[cuda{0}]", "jax jax-cuda{0}-plugin jax-cuda{0}-pjrt"),
    "cupy": ("cupy-cuda{0}x", "cupy-cuda{0}x cupy"),
    "mlx": ("mlx[cuda{0}]", "mlx mlx-cuda-{0}"),
    "tensorflow": ("tensorflow[and-cuda]", ""),
}
_ON_CONDA_FORGE = (*TORCH_FAMILY, "jax", "cupy", "tensorflow", "onnxruntime")


# The driver


def explain(error: InitError) -> str:
    """Why cuInit fails. Source: CUresult in NVIDIA's driver API reference."""
    match error.code if isinstance(error, CuInitError) else None:
        case 2:
            return "The driver could not reserve memory. Look for a `ulimit -v`, or a lack of RAM."
        case 3 if has_uvm():
            return (
                "In a fresh process, this usually means that the nvidia_uvm module failed to set "
                "up HMM on this kernel. On the host, put `options nvidia_uvm uvm_disable_hmm=1` "
                "in a file in /etc/modprobe.d, and reboot."
            )
        case 46:
            return "A GPU is busy or out of order. `nvidia-smi` shows its state and its users."
        case 100:
            return f"The driver could start no GPU. {how_to_revive()}"
        case 101:
            return (
                f"The driver rejects a device. Try without {_scan.MASK} and {_scan.ORDER}. If "
                "that fails too, `nvidia-smi` shows which GPU is out of order."
            )
        case 102:
            return "This virtual GPU has no licence. `nvidia-smi -q` shows the licence's state."
        case 304:
            return (
                "The system refused one of the driver's calls. Look for a seccomp filter or a "
                "sandbox around this process."
            )
        case 802:
            return f"The GPUs wait for their NVSwitch fabric. {START_THE_FABRIC}"
        case 803:
            return f"libcuda does not match the kernel module. {how_to_match()}"
        case 804:
            return (
                "libcuda is newer than the kernel module, which only a data-centre GPU allows. "
                f"{how_to_match()}"
            )
        case 805 | 806 | 807 | 808 | 809 | 810:
            return (
                "The MPS server cannot take this process. Restart nvidia-cuda-mps-control, or "
                "point CUDA_MPS_PIPE_DIRECTORY at an empty folder to go without it."
            )
        case 999 if has_uvm():
            return (
                "The driver's state is bad, as it often is after a suspend. Close the programs "
                "that use the GPU, and on the host run `sudo rmmod nvidia_uvm && sudo modprobe "
                f"nvidia_uvm`. Otherwise see {KERNEL_LOG} and reboot."
            )
    return f"The driver refuses to start. {how_to_revive()}"


def how_to_get_libcuda() -> str:
    if files.platform() == "win32":
        return "Reinstall NVIDIA's driver."
    if folder := _mounted_folder():
        return f"Add {folder} to LD_LIBRARY_PATH. The driver's libraries are there."
    if files.exists("/.singularity.d"):
        return "Start Apptainer with `--nv`. Without it the nodes show, and the libraries do not."
    if files.in_container():
        return (
            "Start the container through NVIDIA's container toolkit, with `compute` among "
            "NVIDIA_DRIVER_CAPABILITIES. Passing the device nodes alone brings no library."
        )
    if _libcuda.is_wsl():
        return f"Add {WSL_LIBRARIES} to LD_LIBRARY_PATH. Install no Linux driver inside WSL."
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


def _mounted_folder() -> str | None:
    return next((each for each in _MOUNTED_LIBRARIES if files.exists(f"{each}/libcuda.so.1")), None)


def how_to_prefer_mounted() -> str | None:
    """The cure if the loader finds another libcuda than the one that the platform has mounted."""
    folder = _mounted_folder()
    if folder and not _libcuda.find().path.startswith(f"{folder}/"):
        return f"Put {folder} first in LD_LIBRARY_PATH. The driver's own libraries are there."
    return None


def how_to_match() -> str:
    """The cure for libraries that are not the running driver's own."""
    if files.platform() == "win32":
        return "Reinstall NVIDIA's driver, and restart Windows."
    if _libcuda.is_wsl():
        return (
            "Remove NVIDIA's Linux driver from this distribution, so that the loader finds the "
            f"Windows driver's libraries in {WSL_LIBRARIES}. Then run `wsl --shutdown`."
        )
    if cure := how_to_prefer_mounted():
        return cure
    if files.in_container():
        return (
            "If the host's driver was upgraded, reboot the host. Otherwise remove the image's own "
            "driver libraries, such as /usr/local/cuda/compat, so that the host's are found."
        )
    return (
        "If the driver was upgraded, reboot. Otherwise take other versions' folders out of "
        "LD_LIBRARY_PATH and /etc/ld.so.conf.d, so that the module's own libraries are found."
    )


def how_to_get_driver(cards: Sequence[str]) -> str:
    """The cure for cards, given by their PCI addresses, that the driver has not taken."""
    if files.platform() == "win32" or _libcuda.is_wsl():
        return how_to_match()
    if advice := how_to_allow("nvidia", cards) or _how_to_change_module(cards):
        return advice
    if _scan.kernel_version():
        return f"{KERNEL_LOG} says why the driver left it. A new GPU often needs a newer driver."
    known = sorted(filter(None, map(capability_at, cards)))
    oldest = next((each for each in known if not is_antique(each)), _TURING)
    where = " on the host" if files.in_container() else ""
    return (
        f"Install NVIDIA's driver{where}{_driver_for(oldest)}, and reboot. If it is installed, "
        f"{KERNEL_LOG} says why it did not load: often Secure Boot, or a kernel upgrade."
    )


def _driver_for(capability: tuple[int, int]) -> str:
    """Which driver a GPU needs, in words that follow "NVIDIA's driver"."""
    if capability < _MAXWELL:
        return " of branch 470, the last for this GPU"
    if capability < _TURING:
        return " of branch 580, the last for this GPU, with the proprietary kernel modules"
    return " with the open kernel modules, which this GPU needs" if capability >= _BLACKWELL else ""


def _how_to_change_module(cards: Sequence[str]) -> str | None:
    """The cure if the loaded kernel module is of a kind or an age that cannot drive these cards.

    Source: "Open Linux Kernel Modules" in the driver's README.
    """
    branch, banner = major(_scan.kernel_version()), files.read(f"{_scan.PROC}/version")
    if branch is None or _libcuda.is_jetson():
        return None
    is_open = "Open Kernel Module" in banner if banner else None
    for card in cards:
        if (capability := capability_at(card)) is None:
            continue
        first, last = _branches(capability)
        needs_open = capability >= _BLACKWELL or pci.device_id(card) in _GRACE_HOPPER
        which = _driver_for(_BLACKWELL if needs_open else capability)
        if not first <= branch <= last:
            loaded = f"Driver {branch} is too {'old' if branch < first else 'new'} for"
            which = f" {first} or later{which}" if branch < first else which
        elif is_open is not None and (capability < _TURING if is_open else needs_open):
            loaded = f"The {'open' if is_open else 'proprietary'} kernel module cannot drive"
        else:
            continue
        advice = f"{loaded} the GPU at {card}. Install NVIDIA's driver{which}, and reboot."
        known = filter(None, map(capability_at, pci.displays(_scan.VENDOR)))
        every = [capability, *(each for each in known if not is_antique(each))]
        oldest, newest = min(every), max(every)
        if _branches(oldest)[1] < _branches(newest)[0] or (
            oldest < _TURING and newest >= _BLACKWELL
        ):
            advice += " No module drives both of this machine's generations, so choose one."
        elif branch > last and _branches(newest)[1] > last:
            advice += " That holds the newer GPUs to it too, and their builds may need a later one."
        return advice
    return None


def _branches(capability: tuple[int, int]) -> tuple[int, float]:
    """The first and the last branch of the driver that support a GPU."""
    first = next((n for oldest, n in _FIRST_BRANCHES if oldest <= capability), 0)
    return first, 470 if capability < _MAXWELL else 580 if capability < _TURING else float("inf")


def capability_at(card: str) -> tuple[int, int] | None:
    pci_id = pci.device_id(card) or 0
    if any(pci_id in ids for ids in _FERMI_AND_OLDER):
        return _FERMI
    return _scan.of_chip(pci_id).get("capability")


def is_antique(capability: tuple[int, int] | None) -> bool:
    return capability is not None and capability < min(OLDEST.values())


def how_to_revive(cards: Sequence[str] | None = None) -> str:
    """The cure for cards that the driver lists and cannot start: by default, all that it lists."""
    if files.platform() == "win32" or _libcuda.is_wsl():
        return "Look at the GPU in Windows's Device Manager, and restart Windows."
    cards = files.names(f"{_scan.PROC}/gpus") if cards is None else cards
    if cure := _how_to_change_module(cards) or how_to_get_regions(cards):
        return cure
    advice = (
        f"{KERNEL_LOG} says why, as in RmInitAdapter or an Xid. Reboot, and if it comes back "
        "check the card's power and seating."
    )
    return "Restart the container. If that fails, on the host " * files.in_container() + advice


def has_uvm() -> bool:
    return files.platform() == "linux" and not (_libcuda.is_wsl() or _libcuda.is_jetson())


# Builds


def suggest_build(inventory: Inventory, build: Build) -> str:
    """The build that has code for all these GPUs and runs on this driver, and how to get it."""
    advice, cuda = replacement(inventory, build)
    if cuda > driver_cuda(inventory):
        return f"{advice} For that, first {how_to_upgrade(inventory, cuda)}."
    return advice


def replacement(inventory: Inventory, build: Build) -> tuple[str, int]:
    """How to get the best build, and the major version of CUDA that it needs, or else 0."""
    package, gpus, driver = build.package, capabilities(inventory), driver_cuda(inventory)
    index = _torch_index(inventory) if package in TORCH_FAMILY else None
    has_index = gpus and index and (major(index.toolkit) or 0) <= driver
    if _libcuda.is_jetson() and not has_index:
        return f"Install a build of {package} for this JetPack. The usual ones lack Jetsons.", 0
    if files.platform() == "win32" and package in ("jax", "tensorflow", "mlx"):
        return f"{package} has no CUDA build for Windows. Run it under WSL2.", 0
    able = [cuda for cuda, oldest in OLDEST.items() if all(oldest <= gpu for gpu in gpus)]
    if package in _WHEELS and package != "cupy":
        able = [cuda for cuda in able if cuda >= 12]
    if not able:
        return "", 0
    cuda = max((each for each in able if each <= driver), default=min(able))
    names = indexes.family(package) if package in TORCH_FAMILY else [package]
    if package in _ON_CONDA_FORGE and installers.is_condas(names[0]):
        return installers.from_conda_forge(names, cuda), cuda
    if index:
        return indexes.from_index(package, index), major(index.toolkit) or 0
    if package in TORCH_FAMILY and is_arm():
        compiling = _how_to_compile(build, gpus)
        return f"None of PyTorch's builds for ARM has code for this GPU. {compiling}", 0
    present = major(build.toolkit)
    if package in _WHEELS:
        wanted, unwanted = _WHEELS[package]
        in_the_way = unwanted.format(present).split() if present not in (None, cuda) else []
        return installers.install(wanted.format(cuda), instead_of=in_the_way), cuda
    if present and present in able and present <= driver:  # The toolkit is not what is wrong.
        return _how_to_compile(build, gpus), 0
    if package == "onnxruntime":
        return f"Uninstall every onnxruntime, then install onnxruntime-gpu for CUDA {cuda}.", cuda
    if build.archs and not any(can_run(build, gpu) for gpu in inventory.devices):
        return _how_to_compile(build, gpus), 0
    return f"Install a build of {package} for CUDA {cuda}.", cuda


def _torch_index(inventory: Inventory) -> indexes.Index | None:
    """The best index with code for all these GPUs, or else the one that asks least of a driver."""
    gpus, fitting = capabilities(inventory), []
    for index in indexes.CUDA:
        archs = [
            f"sm_{n}" for n in (index.on_arm if is_arm() or _libcuda.is_jetson() else index.on_x86)
        ]
        if "torchaudio" in indexes.family() and not index.has_torchaudio:
            continue
        if archs and all(any(runs(arch, gpu, index.toolkit) for arch in archs) for gpu in gpus):
            fitting.append(index)
    running = [each for each in fitting if (major(each.toolkit) or 0) <= driver_cuda(inventory)]
    # A driver runs a later minor version too, but cannot compile its PTX.
    newest = (_libcuda.newest_cuda(inventory) or "").removesuffix(".x")
    whole = [each for each in running if not (each.is_retired or is_before(newest, each.toolkit))]
    return next(iter(whole or running or fitting[::-1]), None)


def _how_to_compile(build: Build, gpus: Sequence[tuple[int, int]]) -> str:
    targets = ";".join("{}.{}".format(*gpu) for gpu in gpus)
    compiling = f'compile it for "{targets}" (for a torch extension, in TORCH_CUDA_ARCH_LIST)'
    codes = filter(None, map(capability_of, build.archs or ()))
    if gpus and gpus[0] < min(codes, default=gpus[0]):
        return f"Its kernels may need a newer GPU. If its manual lists this one, {compiling}."
    return f"Look for another release of {build.package}, or {compiling}."


def how_to_upgrade(inventory: Inventory, cuda: int) -> str:
    if _libcuda.is_jetson():
        return "upgrade JetPack"
    whose = "the host's" if files.in_container() else "the"
    whose = "the Windows" if _libcuda.is_wsl() else whose
    branch = f" to {FIRST_BRANCH[cuda]} or later" if cuda in FIRST_BRANCH else ""
    if branch and min(capabilities(inventory), default=_TURING) < _TURING:
        branch += " (580 is the last for this GPU)"
    return f"upgrade {whose} driver{branch}"


def driver_cuda(inventory: Inventory) -> int:
    return major(_libcuda.newest_cuda(inventory)) or max(OLDEST)


def capabilities(inventory: Inventory) -> list[tuple[int, int]]:
    """Of the visible GPUs; without any, of those on the bus."""
    if inventory.devices:
        known = [gpu.capability for gpu in _scan.possibly_visible(inventory)]
    else:
        known = [capability_at(card) for card in pci.displays(_scan.VENDOR)]
        # An antique beside a newer card is only there for the screen.
        known = [each for each in known if not is_antique(each)] or known
    return sorted(set(filter(None, known)))
