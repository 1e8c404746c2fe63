"""Runs a command on a machine with modelled GPUs, under the vendor's real libraries.

    scripts/on-gpu H100,H100 python train.py
    scripts/on-gpu --libcuda 535 T4,H100 nvidia-smi
    scripts/on-gpu MI210,MI300X python -m lazyaccel verify rocm

Only the kernel drivers are modelled, by nvidia.c and amd.c. Enumeration, masks, errors, threads,
descriptors and what a forked child can do are the real libraries' own. Kernels compute nothing,
and memory reads back as zeros. There is no MIG or accounting of free memory. nvidia.c lists the
variables that make NVML report NVLink, a fabric or confidential computing.

scripts/fetch-runtimes downloads the libraries into .ci/work, or into the folder that
LAZYACCEL_TEST_CUDA_COMPAT names. The machine exists in a private mount namespace, and the command
runs without capabilities. Tests use the `on_gpu` fixture, and other Python code uses `command()`.
"""

import argparse
import ctypes
import os
import shutil
import signal
import struct
import subprocess
import sys
import zlib
from pathlib import Path

HERE = Path(__file__).resolve().parent
HOME = HERE.parents[2]
LIBRARIES = Path(os.environ.get("LAZYACCEL_TEST_CUDA_COMPAT") or HOME / ".ci/work").absolute()
LIBCUDA = {
    "595": LIBRARIES / "compat-13.2.0/cuda-compat",
    "575": LIBRARIES / "compat-12.9.1/cuda-compat",
    "550": LIBRARIES / "driver-550/cuda",  # It comes with its own NVML, and has no log.
    "535": LIBRARIES / "driver-535/cuda",  # It has no log, and the model gives it no context.
}
NVML = LIBRARIES / "driver-535/nvml"  # nvidia-smi is there too.
HIP = LIBRARIES / "rocm/lib"

#: The name and PCI id of each chip. nvidia.c has the rest.
NVIDIA_CHIPS = {
    "H100": ("NVIDIA H100 80GB HBM3", 0x2330),
    "A100": ("NVIDIA A100-SXM4-40GB", 0x20B0),
    "L4": ("NVIDIA L4", 0x27B8),
    "T4": ("Tesla T4", 0x1EB8),
}
#: The PCI id, gfx_target_version, compute units, shader arrays, dies and GiB of each chip.
AMD_CHIPS = {
    "MI210": (0x740F, 90010, 104, 8, 1, 64),
    "MI300X": (0x74A1, 90402, 304, 32, 8, 192),
    "RX7900XTX": (0x744C, 110000, 96, 12, 1, 24),
    "RX6700XT": (0x73DF, 100301, 40, 4, 1, 12),
}
KFD = "sys/devices/virtual/kfd/kfd"
#: The real machine's folders that a model replaces, where it has its own.
REPLACED = (
    *("proc/driver", "proc/devices", "dev"),
    *("sys/module", "sys/bus/pci", "sys/devices/virtual", "sys/class"),
)


class Unavailable(Exception):
    """This computer cannot run the model. The message says what it needs."""


def command(*gpus, libcuda="595", nvml=True):
    """The start of a command that runs on a machine with these GPUs, in PCI order.

    With `nvml`, NVML, nvidia-smi and the kernel module are 535, so a newer libcuda runs in forward
    compatibility, which 595 accepts and 575 refuses with error 804. Without it, the kernel module
    has libcuda's version. With libcuda 550, all of them are 550.
    """
    _check(gpus, libcuda, nvml)
    if not _can_mount():
        raise Unavailable("needs to be allowed a mount namespace")
    options = ["--libcuda", libcuda, *([] if nvml else ["--no-nvml"])]
    return [sys.executable, "-IS", str(HOME / "scripts/on-gpu"), *options, ",".join(gpus)]


def pci_address(number):
    return f"0000:{0x10 + number:02x}:00.0"


def nvidia_uuid(number):
    digits = bytes((0xA0 + number + 17 * at) % 256 for at in range(16)).hex()
    return f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def amd_uuid(number):
    return f"GPU-{0xA1B2C3D4E5F60718 + (number << 56) + number:016x}"


def _is_amd(gpus):
    return gpus[0] in AMD_CHIPS


def _nvml_beside(libcuda):
    return LIBRARIES / "driver-550/nvml" if libcuda == "550" else NVML


def _library_folders(gpus, libcuda, nvml):
    return [HIP] if _is_amd(gpus) else [LIBCUDA[libcuda], *([_nvml_beside(libcuda)] * nvml)]


def _check(gpus, libcuda, nvml):
    if not gpus or not any(set(gpus) <= set(chips) for chips in (NVIDIA_CHIPS, AMD_CHIPS)):
        raise ValueError(f"choose GPUs from {list(NVIDIA_CHIPS)} or from {list(AMD_CHIPS)}")
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        raise Unavailable("needs Linux on x86-64")
    if not all(folder.is_dir() for folder in _library_folders(gpus, libcuda, nvml)):
        raise Unavailable("needs the libraries that scripts/fetch-runtimes downloads")
    if not shutil.which("cc") or not shutil.which("setpriv"):
        raise Unavailable("needs a C compiler and setpriv")


