"""Which builds and which drivers suit which NVIDIA GPUs, and how to get them."""

from collections.abc import Sequence

from ..._host import files, pci
from ..._records import Build, Inventory
from .. import _missing
from .._wheels import TORCH_FAMILY, from_index
from . import _arch, _libcuda, _scan
from ._cures import KERNEL_LOG, how_to_match
from ._scan import FIRST_BRANCH, major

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


def suggest_build(inventory: Inventory, build: Build) -> str:
    """The build that has code for all these GPUs and runs on this driver, and how to get it."""
    advice, cuda = replacement(inventory, build)
    if cuda > driver_cuda(inventory):
        return f"{advice} For that, first {how_to_upgrade(inventory, cuda)}."
    return advice


def replacement(inventory: Inventory, build: Build) -> tuple[str, int]:
    """How to get the best build, and the major version of CUDA that it needs, or else 0."""
    package, gpus, driver = build.package, capabilities(inventory), driver_cuda(inventory)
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


def how_to_get_driver(inventory: Inventory) -> str:
    if files.platform() == "win32" or _libcuda.is_wsl():
        return how_to_match()
    if advice := _missing.how_to_take_back(pci.displays(_scan.VENDOR)):
        return advice
    oldest = min(capabilities(inventory), default=_TURING)
    if oldest < _MAXWELL:
        which = " of branch 470, the last for this GPU"
    elif oldest < _TURING:
        which = " of branch 580, the last for this GPU, with the proprietary kernel modules"
    else:
        which = " with the open kernel modules, which this GPU needs" * (oldest >= _BLACKWELL)
    where = " on the host" * files.in_container()
    return (
        f"Install NVIDIA's driver{where}{which}, and reboot. If it is installed, {KERNEL_LOG} "
        "says why it did not load: often Secure Boot, or a kernel upgrade."
    )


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
    return major(_libcuda.newest_cuda(inventory)) or max(_arch.OLDEST)


def capabilities(inventory: Inventory) -> list[tuple[int, int]]:
    """Of the visible GPUs; without any, of those on the bus."""
    if inventory.devices:
        known = [gpu.capability for gpu in _scan.possibly_visible(inventory)]
    else:
        known = [_capability_of(pci.device_id(card) or 0) for card in pci.displays(_scan.VENDOR)]
        # An antique beside a newer card is only there for the screen.
        known = [each for each in known if not is_antique(each)] or known
    return sorted(set(filter(None, known)))


def _capability_of(pci_id: int) -> tuple[int, int] | None:
    if any(pci_id in ids for ids in _FERMI_AND_OLDER):
        return _FERMI
    return _scan.of_chip(pci_id).get("capability")


def is_antique(capability: tuple[int, int] | None) -> bool:
    return capability is not None and capability < min(_arch.OLDEST.values())
