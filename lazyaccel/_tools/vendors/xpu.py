"""What the tools know of Intel's GPUs: doctor's advice, the builds that suit them, and a model."""

from collections.abc import Iterator, Sequence

from ..._backends import _missing
from ..._backends.xpu import ANSWER, _scan
from ..._child import ask
from ..._errors import InitError
from ..._host import files
from ..._records import Build, Inventory
from ..environment import indexes
from . import _level_zero
from ._cards import how_to_allow, idle_cards, no_device, not_listed
from ._contract import NOT_LISTED, TEXT, BackendTools, Finding, Model, listing_of, look_up

LIBRARIES = "xpu.missing_libraries"
_BEFORE_ARC = {"dg1", "tgl", "rkl", "adl"}
_ON_I915 = {"dg1", "dg2", "pvc"}
REMEDIES = {
    "no-driver": "Install a kernel whose i915 or xe driver knows this GPU, and reboot.",
    "container": "Start the container with `--device /dev/dri`.",
    "permission": "Run `sudo usermod -aG render $USER`, and log in again.",
}


def diagnose(inventory: Inventory, builds: Sequence[Build]) -> Iterator[Finding]:
    cards = _level_zero.discrete_cards()
    if inventory.devices:
        yield from idle_cards("xpu", cards, _scan.DRIVERS, _how_to_bind)
    elif inventory.state == "no-driver" and cards:
        yield no_device("xpu", inventory, _how_to_bind(cards[0]))
    if builds and inventory.devices and not _missing.platform_without_files():
        yield from _libraries()
    elif builds and not inventory.devices and _missing.platform_without_files():
        advice = f"If this machine has an Intel GPU: {_how_to_get_runtime()}"
        yield not_listed("xpu", inventory, builds[0].package, advice)


def explain(error: InitError) -> str:
    return f"Level Zero has no driver that knows this GPU. {_how_to_get_runtime()}"


def suggest_build(inventory: Inventory, build: Build) -> str:
    if inventory.devices and all(gpu.arch in _BEFORE_ARC for gpu in inventory.devices):
        return ""
    if build.package in indexes.TORCH_FAMILY:
        return indexes.from_index(build.package, indexes.XPU)
    return f"Install Intel's plugin for {build.package}."


def _how_to_bind(card: str) -> str:
    module = "i915" if _scan.family_at(card) in _ON_I915 else "xe"
    where = "On the host, and not in this container: " if files.in_container() else ""
    return how_to_allow(module, [card]) or where + REMEDIES["no-driver"]


def _libraries() -> Iterator[Finding]:
    answer = ask(LIBRARIES, f"{_level_zero.__name__}:missing_libraries")
    if answer.failure:
        problem = f"Level Zero's libraries were not checked: the child {answer.failure}."
        advice = "Run `lazyaccel verify` on that machine to see whether it starts."
        yield Finding("xpu", "library-unknown", problem, advice, is_fault=False)
    elif answer.value:
        problem = f"The kernel offers a GPU, but Level Zero is missing: {'; '.join(answer.value)}."
        yield Finding("xpu", "library-missing", problem, _how_to_get_runtime())


def _how_to_get_runtime() -> str:
    windows = "Update Intel's graphics driver in Windows."
    if files.platform() == "win32":
        return windows
    advice = (
        "Install a recent Level Zero loader and GPU driver, which no wheel brings: on Debian and "
        "Ubuntu, `sudo apt install libze1 libze-intel-gpu1`."
    )
    return f"{windows} {advice}" if _missing.platform_without_files() else advice


# For verify, simulate and snapshots

_GPU = {"name": TEXT, "pci_address": TEXT, "model": int, "is_discrete": bool}
# Each model's PCI id and tiles.
_CHIPS = {
    "A770": (0x56A0, 1),
    "B580": (0xE20B, 1),
    "Max 1100": (0x0BDA, 1),
    "Max 1550": (0x0BD5, 2),
}


def _model(model: Model, names: Sequence[str]) -> None:
    chips = look_up(names, _CHIPS)
    addresses = model.mixed_cards([pci_id for pci_id, _ in chips], _scan.VENDOR, model.GPU, "xe")
    for address, (_, tiles) in zip(addresses, chips, strict=True):
        model.render_node(address)
        for tile in range(tiles):
            model.write(f"{model.pci(address)}/tile{tile}", id=tile)


TOOLS = BackendTools(
    remedies=REMEDIES,
    diagnose=diagnose,
    explain=explain,
    suggest_build=suggest_build,
    is_integrated=_level_zero.has_only_integrated,
    list_devices=_level_zero.list_devices,
    use_runtime=_level_zero.allocate,
    model=lambda model, count: _model(model, ["B580"] * count),
    named_model=_model,
    inert_settings=(_scan.HIERARCHY, _scan.ORDER),
    shapes={ANSWER: listing_of(_GPU), LIBRARIES: [str]},
    unasked={"answers": {ANSWER: NOT_LISTED, LIBRARIES: {"value": []}}},
)
