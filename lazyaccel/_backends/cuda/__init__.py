"""NVIDIA GPUs: the kernel's files first, and NVML in a child where they cannot decide."""

import os

from ..._host import files
from ..._records import Build, Device, Inventory, Sign
from ..base import Backend, lacks_code
from . import _scan
from ._scan import major

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..._host.process import Process

#: The oldest GPU that each major version of CUDA can compile for.
OLDEST = {11: (3, 5), 12: (5, 0), 13: (7, 5)}
_JETSONS = ((5, 3), (6, 2), (7, 2), (8, 7), (11, 0))
_RENAMED = {(10, 1): (11, 0)}  # Thor, from CUDA 13
# A Jetson that runs CUDA 13 at all, as an Orin does from JetPack 7.2, runs ordinary code too.
_JETSONS_UNIFIED = "13"


class Cuda(Backend):
    name = "cuda"
    dist_backend = "nccl"
    masks = (_scan.MASK, _scan.ORDER)

    def scan(self, details: bool) -> Inventory:
        found = _scan.from_files()
        if not (isinstance(found, _scan.Gpus) and (details or found.doubt)):
            return found
        from . import _nvml

        found = _nvml.resolve_doubt(found)
        return _nvml.detailed(found) if details else found

    def select(self, inventory: Inventory) -> Inventory:
        assert isinstance(inventory, _scan.Gpus)
        mask = os.environ.get(_scan.MASK)
        is_plain = inventory.is_uniform and not (inventory.has_mig or inventory.lost)
        if is_plain and mask is None and _scan.ORDER not in os.environ:
            return super().select(inventory)
        from ._mask import select

        return select(inventory, mask)

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        from .. import _masks

        if all(device.mask_id for device in devices):
            return _masks.listing(devices, (_scan.MASK,))
        if not self.scan(False).devices:  # Only a framework could list them.
            return _masks.unlisted(devices, (_scan.MASK,))
        from ..._errors import LazyAccelError

        raise LazyAccelError("a MIG instance is chosen by its UUID, and NVML gave none")

    def free_memory(self, inventory: Inventory) -> tuple[int | None, ...]:
        from ._nvml import free_memory

        return free_memory(inventory)

    def signs(self, process: "Process") -> Sign | None:
        from ._runtime import signs

        return signs(process)

    def start(self) -> None:
        from ._runtime import start

        start()

    def objection(self, inventory: Inventory, build: Build) -> str | None:
        gpus = _scan.possibly_visible(inventory)
        is_picked = 0 < len(inventory.visible) < len(inventory.unordered)
        # Only the driver knows which of mixed models a mask picks, so ask it only if that matters.
        matters = is_picked and len({can_run(build, gpu) is False for gpu in gpus}) > 1
        if matters and (detailed := self.scan(True)).devices:
            gpus = _scan.possibly_visible(self.select(detailed))
        is_exact = any(gpu.arch in (build.archs or ()) for gpu in gpus)
        if not is_exact and (problem := no_code(build, gpus)):  # No driver would cure that.
            return problem
        # Any other inventory is a framework's, which has computed on its devices.
        return _of_driver(inventory, build.toolkit) if isinstance(inventory, _scan.Gpus) else None


def _of_driver(found: _scan.Gpus, toolkit: str | None) -> str | None:
    """Why the driver's library cannot start a build for this CUDA version, or None."""
    needed, vouched = major(toolkit) or 0, _scan.vouched_for(found)
    if branch := major(found.driver_version):
        # For a CUDA past the table, no kernel module is known to be new enough.
        is_new_enough = branch >= _scan.FIRST_BRANCH.get(needed, branch + 1)
    else:  # A Jetson need not have the kernel module, and may well be too old.
        is_new_enough = not any(gpu.integrated for gpu in found.devices)
    if vouched and (is_new_enough or all((major(each) or 0) >= needed for each in vouched)):
        return None
    from . import _libcuda

    return (None if vouched else _libcuda.unusable(found)) or _libcuda.too_new(found, str(toolkit))


# Which compiled code runs on which GPU.
# Source: "Binary Compatibility" and "PTX Compatibility" in the CUDA Programming Guide.


def can_run(build: Build, device: Device) -> bool | None:
    """Whether a build has code for a GPU, or None if that is not known."""
    if device.capability is None or build.archs == ():
        return None
    if build.archs is None:
        oldest = OLDEST.get(min(major(build.toolkit) or 0, max(OLDEST)))
        return False if oldest and device.capability < oldest else None
    verdicts = {runs(arch, device.capability, build.toolkit) for arch in build.archs}
    return True if True in verdicts else None if None in verdicts else False


def runs(arch: str, capability: tuple[int, int], toolkit: str | None = None) -> bool | None:
    """Whether code such as "sm_90a" or "compute_80" runs on a GPU; None for another spelling."""
    if (target := capability_of(arch)) is None:
        return None
    code, gpu = (_RENAMED.get(each, each) for each in (target, capability))
    if code == gpu or arch.endswith("a"):
        return code == gpu
    if arch.startswith("compute_") and not arch.endswith("f"):
        return code < gpu
    if code in _JETSONS or (gpu in _JETSONS and is_before(toolkit, _JETSONS_UNIFIED)):
        return False
    return code[0] == gpu[0] and code < gpu


def capability_of(arch: str) -> tuple[int, int] | None:
    kind, _, target = arch.partition("_")
    number = files.number(target.rstrip("af"))
    return divmod(number, 10) if number is not None and kind in ("sm", "compute") else None


def no_code(build: Build, devices: list[Device]) -> str | None:
    """Why a build runs on none of these GPUs, in words after its name; None if it may."""
    if not devices or any(can_run(build, device) is not False for device in devices):
        return None
    if build.archs:
        return lacks_code(build, devices)
    oldest = "sm_{}{}".format(*OLDEST[min(major(build.toolkit) or 0, max(OLDEST))])
    return lacks_code(build, devices, f"with CUDA {build.toolkit}, which starts at {oldest}")


def is_before(cuda: str | None, other: str | None) -> bool:
    """Whether one version of CUDA is older than another. False where either is too vague."""
    parts = zip(*(each.split(".")[:2] if each else () for each in (cuda, other)), strict=False)
    pairs = [(files.number(ours) or 0, files.number(theirs) or 0) for ours, theirs in parts]
    return next((ours < theirs for ours, theirs in pairs if ours != theirs), False)


BACKEND = Cuda()
