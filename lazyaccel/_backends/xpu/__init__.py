"""Intel GPUs, as PyTorch lists them. Each part loads when a question first needs it."""

from __future__ import annotations

from ..._host import no_fork
from ..._records import Sign
from .. import Backend, _signs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..._host.process import Process
    from ..._records import Device, Inventory

AFFINITY = "ZE_AFFINITY_MASK"
SELECTOR = "ONEAPI_DEVICE_SELECTOR"
ALLOWLIST = "SYCL_DEVICE_ALLOWLIST"
HIERARCHY = "ZE_FLAT_DEVICE_HIERARCHY"
ORDER = "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
_DRIVER = ("libze_intel_gpu", "ze_intel_gpu")


class Xpu(Backend):
    name = "xpu"
    dist_backend = "xccl"
    masks = (AFFINITY, SELECTOR, ALLOWLIST)
    settings = (HIERARCHY, ORDER)
    _remedies = {
        "no-driver": "Install a kernel whose i915 or xe driver knows this GPU, and reboot.",
        "container": "Start the container with `--device /dev/dri`.",
        "permission": "Run `sudo usermod -aG render $USER`, and log in again.",
        "not-built": "Install the Intel GPU build of your framework: for torch, one marked +xpu.",
    }

    def scan(self, details: bool) -> Inventory:
        with no_fork:
            from ._scan import scan
        return scan(details)

    def select(self, inventory: Inventory) -> Inventory:
        with no_fork:
            from ._mask import select
        return select(inventory)

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        with no_fork:
            from ._mask import masks_for
        return masks_for(devices, self.scan(False))

    def signs(self, process: Process) -> Sign | None:
        # No Level Zero call is passive once the loader is set up, so none is made.
        if not process.libraries(*_DRIVER):
            return None
        sign = _signs.bad_fork(process, "torch._C", "_xpu_isInBadFork")
        if sign := sign or _signs.initialized(process, "torch.xpu"):
            return sign
        if process.flag("pyzes"):  # torch counts devices with it, and holds that fork-safe.
            return Sign("uncertain", "Intel's GPU driver is loaded, perhaps only for pyzes.")
        return _signs.holding(process, _DRIVER, _render_node) or Sign(
            "uncertain", "Intel's GPU driver is loaded, and may be in use."
        )

    def start(self) -> None:
        with no_fork:
            from ._runtime import start
        start()

    def _is_integrated(self) -> bool:
        with no_fork:
            from ._scan import has_only_integrated
        return has_only_integrated()

    def _runtime_devices(self) -> list[dict[str, str | None]]:
        from ._runtime import list_devices

        return list_devices()

    def _use_runtime(self) -> bool:
        from ._runtime import allocate

        return allocate()


def _render_node(process: Process) -> str | None:
    return _signs.open_node(process, "/dev/dri/renderD")


BACKEND = Xpu()
