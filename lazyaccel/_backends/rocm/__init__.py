"""AMD GPUs."""

from ..._host import files
from ..._host.guest import swallow
from ..._records import Build, Device, Inventory, Sign
from .. import _masks, _missing
from ..base import Backend, lacks_code
from . import _mask, _scan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..._host.process import Process

# Each generic target, with the beginnings of the architectures that it runs on.
# Source: "AMDGPU Generic Processors" in LLVM's AMDGPUUsage.
_GENERIC = {
    "gfx9-generic": ("gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"),
    "gfx9-4-generic": ("gfx94", "gfx95"),
    "gfx10-1-generic": ("gfx101",),
    "gfx10-3-generic": ("gfx103",),
    "gfx11-generic": ("gfx110", "gfx115"),
    "gfx12-generic": ("gfx120",),
}


class Rocm(Backend):
    name = "rocm"
    device_type = "cuda"
    dist_backend = "nccl"  # RCCL answers to that name.
    masks = (_mask.ROCR, _mask.HIP, _mask.CUDA)

    @property
    def settings(self) -> tuple[str, ...]:  # type: ignore[override]
        try:
            overrides = _scan.node_overrides()
        except OSError as error:  # With no descriptor left, the scan will fail and keep nothing.
            swallow(error, strict=True)
            overrides = ()
        return (_scan.OVERRIDE, _scan.DXG_DETECTION, *overrides)

    def scan(self, details: bool) -> Inventory:
        found = _scan.scan()
        if found.state == "absent" and _missing.platform_without_files():
            from . import _hip

            return _hip.scan(self)
        if details and isinstance(found, _scan.Gpus):
            from ._details import detailed

            return detailed(found)
        return found

    def select(self, inventory: Inventory) -> Inventory:
        if files.platform() == "win32":
            from . import _hip

            return _hip.select_on_windows(self, inventory)
        return _mask.select(inventory)

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        is_windows = files.platform() == "win32"
        if not all(device.mask_id for device in devices):  # Only a framework could list them.
            masks = (_mask.HIP, _mask.CUDA)
            return _masks.unlisted(devices, masks if is_windows else (*masks, _mask.ROCR))
        if is_windows:
            return _masks.listing(devices, (_mask.HIP,))
        return _mask.masks_for(devices)

    def free_memory(self, inventory: Inventory) -> tuple[int | None, ...]:
        from ._details import free_memory

        return free_memory(inventory)

    def signs(self, process: "Process") -> Sign | None:
        from ._runtime import signs

        return signs(process)

    def start(self) -> None:
        from . import _hip, _runtime

        (_hip if files.platform() == "win32" else _runtime).start()

    def objection(self, inventory: Inventory, build: Build) -> str | None:
        devices = inventory.visible or inventory.devices
        if not devices or any(can_run(build, device) is not False for device in devices):
            return None
        return lacks_code(build, devices)


def can_run(build: Build, device: Device) -> bool | None:
    """Whether a build has code for what a GPU claims to be, or None if that is not known."""
    if not (device.arch and build.archs):
        return None
    return any(_runs(code.partition(":")[0], device.arch) for code in build.archs)


def _runs(code: str, arch: str) -> bool:
    if code.endswith("-generic"):  # A newer one, such as gfx12-5-generic, is named for its family.
        return arch.startswith(_GENERIC.get(code) or code.removesuffix("generic").replace("-", ""))
    return code == arch or not code.startswith("gfx")  # amdgcnspirv is compiled at run time.


BACKEND = Rocm()
