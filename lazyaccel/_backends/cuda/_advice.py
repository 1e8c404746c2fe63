"""What doctor and verify know about NVIDIA's driver, and which builds suit which GPUs."""

from collections.abc import Iterator, Sequence

from ..._errors import InitError
from ..._host import files, pci
from ..._records import Build, Inventory
from .._tools import Finding, torch_from
from . import _arch, _libcuda, _nvml, _scan
from ._scan import FIRST_BRANCH, major

_UVM, _NIX_LIBRARIES = "/dev/nvidia-uvm", "/run/opengl-driver/lib"
_KERNEL_LOG = "`sudo dmesg | grep NVRM`"
_KEPLER, _MAXWELL, _TURING, _BLACKWELL = (3, 0), (5, 0), (7, 5), (10, 0)
# PyTorch's indexes, the best first: the major version of CUDA, and the oldest and newest GPU.
# Source: PYTORCH_RELEASES_CODE_CC in torch/cuda/__init__.py. The last two hold older releases.
_TORCH_INDEXES = {
    "cu130": (13, _TURING, (12, 9)),
    "cu126": (12, _MAXWELL, (9, 0)),
    "cu128": (12, _TURING, (12, 9)),
    "cu118": (11, (3, 7), (9, 0)),
}
_COMMANDS = {  # given the major version of CUDA
    "jax": 'pip install --upgrade "jax[cuda{}]"',
    "cupy": "pip install cupy-cuda{}x",
    "mlx": 'pip install --upgrade "mlx[cuda{}]"',
    "tensorflow": 'pip install "tensorflow[and-cuda]"',
}
REMEDIES = {
    "container": "Start it with `--gpus all` (Docker), `--device nvidia.com/gpu=all` (Podman), "
    "`--nv` (Apptainer) or a `nvidia.com/gpu` limit (Kubernetes).",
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
        yield from _without_gpus(inventory)


def explain(error: InitError) -> str:
    """Why cuInit fails. Source: CUresult in NVIDIA's driver API reference."""
    match error.code if isinstance(error, _libcuda.CuInitError) else None:
        case 2:
            return "The driver could not reserve its address space. Lift any `ulimit -v`."
        case 46 | 101:
            return "A GPU is busy or out of order. `nvidia-smi` shows its state and its users."
        case 100:
            return f"The driver could start no GPU. {_how_to_revive()}"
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
        case 805 | 806 | 807 | 808 | 809:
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
    package = build.package
    if _libcuda.is_jetson():
        return f"Install NVIDIA's build of {package} for this JetPack. The usual ones lack Jetsons."
    if files.platform() == "win32" and package in ("jax", "tensorflow", "mlx"):
        return f"{package} has no CUDA build for Windows. Run it under WSL2."
    gpus = _capabilities(inventory)
    driver = major(_libcuda.newest_cuda(inventory)) or max(_arch.OLDEST)
    able = [cuda for cuda, oldest in _arch.OLDEST.items() if all(oldest <= gpu for gpu in gpus)]
    if not able:
        return "No CUDA since 10 has code for this GPU, so today's frameworks cannot use it."
    cuda = max((each for each in able if each <= driver), default=min(able))
    indexes = {
        name: needed
        for name, (needed, oldest, newest) in _TORCH_INDEXES.items()
        if all(oldest <= gpu <= newest for gpu in gpus)
    }
    if package == "torch" and indexes:
        index = next((name for name in indexes if indexes[name] <= driver), [*indexes][-1])
        advice, cuda = torch_from(index), indexes[index]
    elif package in _COMMANDS and max(able) >= 12:
        cuda = cuda if package == "cupy" else max(cuda, 12)
        advice = f"Run `{_COMMANDS[package].format(cuda)}`, in place of the present build."
    elif package == "onnxruntime":
        advice = f"Uninstall every onnxruntime, then install an onnxruntime-gpu for CUDA {cuda}."
    else:
        targets = ";".join("{}.{}".format(*gpu) for gpu in gpus)
        compiling = f", or compile it for {targets} (as TORCH_CUDA_ARCH_LIST says)" * bool(gpus)
        advice = f"Install a build of {package} for CUDA {cuda}{compiling}."
    return advice if cuda <= driver else f"{advice} For that, first {_how_to_upgrade(cuda)}."


def _capabilities(inventory: Inventory) -> list[tuple[int, int]]:
    """Of the visible GPUs; without any, of those on the bus."""
    if inventory.devices:
        known = [gpu.capability for gpu in _scan.possibly_visible(inventory)]
    else:
        known = [_scan._of_chip(pci.device_id(card) or 0).get("capability") for card in _cards()]
    return sorted(set(filter(None, known)))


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
        yield Finding("cuda", "lost", f"{problem}{detail and f' ({detail})'}.", _how_to_revive())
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
    for build in builds:
        # No driver would help one that has no code for the GPU.
        if not build.toolkit or _arch.no_code(build, _scan.possibly_visible(inventory)):
            continue
        if objection := _libcuda.too_new(inventory, build.toolkit):
            advice = suggest_build(inventory, build)
            advice += f" To keep this build, {_how_to_upgrade(major(build.toolkit) or 0)}."
            if _libcuda.is_forward_compatible(inventory):
                advice += " On a data-centre GPU, NVIDIA's cuda-compat package also serves."
            problem = f"{build.package} {objection}."
            yield Finding("cuda", "build-too-new", problem, advice, package=build.package)


def _without_gpus(inventory: Inventory) -> Iterator[Finding]:
    problem = f"No device can be used: {inventory.reason}."
    if inventory.state == "no-driver":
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
    if any(pci.driver(card) == "vfio-pci" for card in _cards()):
        return "The GPU is set aside for a virtual machine. Unbind it from vfio-pci to use it here."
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
        return "Add /usr/lib/wsl/lib to LD_LIBRARY_PATH. Install no Linux driver inside WSL."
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
            "Windows driver's libraries in /usr/lib/wsl/lib. Then run `wsl --shutdown`."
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


def _how_to_upgrade(cuda: int) -> str:
    if _libcuda.is_jetson():
        return "upgrade JetPack"
    whose = "the host's" if files.in_container() else "the"
    whose = "the Windows" if _libcuda.is_wsl() else whose
    branch = f" to {FIRST_BRANCH[cuda]} or later" if cuda in FIRST_BRANCH else ""
    return f"upgrade {whose} driver{branch}"


def _how_to_revive() -> str:
    if files.platform() == "win32" or _libcuda.is_wsl():
        return "Look at the GPU in Windows's Device Manager, and restart Windows."
    advice = (
        f"{_KERNEL_LOG} says why, as in RmInitAdapter or an Xid. Reboot, and if it comes back "
        "check the card's power and seating."
    )
    return "Restart the container. If that fails, on the host " * files.in_container() + advice
