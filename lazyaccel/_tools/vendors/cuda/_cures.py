"""What to do about NVIDIA's driver on each platform."""

from collections.abc import Sequence

from ...._backends.cuda import OLDEST, _libcuda, _scan
from ...._backends.cuda._in_child import CuInitError
from ...._backends.cuda._scan import major
from ...._errors import InitError
from ...._host import files, pci
from ...._records import Inventory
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
_FERMI, _MAXWELL, TURING, _BLACKWELL = (2, 0), (5, 0), (7, 5), (10, 0)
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
_KERNEL_LOG = "`sudo dmesg | grep NVRM`"
REMEDIES = {
    "container": "Start it with `--gpus all` (Docker), `--device nvidia.com/gpu=all` (Podman), "
    "`--nv` (Apptainer) or a `nvidia.com/gpu` limit (Kubernetes).",
    "permission": "Give this user read and write access to the device nodes. Where they belong to "
    "the video group, run `sudo usermod -aG video $USER`, and log in again.",
    "mig": "Create an instance with `nvidia-smi mig -cgi PROFILE -C` and grant it to this job, or "
    "leave MIG mode with `nvidia-smi -mig 0`.",
    "excluded": "Remove NVreg_ExcludedGpus from the options in /etc/modprobe.d, and reboot.",
}
# Why cuInit fails. Source: CUresult in NVIDIA's driver API reference.
_ERRORS = {
    2: "The driver could not reserve memory. Look for a `ulimit -v`, or a lack of RAM.",
    46: "A GPU is busy or out of order. `nvidia-smi` shows its state and its users.",
    101: f"The driver rejects a device. Try without {_scan.MASK} and {_scan.ORDER}. If that fails "
    "too, `nvidia-smi` shows which GPU is out of order.",
    102: "This virtual GPU has no licence. `nvidia-smi -q` shows the licence's state.",
    304: "The system refused one of the driver's calls. Look for a seccomp filter or a sandbox "
    "around this process.",
    802: f"The GPUs wait for their NVSwitch fabric. {START_THE_FABRIC}",
    **dict.fromkeys(
        range(805, 811),
        "The MPS server cannot take this process. Restart nvidia-cuda-mps-control, or point "
        "CUDA_MPS_PIPE_DIRECTORY at an empty folder to go without it.",
    ),
}
_ERRORS_OF_UVM = {
    3: "In a fresh process, this usually means that the nvidia_uvm module failed to set up HMM on "
    "this kernel. On the host, put `options nvidia_uvm uvm_disable_hmm=1` in a file in "
    "/etc/modprobe.d, and reboot.",
    999: "The driver's state is bad, as it often is after a suspend. Close the programs that use "
    "the GPU, and on the host run `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`. Otherwise "
    f"see {_KERNEL_LOG} and reboot.",
}


def explain(error: InitError) -> str:
    code = error.code if isinstance(error, CuInitError) else 0
    if code == 803:
        return f"libcuda does not match the kernel module. {how_to_match()}"
    if code == 804:
        why = "libcuda is newer than the kernel module, which only a data-centre GPU allows."
        return f"{why} {how_to_match()}"
    known = _ERRORS | _ERRORS_OF_UVM if has_uvm() else _ERRORS
    return known.get(code) or f"The driver could start no GPU. {how_to_revive()}"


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
        return f"{_KERNEL_LOG} says why the driver left it. A new GPU often needs a newer driver."
    oldest = min(filter(None, map(_capability_at, worth_driving(cards))), default=TURING)
    where = " on the host" if files.in_container() else ""
    return (
        f"Install NVIDIA's driver{where}{_driver_for(oldest)}, and reboot. If it is installed, "
        f"{_KERNEL_LOG} says why it did not load: often Secure Boot, or a kernel upgrade."
    )


def _driver_for(capability: tuple[int, int]) -> str:
    """Which driver a GPU needs, in words that follow "NVIDIA's driver"."""
    if capability < _MAXWELL:
        return " of branch 470, the last for this GPU"
    if capability < TURING:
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
        if (capability := _capability_at(card)) is None:
            continue
        first, last = _branches(capability)
        needs_open = capability >= _BLACKWELL or pci.device_id(card) in _GRACE_HOPPER
        which = _driver_for(_BLACKWELL if needs_open else capability)
        if not first <= branch <= last:
            loaded = f"Driver {branch} is too {'old' if branch < first else 'new'} for"
            which = f" {first} or later{which}" if branch < first else which
        elif is_open is not None and (capability < TURING if is_open else needs_open):
            loaded = f"The {'open' if is_open else 'proprietary'} kernel module cannot drive"
        else:
            continue
        advice = f"{loaded} the GPU at {card}. Install NVIDIA's driver{which}, and reboot."
        others = map(_capability_at, worth_driving(pci.displays(_scan.VENDOR)))
        every = [capability, *filter(None, others)]
        oldest, newest = min(every), max(every)
        if _branches(oldest)[1] < _branches(newest)[0] or (
            oldest < TURING and newest >= _BLACKWELL
        ):
            advice += " No module drives both of this machine's generations, so choose one."
        elif branch > last and _branches(newest)[1] > last:
            advice += " That holds the newer GPUs to it too, and their builds may need a later one."
        return advice
    return None


def _branches(capability: tuple[int, int]) -> tuple[int, float]:
    """The first and the last branch of the driver that support a GPU."""
    first = next((n for oldest, n in _FIRST_BRANCHES if oldest <= capability), 0)
    return first, 470 if capability < _MAXWELL else 580 if capability < TURING else float("inf")


def _capability_at(card: str) -> tuple[int, int] | None:
    pci_id = pci.device_id(card) or 0
    if any(pci_id in ids for ids in _FERMI_AND_OLDER):
        return _FERMI
    return _scan.of_chip(pci_id).get("capability")


def worth_driving(cards: Sequence[str]) -> list[str]:
    """Not a card from before CUDA 11, which is only there for the screen."""
    oldest = min(OLDEST.values())
    return [card for card in cards if (_capability_at(card) or oldest) >= oldest]


def how_to_revive(cards: Sequence[str] | None = None) -> str:
    """The cure for cards that the driver lists and cannot start: by default, all that it lists."""
    if files.platform() == "win32" or _libcuda.is_wsl():
        return "Look at the GPU in Windows's Device Manager, and restart Windows."
    cards = files.names(f"{_scan.PROC}/gpus") if cards is None else cards
    if cure := _how_to_change_module(cards) or how_to_get_regions(cards):
        return cure
    advice = (
        f"{_KERNEL_LOG} says why, as in RmInitAdapter or an Xid. Reboot, and if it comes back "
        "check the card's power and seating."
    )
    return "Restart the container. If that fails, on the host " * files.in_container() + advice


def has_uvm() -> bool:
    return files.platform() == "linux" and not (_libcuda.is_wsl() or _libcuda.is_jetson())


def capabilities(inventory: Inventory) -> list[tuple[int, int]]:
    """Of the visible GPUs; without any, of those on the bus."""
    if inventory.devices:
        known = [gpu.capability for gpu in _scan.possibly_visible(inventory)]
    else:
        cards = pci.displays(_scan.VENDOR)
        known = [_capability_at(card) for card in worth_driving(cards) or cards]
    return sorted(set(filter(None, known)))
