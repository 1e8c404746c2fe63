"""What doctor and verify know about AMD's GPUs, and which builds suit them."""

import os
import re
from collections.abc import Iterator, Sequence

from ..._errors import InitError
from ..._host import files
from ..._records import Build, Device, Inventory
from .. import _missing
from .._tools import Finding
from . import _code, _mask, _scan

# The GPUs that run the code of another, under HSA_OVERRIDE_GFX_VERSION.
_KIN = (("gfx900", "gfx902", "gfx909", "gfx90c"), "gfx101", "gfx103", "gfx110", "gfx115", "gfx120")
REMEDIES = {
    "no-driver": "Install the amdgpu driver that comes with ROCm, and reboot.",
    "container": "Start the container with `--device /dev/kfd --device /dev/dri`.",
    "permission": "Run `sudo usermod -aG render,video $USER`, and log in again.",
}


def diagnose(inventory: Inventory, builds: Sequence[Build]) -> Iterator[Finding]:
    if isinstance(inventory, _scan.Gpus):
        yield from _order(inventory, builds)
        yield from _overrides(inventory)
    elif inventory.state == "broken" and inventory.variables:
        advice = f"Unset {inventory.variables[0]}, or write gfx1030 as 10.3.0."
        yield Finding("rocm", "broken", f"No device can be used: {inventory.reason}.", advice)
    elif builds and _missing.platform_without_files() and not inventory.devices:
        problem = f"{builds[0].package} was built for ROCm, but {inventory.reason}."
        code, is_fault = ("broken", True) if inventory.state == "broken" else ("unknown", False)
        yield Finding("rocm", code, problem, _how_to_get_runtime(), is_fault)


def explain(error: InitError) -> str:
    if _missing.platform_without_files():
        return _how_to_get_runtime()
    return (
        "The runtime could not take the GPUs. It may be older than they are, or than the kernel's "
        "driver: `sudo dmesg | grep -E 'amdgpu|kfd'` shows the driver's side."
    )


def suggest_build(inventory: Inventory, build: Build) -> str:
    archs = " and ".join(dict.fromkeys(filter(None, (gpu.arch for gpu in inventory.visible))))
    advice = f"Install a ROCm build of {build.package}" + (archs and f" that has {archs}")
    if build.package != "torch":
        advice += ", or compile one."
    elif _missing.platform_without_files():
        advice += ", as rocm.docs.amd.com describes for Windows and WSL2."
    elif build.archs:
        advice += ". AMD's own, at rocm.docs.amd.com, cover more GPUs than PyTorch's."
    else:
        advice += (
            ", as `uv pip install --reinstall torch --torch-backend=auto` does; "
            "pytorch.org/get-started has the command for pip."
        )
    return _better_override(inventory, build, advice)


def _better_override(inventory: Inventory, build: Build, otherwise: str) -> str:
    """The advice where an override, or none, would let the visible GPUs run this build."""
    if not isinstance(inventory, _scan.Gpus) or files.platform() == "win32":
        return otherwise
    models = [model or "" for _, model in _visible_models(inventory)]
    if models and all(_code.can_run(build, Device("rocm", arch=model)) for model in models):
        return f"Unset {_scan.OVERRIDE}: it has code for the GPU as it is."
    for kin in (kin for kin in _KIN if all(model.startswith(kin) for model in models)):
        for arch in build.archs or ():
            if arch.startswith(kin) and (parts := re.fullmatch(r"gfx(\d\d?)(\d)([\da-f])", arch)):
                version = f"{parts[1]}.{parts[2]}.{int(parts[3], 16)}"
                return f"{otherwise} Or try its {arch} code, with {_scan.OVERRIDE}={version}."
    return otherwise


def _visible_models(found: _scan.Gpus) -> list[tuple[int, str | None]]:
    """Each visible GPU's index and own architecture."""
    pairs = zip(found.devices, found.models, strict=True)
    return sorted((gpu.index, model) for gpu, model in pairs if gpu.index is not None)


def _order(found: _scan.Gpus, builds: Sequence[Build]) -> Iterator[Finding]:
    models = _visible_models(found)
    cards = tuple(found.visible[index] for index, model in models if not _scan.is_apu(model))
    if cards and cards[0].index != 0:
        masks = " ".join(f"{n}={v}" for n, v in _mask.masks_for(cards, found).items())
        yield Finding(
            "rocm",
            "integrated-first",
            f"Device 0 is the processor's own GPU ({models[0][1]}). A program that takes the first "
            f"device gets that, and not the {cards[0].name or 'card'}.",
            f"Set {masks}.",
            is_fault=False,
        )


def _overrides(found: _scan.Gpus) -> Iterator[Finding]:
    for index, model in _visible_models(found):
        claimed = found.visible[index].arch
        # The instructions are encoded differently from one generation to the next.
        if model and claimed and model[:-2] != claimed[:-2]:
            variables = " and ".join(n for n in sorted(os.environ) if n.startswith(_scan.OVERRIDE))
            yield Finding(
                "rocm",
                "bad-override",
                f"Device {index} is a {model}, and is made to pose as a {claimed}. That is of "
                "another generation, whose code crashes or hangs on it.",
                f"Correct or unset {variables}, or mask that device.",
                is_fault=index == 0 or not _scan.is_apu(model),
            )


def _how_to_get_runtime() -> str:
    advice = "If this machine has an AMD GPU, update AMD's Adrenalin driver in Windows."
    if files.platform() == "win32":
        return advice
    needs_switch = os.environ.get(_scan.DXG_DETECTION) != "1"
    switch = f", and before ROCm 7.13 set {_scan.DXG_DETECTION}=1" * needs_switch
    return f"{advice} In WSL2, install librocdxg{switch}."
