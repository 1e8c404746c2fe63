"""What to do about an NVIDIA driver that is out of order or out of reach, on each platform."""

from ..._errors import InitError
from ..._host import files
from . import _libcuda, _scan
from ._in_child import CuInitError

_NIX_LIBRARIES = "/run/opengl-driver/lib"
WSL_LIBRARIES = "/usr/lib/wsl/lib"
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


def explain(error: InitError) -> str:
    """Why cuInit fails. Source: CUresult in NVIDIA's driver API reference."""
    match error.code if isinstance(error, CuInitError) else None:
        case 2:
            return "The driver could not reserve its address space. Lift any `ulimit -v`."
        case 46:
            return "A GPU is busy or out of order. `nvidia-smi` shows its state and its users."
        case 100:
            return f"The driver could start no GPU. {how_to_revive()}"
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


def how_to_match() -> str:
    """The cure for libraries that are not the running driver's own."""
    if files.platform() == "win32":
        return "Reinstall NVIDIA's driver, and restart Windows."
    if _libcuda.is_wsl():
        return (
            "Remove NVIDIA's Linux driver from this distribution, so that the loader finds the "
            f"Windows driver's libraries in {WSL_LIBRARIES}. Then run `wsl --shutdown`."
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


def how_to_revive() -> str:
    if files.platform() == "win32" or _libcuda.is_wsl():
        return "Look at the GPU in Windows's Device Manager, and restart Windows."
    advice = (
        f"{KERNEL_LOG} says why, as in RmInitAdapter or an Xid. Reboot, and if it comes back "
        "check the card's power and seating."
    )
    return "Restart the container. If that fails, on the host " * files.in_container() + advice


def has_uvm() -> bool:
    return files.platform() == "linux" and not (_libcuda.is_wsl() or _libcuda.is_jetson())