# The machine's files


def _write(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def _write_properties(path, **properties):
    _write(path, "".join(f"{key} {value}\n" for key, value in properties.items()))


def _add_card(number, vendor, device, pci_class, driver):
    folder = f"sys/bus/pci/devices/{pci_address(number)}"
    _write(f"{folder}/vendor", f"{vendor:#06x}\n")
    _write(f"{folder}/device", f"{device:#06x}\n")
    _write(f"{folder}/class", f"{pci_class:#08x}\n")
    header = struct.pack("<HH4xI", vendor, device, pci_class << 8)  # nvidia-smi 550 reads it.
    Path(f"{folder}/config").write_bytes(header.ljust(256, b"\0"))
    _write(f"{folder}/numa_node", "-1\n")
    _write(f"{folder}/power/runtime_status", "active\n")
    os.symlink(f"../../drivers/{driver}", f"{folder}/driver")
    os.makedirs(f"sys/bus/pci/drivers/{driver}/{pci_address(number)}")


def _add_nvidia(gpus, libcuda, nvml):
    """Write the driver's files, and return the variables that its model and libraries need."""
    smi = _nvml_beside(libcuda)
    library = smi / "libnvidia-ml.so.1" if nvml else LIBCUDA[libcuda] / "libcuda.so.1"
    version = library.resolve().name.partition(".so.")[2]
    for module in ("nvidia", "nvidia_uvm"):
        _write(f"sys/module/{module}/initstate", "live\n")
        _write(f"sys/module/{module}/version", f"{version}\n")
    _write("proc/devices", "Character devices:\n195 nvidia\n195 nvidiactl\n235 nvidia-uvm\n")
    _write(
        "proc/driver/nvidia/version",
        f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {version}  Release Build\n",
    )
    _write(
        "proc/driver/nvidia/params",
        "ModifyDeviceFiles: 0\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n",
    )
    for node in ("ctl", "-uvm", "-uvm-tools", *range(len(gpus))):
        os.mkfifo(f"dev/nvidia{node}")
        os.chmod(f"dev/nvidia{node}", 0o666)
    for number, chip in enumerate(gpus):
        name, pci_id = NVIDIA_CHIPS[chip]
        _add_card(number, 0x10DE, pci_id, 0x030200, "nvidia")
        _write(
            f"proc/driver/nvidia/gpus/{pci_address(number)}/information",
            f"Model: \t\t {name}\nGPU UUID: \t {nvidia_uuid(number)}\n"
            f"Bus Location: \t {pci_address(number)}\nDevice Minor: \t {number}\n"
            "GPU Excluded:\t No\n",
        )
    os.mkdir("dev/no-mps")
    return {
        "MODEL_GPUS": ",".join(gpus),
        "MODEL_VERSION": version,
        "CUDA_MPS_PIPE_DIRECTORY": "/dev/no-mps",
        "TRITON_LIBCUDA_PATH": str(LIBCUDA[libcuda]),
        **({"MODEL_NO_CONTEXTS": "1"} if libcuda == "535" else {}),
        **({"PATH": f"{smi}:{os.environ.get('PATH', os.defpath)}"} if nvml else {}),
    }


def _add_kfd_node(node, memory, links, **properties):
    """Node 0 is the processor, and every other one is a GPU."""
    folder = f"{KFD}/topology/nodes/{node}"
    _write(f"{folder}/name", "\n")
    _write(f"{folder}/gpu_id", f"{1000 + node if node else 0}\n")
    counts = {"mem_banks_count": 1, "caches_count": 0, "io_links_count": len(links)}
    _write_properties(f"{folder}/properties", **counts, p2p_links_count=0, **properties)
    bank = {"heap_type": 1 if node else 0, "size_in_bytes": memory, "flags": 0, "width": 4096}
    _write_properties(f"{folder}/mem_banks/0/properties", **bank, mem_clk_max=1600)
    for index, other in enumerate(links):
        link = {"type": 2, "node_from": node, "node_to": other, "weight": 20, "flags": 1}
        _write_properties(f"{folder}/io_links/{index}/properties", **link)


def _add_amd(gpus):
    """Write the driver's files, and return the variables that its libraries need."""
    _write("dev/kfd", "kfd\n")
    _write(f"{KFD}/topology/generation_id", "1\n")
    _write(f"{KFD}/topology/system_properties", "platform_oem 0\nplatform_id 0\nplatform_rev 0\n")
    os.makedirs("sys/class/kfd")
    os.symlink(f"/{KFD}", "sys/class/kfd/kfd")
    gpu_nodes = range(1, len(gpus) + 1)
    _add_kfd_node(0, 16 << 30, gpu_nodes, cpu_cores_count=os.cpu_count(), simd_count=0)
    for number, chip in enumerate(gpus):
        pci_id, target, units, arrays, dies, gibibytes = AMD_CHIPS[chip]
        is_radeon = target >= 100000
        simds_per_unit = 2 if is_radeon else 4
        _add_card(number, 0x1002, pci_id, 0x030000 if is_radeon else 0x038000, "amdgpu")
        _write(f"dev/dri/renderD{128 + number}", "kfd\n")
        _add_kfd_node(
            number + 1,
            gibibytes << 30,
            links=[0],
            cpu_cores_count=0,
            simd_count=units * simds_per_unit,
            simd_per_cu=simds_per_unit,
            array_count=arrays,
            simd_arrays_per_engine=2 if is_radeon else 1,
            cu_per_simd_array=-(-units // arrays),
            num_xcc=dies,
            max_waves_per_simd=16 if is_radeon else 8,
            wave_front_size=32 if is_radeon else 64,
            lds_size_in_kb=64,
            max_slots_scratch_cu=32,
            gfx_target_version=target,
            vendor_id=0x1002,
            device_id=pci_id,
            domain=0,
            location_id=(0x10 + number) << 8,
            drm_render_minor=128 + number,
            unique_id=int(amd_uuid(number).removeprefix("GPU-"), 16),
            num_sdma_engines=2,
            num_sdma_queues_per_engine=8,
            num_cp_queues=24,
            max_engine_clk_fcompute=1700,
            fw_version=92,
            capability=0x2C77A280,
        )
    return {"HSA_DISABLE_IMAGE": "1"}


# Entering the machine

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000


def _call(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _mount(source, target, flags=_MS_BIND | _MS_REC, kind=None):
    _call("mount", os.fsencode(source), os.fsencode(target), kind, flags, None)


def _can_mount():
    options = "-rm" if os.geteuid() else "-m"
    return not subprocess.run(["unshare", options, "true"], capture_output=True).returncode


def _leave_the_real_mounts():
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _CLONE_NEWNS | (_CLONE_NEWUSER if user else 0))
    if user:
        _write("/proc/self/setgroups", "deny")
        _write("/proc/self/uid_map", f"0 {user} 1")
        _write("/proc/self/gid_map", f"0 {group} 1")
    _mount("none", "/", _MS_REC | _MS_PRIVATE)


def _add_ordinary_devices():
    for name in ("null", "zero", "full", "random", "urandom", "tty"):
        _write(f"dev/{name}")
        _mount(f"/dev/{name}", f"dev/{name}")
    for name in ("shm", "pts"):
        os.mkdir(f"dev/{name}")
        _mount(f"/dev/{name}", f"dev/{name}")
    os.symlink("pts/ptmx", "dev/ptmx")
    os.symlink("/proc/self/fd", "dev/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"fd/{number}", f"dev/{name}")


def _built(source):
    """The library for a kernel driver's model, which is compiled once for each version of it."""
    library = LIBRARIES / f"models/{source.stem}-{zlib.crc32(source.read_bytes()):08x}.so"
    if not library.exists():
        # kfd_ioctl.h includes libdrm's header, but needs only the kernel's types from it.
        _write(library.parent / "drm/drm.h", "#include <linux/types.h>\n")
        draft = library.with_suffix(f".{os.getpid()}")
        options = ["-O1", "-shared", "-fPIC", f"-I{library.parent}", "-o", draft]
        subprocess.run(["cc", *options, source], check=True)
        draft.replace(library)
    return library


def _after_the_callers(variable, *paths):
    return {variable: ":".join(map(str, filter(None, [os.environ.get(variable), *paths])))}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--libcuda", choices=list(LIBCUDA), default="595")
    parser.add_argument("--no-nvml", dest="nvml", action="store_false", help="leave NVML out")
    parser.add_argument("gpus", help=f"a list of {', '.join([*NVIDIA_CHIPS, *AMD_CHIPS])}")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    gpus = args.gpus.split(",")
    if not args.command:
        parser.error("give a command to run")
    try:
        _check(gpus, args.libcuda, args.nvml)
    except (ValueError, Unavailable) as error:
        parser.error(str(error))
    model = _built(HERE / ("amd.c" if _is_amd(gpus) else "nvidia.c"))

    _leave_the_real_mounts()
    folder, root = os.getcwd(), model.with_name("root")
    root.mkdir(exist_ok=True)
    _mount("none", root, 0, b"tmpfs")
    os.chdir(root)
    _add_ordinary_devices()
    variables = _add_amd(gpus) if _is_amd(gpus) else _add_nvidia(gpus, args.libcuda, args.nvml)
    for path in filter(os.path.exists, REPLACED):
        _mount(path, f"/{path}")
    os.chdir(folder)

    folders = _library_folders(gpus, args.libcuda, args.nvml)
    variables |= _after_the_callers("LD_LIBRARY_PATH", *folders)
    variables |= _after_the_callers("LD_PRELOAD", model)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    as_user = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    os.execvpe("setpriv", [*as_user, *args.command], os.environ | variables)
