"""Why a driver has not taken a card, whoever made it."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence

from ..._host import files, pci
from ._contract import Finding

#: The packages that PyTorch's indexes serve, which must all come from the same one.
TORCH_FAMILY = ("torch", "torchvision", "torchaudio")
# A file hides those of the same name in later folders. Source: modprobe.d(5).
_MODPROBE_FOLDERS = ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")


def is_arm() -> bool:
    """Whether the processor is an ARM one. Kernels before 6.1 have no `arch` file."""
    texts = map(files.read, ("/proc/sys/kernel/arch", "/proc/driver/nvidia/version"))
    return any("aarch64" in (text or "") for text in texts)


def from_index(package: str, index: str) -> str:
    if is_arm() and not index.startswith("cu"):
        return f"PyTorch's {index} index has no builds for ARM, so compile {package} from source."
    return (
        f"Install {package} from PyTorch's {index} index, as `uv pip install --reinstall {package} "
        f"--torch-backend={index}` does; pytorch.org/get-started has the command for pip."
    )


def how_to_allow(module: str, cards: Sequence[str]) -> str | None:
    """The cure if this machine is set up to keep a kernel module from one of these cards."""
    if any(pci.driver(card) == "vfio-pci" for card in cards):
        return "The GPU is set aside for a virtual machine. Unbind it from vfio-pci to use it here."
    if files.exists(f"/sys/module/{module}/initstate") or files.in_container():
        return None
    if path := _blacklisting_file(module):
        return (
            f"The {module} module is blacklisted in {shlex.quote(path)}. Remove it from there, "
            "rebuild the initramfs, and reboot."
        )
    lists = re.findall(r"(?:modprobe\.|module_)blacklist=(\S+)", files.read("/proc/cmdline") or "")
    if any(module in each.split(",") for each in lists):
        return (
            f"The kernel's command line blacklists the {module} module. Take that out of the "
            "boot loader's settings, and reboot."
        )
    return None


def _blacklisting_file(module: str) -> str | None:
    rule = re.compile(
        rf"^\s*(blacklist\s+{module}|alias\s+{module}\s+off|install\s+{module}\s+\S*/(false|true))"
        r"(?!\S)",  # modprobe ignores the rest of the line.
        re.MULTILINE,
    )
    folders = [f"{prefix}/modprobe.d" for prefix in reversed(_MODPROBE_FOLDERS)]
    paths = {name: f"{folder}/{name}" for folder in folders for name in files.names(folder)}
    settings = (path for name, path in paths.items() if name.endswith(".conf"))
    return next((path for path in settings if rule.search(files.read(path) or "")), None)


def idle_cards(
    backend: str, cards: Sequence[str], drivers: tuple[str, ...], cure: Callable[[str], str]
) -> Iterator[Finding]:
    """A finding for each card that the driver did not take, on a machine where others work."""
    for card in cards:
        if (driver := pci.driver(card)) in drivers:
            continue
        state = f"is bound to {driver}, not to {drivers[0]}" if driver else "has no driver"
        problem = f"The GPU at {card} ({pci.id_at(card)}) cannot be used: it {state}."
        # Binding it to another driver is a choice, and a container does not own the host's cards.
        is_fault = not (driver or files.in_container())
        yield Finding(backend, "idle-card", problem, cure(card), is_fault)
