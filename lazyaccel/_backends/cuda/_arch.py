"""Which compiled code runs on which NVIDIA GPU.

Source: "Binary Compatibility" and "PTX Compatibility" in the CUDA Programming Guide.
"""

from ..._host import files
from ..._records import Build, Device
from .. import lacks_code
from ._scan import major

#: The oldest GPU that each major version of CUDA can compile for.
OLDEST = {11: (3, 5), 12: (5, 0), 13: (7, 5)}
_JETSONS = ((5, 3), (6, 2), (7, 2), (8, 7), (11, 0))
_RENAMED = {(10, 1): (11, 0)}  # Thor, from CUDA 13
_JETSONS_UNIFIED = "13.2"  # the CUDA from which a Jetson runs ordinary code too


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
