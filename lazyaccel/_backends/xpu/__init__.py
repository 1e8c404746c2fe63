"""Intel GPUs, as PyTorch lists them."""

from ..._host import pci
from ..._records import Device, Inventory, Sign
from .. import _masks, _missing, _signs
from ..base import Backend
from ..catalogue import CATALOGUE
from . import _mask, _scan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..._host.process import Process

ANSWER = "xpu.level_zero"  # a key in snapshots
_DRIVER = CATALOGUE["xpu"].libraries
_RENDER_NODE = "/dev/dri/renderD"


class Xpu(Backend):
    name = "xpu"
    dist_backend = "xccl"
    masks = (_mask.AFFINITY, _mask.SELECTOR, _mask.ALLOWLIST)
    settings = (_scan.HIERARCHY, _scan.ORDER)

    def scan(self, details: bool) -> Inventory:
        found = _scan.scan()
        if found.state == "absent" and _missing.platform_without_files():
            return _ask_level_zero(self)
        return found

    def select(self, inventory: Inventory) -> Inventory:
        return _mask.select(inventory)

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        if not all(device.mask_id for device in devices):  # Only a framework could list them.
            return _masks.unlisted(devices, self.masks)
        return _mask.masks_for(devices)

    def signs(self, process: "Process") -> Sign | None:
        # No Level Zero call is passive once the loader is set up, so none is made.
        if not process.libraries(*_DRIVER):
            return None
        sign = _signs.bad_fork(process, "torch._C", "_xpu_isInBadFork")
        if sign := sign or _signs.initialized(process, "torch.xpu"):
            return sign
        if process.flag("pyzes"):  # torch counts devices with it, and holds that fork-safe.
            return Sign("uncertain", "Intel's GPU driver is loaded, perhaps only for pyzes.")
        sign = _signs.holding(process, _DRIVER, lambda each: _signs.open_node(each, _RENDER_NODE))
        return sign or Sign("uncertain", "Intel's GPU driver is loaded, and may be in use.")

    def start(self) -> None:
        from ._runtime import start

        start()


def _ask_level_zero(backend: Backend) -> Inventory:
    """The GPUs of Windows or WSL2, where the masks are the same as on Linux."""
    listed = _missing.ask_for_gpus(backend, "Intel GPU", ANSWER, f"{__package__}._runtime:answer")
    if isinstance(listed, Inventory):
        return listed
    cards = []
    for gpu in sorted(listed, key=lambda gpu: gpu["pci_address"] or ""):
        family = _scan.family_of(gpu["model"])
        device = Device("xpu", name=gpu["name"], pci_address=gpu["pci_address"], arch=family)
        device = device.replace(pci_id=pci.spell_id(_scan.VENDOR, gpu["model"]))
        cards.append(_scan.Card(device, gpu["is_discrete"]))
    return _scan.arrange(cards)


BACKEND = Xpu()
