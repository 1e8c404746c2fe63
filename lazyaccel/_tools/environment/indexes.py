"""PyTorch's indexes as of December 2026, when torch 2.16 was the newest, and how to use them.

Sources: PYTORCH_RELEASES_CODE_CC in torch/cuda/__init__.py; pytorch/pytorch#178665 and #190385,
which retire cu128 and cu126; and pytorch/test-infra#8670, which retires rocm7.2 for 7.14 and 10.0.
"""

import re

from ..._backends import builds
from ..._host import files
from ..._records import Record
from ..extensions import installed_extensions
from .installers import from_conda_forge, install, is_condas, version_of

ADDRESS = "https://download.pytorch.org/whl"
#: The packages that the indexes serve, which must all come from the same one.
TORCH_FAMILY = ("torch", "torchvision", "torchaudio")


class Index(Record):
    name: str
    toolkit: str = ""
    newest: str = "2.16"  # the newest torch that it is known to hold
    is_retired: bool = False
    on_x86: tuple[int, ...] = ()  # the sm_ numbers that its torch has code for
    on_arm: tuple[int, ...] = ()


_FROM_TURING, _FROM_MAXWELL = (75, 80, 86, 90, 100, 120), (50, 60, 70, 75, 80, 86, 90)
#: The best first.
CUDA = (
    Index("cu132", "13.2", on_x86=_FROM_TURING, on_arm=(80, 90, 100, 110, 120)),
    Index("cu130", "13.0", "2.15", on_x86=_FROM_TURING, on_arm=(80, 90, 100, 110, 120)),
    Index("cu126", "12.6", "2.14", is_retired=True, on_x86=_FROM_MAXWELL, on_arm=(80, 90)),
    Index("cu128", "12.8", "2.11", is_retired=True, on_x86=_FROM_TURING, on_arm=(80, 90, 100, 120)),
    Index("cu118", "11.8", "2.7", is_retired=True, on_x86=(37, *_FROM_MAXWELL)),
)
ROCM = Index("rocm10.0", "10.0", "2.15")
XPU = Index("xpu")


def from_index(package: str, index: Index) -> str:
    """How to replace torch, and with it the packages that are compiled against it."""
    if is_arm() and not index.on_arm:
        return (
            f"PyTorch's {index.name} index has no builds for ARM, so compile {package} from source."
        )
    names, version = family(package), version_of("torch")
    advice = install(*names, instead_of=names, index=f"{ADDRESS}/{index.name}")
    if index.is_retired:
        advice += f" That index holds only older releases, up to torch {index.newest}."
    if release(version) > release(index.newest):
        unless = "" if index.is_retired else f", unless the index has gone past {index.newest}"
        return f"{advice} This downgrades torch {version}{unless}."
    return f"{advice} This may downgrade torch." if index.is_retired and not version else advice


def family(package: str = "torch") -> list[str]:
    """torch, and those of its companions that are installed."""
    present = ("torch", package, *installed_extensions())
    return [name for name in TORCH_FAMILY if name in present or version_of(name)]


def beside_torch(package: str) -> str:
    """How to get the build of one of its companions that was made for the installed torch."""
    version = version_of("torch") or ""
    if is_condas(package) and (cuda := release(builds.toolkit("cuda", "torch"))):
        return from_conda_forge([package], cuda[0])
    if not version or ("+" in version and not address_of(version)):  # No index has this torch.
        return f"Compile {package} against this torch."
    return install(package, f"torch=={version}", instead_of=[package], index=address_of(version))


def address_of(version: str) -> str:
    """The index that serves a version such as 2.14.1+cu126; "" for any other."""
    label = re.fullmatch(r"[\d.]+\+(cpu|xpu|cu\d+|rocm\d+\.\d+(\.[1-9])?)", version)
    return f"{ADDRESS}/{label[1]}" if label else ""


def release(version: str | None) -> tuple[int, ...]:
    """(2, 14) for "2.14.1+cu126"."""
    return tuple(map(int, re.findall(r"[0-9]{1,9}", version or "")[:2]))


def is_arm() -> bool:
    """Whether the processor is an ARM one. Kernels before 6.1 have no `arch` file."""
    texts = map(files.read, ("/proc/sys/kernel/arch", "/proc/driver/nvidia/version"))
    return any("aarch64" in (text or "") for text in texts)
