"""Why a driver has not taken a card, and how to say so, whoever made it."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence

from ..._host import files, pci
from ..._records import Inventory
from ._contract import Finding

# A file hides those of the same name in later folders. Source: modprobe.d(5).
_MODPROBE_FOLDERS = ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")
# The laptop tools that switch a card off, by the word with which each signs its blacklist.
_SWITCHES = {
    "envycontrol": "sudo envycontrol -s hybrid",
    "supergfx": "supergfxctl -m Hybrid",
    "system76-power": "sudo system76-power graphics hybrid",
    "nvidia-prime": "sudo prime-select on-demand",
}
_MEMORY, _UNSET = 0x200, 0x20000000  # IORESOURCE_MEM and IORESOURCE_UNSET in linux/ioport.h


def how_to_allow(module: str, cards: Sequence[str]) -> str | None:
    """The cure if this machine is set up to keep a kernel module from one of these cards."""
    if any(pci.driver(card) == "vfio-pci" for card in cards):
        return "The GPU is set aside for a virtual machine. Unbind it from vfio-pci to use it here."
    if cure := how_to_get_regions(cards):
        return cure
    if files.exists(f"/sys/module/{module}/initstate") or files.in_container():
        return None
    if path := _blacklisting_file(module):
        signed = f"{path} {files.read(path)}".lower()
        signed += " nvidia-prime" * (files.read("/etc/prime-discrete") == "off")
        if switch := next((command for word, command in _SWITCHES.items() if word in signed), None):
            return (
                f"The laptop is set to its integrated GPU, which blacklists the {module} module. "
                f"Run `{switch}`, and reboot."
            )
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


def how_to_get_regions(cards: Sequence[str]) -> str | None:
    """The cure if the kernel found no room for a card's memory, so that no driver can take it."""
    for card in cards:
        # The first six rows are its regions: "0x00000000a0000000 0x00000000a0ffffff 0x40200"
        text = files.read(f"{pci.DEVICES}/{card}/resource") or ""
        rows = re.findall(r"0x([\da-f]+) 0x[\da-f]+ 0x([\da-f]+)", text)[:6]
        regions = [(int(start, 16), int(flags, 16)) for start, flags in rows]
        placed = [start and not flags & _UNSET for start, flags in regions if flags & _MEMORY]
        if rows and (len(placed) < 2 or not all(placed)):  # A GPU has registers, and memory.
            return (
                f"The GPU at {card} did not get its memory regions (BARs), so no driver can use "
                'it. Turn on "Above 4G Decoding" in the firmware, or boot with `pci=realloc`. '
                "Plug an external GPU in before booting."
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


def no_device(backend: str, found: Inventory, advice: str) -> Finding:
    return Finding(backend, found.state, f"No device can be used: {found.reason}.", advice)


def not_listed(backend: str, found: Inventory, package: str, advice: str) -> Finding:
    """For Windows and WSL2, where only the runtime could have shown a device."""
    problem = f"{package} was built for {backend}, but {found.reason}."
    is_broken = found.state == "broken"
    return Finding(backend, "broken" if is_broken else "unknown", problem, advice, is_broken)


def switched_off(backend: str, module: str) -> Iterator[Finding]:
    """A laptop takes a card off the bus, and only the blacklisting of its module is left to see."""
    if cure := how_to_allow(module, []):
        problem = f"No GPU for {backend} is on the bus, but one may have been switched off."
        yield Finding(backend, "no-driver", problem, cure, is_fault=False)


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
