"""Which AMD GPUs can run which device code."""

from ..._records import Build, Device
from .. import lacks_code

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


def can_run(build: Build, device: Device) -> bool | None:
    """Whether a build has code for what a GPU claims to be, or None if that is not known."""
    if not (device.arch and build.archs):
        return None
    return any(_runs(code.partition(":")[0], device.arch) for code in build.archs)


def no_code(build: Build, devices: tuple[Device, ...]) -> str | None:
    if not devices or any(can_run(build, device) is not False for device in devices):
        return None
    return lacks_code(build, devices)


def _runs(code: str, arch: str) -> bool:
    if code.endswith("-generic"):  # A newer one, such as gfx12-5-generic, is named for its family.
        return arch.startswith(_GENERIC.get(code) or code.removesuffix("generic").replace("-", ""))
    return code == arch or not code.startswith("gfx")  # amdgcnspirv is compiled at run time.
