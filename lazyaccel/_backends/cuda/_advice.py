"""What `lazyaccel doctor` knows about NVIDIA's driver."""

from collections.abc import Iterator, Mapping

from ..._host import files
from ..._records import Inventory
from .._tools import Finding
from . import _libcuda, _scan
from ._scan import FIRST_BRANCH, major

_UVM = "/dev/nvidia-uvm"
REMEDIES = {
    "no-driver": "Install NVIDIA's driver and reboot. If it is installed, `sudo dmesg | grep "
    "NVRM` says why it did not load: often Secure Boot, or a kernel upgrade.",
    "container": "Start it with `--gpus all` (Docker), `--device nvidia.com/gpu=all` (Podman), "
    "`--nv` (Apptainer) or a `nvidia.com/gpu` limit (Kubernetes).",
    "not-built": "Install a CUDA build in this environment. On Linux that is torch's default "
    "wheel (not `+cpu`), `jax[cuda12]` or `onnxruntime-gpu`.",
    "mig": "Create an instance with `nvidia-smi mig -cgi PROFILE -C` and grant it to this job, or "
    "leave MIG mode with `nvidia-smi -mig 0`.",
    "excluded": "Remove NVreg_ExcludedGpus from the options in /etc/modprobe.d, and reboot.",
}


def diagnose(inventory: Inventory, toolkits: Mapping[str, str | None]) -> Iterator[Finding]:
    if inventory.state == "available":
        yield from _library(inventory)
        yield from _builds(inventory, toolkits)
        yield from _unified_memory()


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
        yield Finding(
            "cuda",
            "library-mismatch",
            f"{library.path} is the Linux driver's libcuda, and WSL needs the Windows driver's.",
            "Remove NVIDIA's Linux driver from this distribution, so that the loader finds "
            "/usr/lib/wsl/lib/libcuda.so.1.",
        )
    elif why := _libcuda.mismatch(library, inventory):
        yield Finding(
            "cuda",
            "library-mismatch",
            f"libcuda {library.release} ({library.path}) does not match the kernel module, "
            f"{inventory.driver_version}: {why}.",
            "If the driver was upgraded, reboot. Otherwise take that folder out of LD_LIBRARY_PATH "
            "and /etc/ld.so.conf.d, so that the loader finds the module's own libcuda.",
        )


def _how_to_get_libcuda() -> str:
    if files.platform() == "win32":
        return "Reinstall NVIDIA's driver."
    if _libcuda.is_wsl():
        return "Add /usr/lib/wsl/lib to LD_LIBRARY_PATH. Install no Linux driver inside WSL."
    if files.in_container():
        return (
            "Start the container through NVIDIA's container toolkit, with `compute` among "
            "NVIDIA_DRIVER_CAPABILITIES. Passing the device nodes alone brings no library."
        )
    return (
        "Install the driver's libcuda (libcuda1, libnvidia-compute or nvidia-driver-cuda-libs) "
        "and run `sudo ldconfig`, or add its folder to LD_LIBRARY_PATH."
    )


def _builds(inventory: Inventory, toolkits: Mapping[str, str | None]) -> Iterator[Finding]:
    objections = {
        package: objection
        for package, toolkit in toolkits.items()
        if toolkit and (objection := _libcuda.too_new(inventory, toolkit))
    }
    for package, objection in objections.items():
        first = FIRST_BRANCH.get(major(toolkits[package]) or 0)
        if _libcuda.is_jetson():
            upgrade = "upgrade JetPack"
        else:
            upgrade = f"upgrade the driver to {first} or later" if first else "upgrade the driver"
        yield Finding(
            "cuda",
            "build-too-new",
            f"{package} {objection}.",
            f"Install a build of {package} for the driver's CUDA, or {upgrade}. On a "
            "data-centre GPU, a newer libcuda from NVIDIA's cuda-compat package also serves.",
            is_fault=len(objections) == len(toolkits),
        )


def _unified_memory() -> Iterator[Finding]:
    if files.platform() != "linux" or _libcuda.is_wsl() or _libcuda.is_jetson():
        return
    if files.can_use(_UVM):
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
