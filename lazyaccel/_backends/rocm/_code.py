"""Which AMD GPUs can run which device code."""

from _collections_abc import Iterable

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


def can_run(arch: str | None, archs: Iterable[str] | None) -> bool:
    """False only if it is known that none of `archs` runs on a GPU that claims to be `arch`."""
    return not arch or not archs or any(_runs(code.partition(":")[0], arch) for code in archs)


def _runs(code: str, arch: str) -> bool:
    if code.endswith("-generic"):  # A newer one, such as gfx12-5-generic, is named for its family.
        return arch.startswith(_GENERIC.get(code) or code.removesuffix("generic").replace("-", ""))
    return code == arch or not code.startswith("gfx")  # amdgcnspirv is compiled at run time.
