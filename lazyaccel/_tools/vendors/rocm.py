"""What the tools know of AMD's GPUs: doctor's advice, the builds that suit them, and a model."""

import os
import re
from collections.abc import Iterator, Sequence
from uuid import NAMESPACE_OID, uuid5

from ..._backends import _missing, device_code
from ..._backends.rocm import _hip, _mask, _scan, can_run
from ..._errors import InitError
from ..._host import files, packages
from ..._records import Build, Device, Inventory
from ..environment import indexes, installers
from . import _hsa
from ._cards import how_to_allow, idle_cards, no_device, not_listed, switched_off
from ._contract import NOT_LISTED, NUMBER, TEXT, BackendTools, Finding, Model, listing_of, look_up

# The GPUs that run the code of another, under HSA_OVERRIDE_GFX_VERSION.
_KIN = (("gfx900", "gfx902", "gfx909", "gfx90c"), "gfx101", "gfx103", "gfx110", "gfx115", "gfx120")
# These share the name gfx9 with the Vegas, and none runs the code of another.
_INSTINCTS = ("gfx908", "gfx90a", "gfx94", "gfx95")
_TOO_OLD = ("gfx7", "gfx8")
_AMDS_OWN = "AMD's own builds, at rocm.docs.amd.com, cover more GPUs than PyTorch's."
_DISTRIBUTIONS = {
    "jax": "jax-rocm7-plugin and jax-rocm7-pjrt",
    "tensorflow": "tensorflow-rocm",
    "onnxruntime": "onnxruntime-migraphx",
}
REMEDIES = {
    "no-driver": "Install the amdgpu driver that comes with ROCm, and reboot.",
    "container": "Start the container with `--device /dev/kfd --device /dev/dri`.",
    "permission": "Run `sudo usermod -aG render,video $USER`, and log in again.",
}


def diagnose(inventory: Inventory, builds: Sequence[Build]) -> Iterator[Finding]:
    if isinstance(inventory, _scan.Gpus):
        yield from _order(inventory)
        yield from _overrides(inventory)
        yield from _unread(builds)
        yield from idle_cards("rocm", _scan.cards(), ("amdgpu", "radeon"), _how_to_bind)
    elif inventory.state == "broken" and inventory.variables:
        advice = f"Unset {inventory.variables[0]}, or write gfx1030 as 10.3.0."
        yield no_device("rocm", inventory, advice)
    elif inventory.state == "no-driver" and (cure := how_to_allow("amdgpu", _scan.cards())):
        yield no_device("rocm", inventory, cure)
    elif builds and _missing.platform_without_files() and not inventory.devices:
        yield not_listed("rocm", inventory, builds[0].package, _how_to_get_runtime())
    elif builds and inventory.state == "absent":
        yield from switched_off("rocm", "amdgpu")


def explain(error: InitError) -> str:
    if _missing.platform_without_files():
        return _how_to_get_runtime()
    return (
        "The runtime could not take the GPUs. It may be older than they are, or than the kernel's "
        "driver: `sudo dmesg | grep -E 'amdgpu|kfd'` shows the driver's side."
    )


def suggest_build(inventory: Inventory, build: Build) -> str:
    package, gpus = build.package, inventory.visible or inventory.devices
    archs = [*dict.fromkeys(filter(None, (gpu.arch for gpu in gpus)))]
    if archs and all(arch.startswith(_TOO_OLD) for arch in archs):
        return ""
    if package in indexes.TORCH_FAMILY:
        return _for_torch(inventory, build)
    if build.archs:
        return (
            f"Look for another release of {package}, or if its manual lists this GPU, compile it "
            f'for "{";".join(archs)}" (for a torch extension, in PYTORCH_ROCM_ARCH).'
        )
    if files.platform() == "win32":
        return f"On Windows, AMD builds torch. For {package}, use Linux or WSL2."
    wanted = _DISTRIBUTIONS.get(package, f"a ROCm build of {package}")
    return f"Install {wanted}, as rocm.docs.amd.com describes."


def _for_torch(inventory: Inventory, build: Build) -> str:
    if _missing.platform_without_files():
        advice = f"Install {build.package} as rocm.docs.amd.com describes for Windows and WSL2."
    elif indexes.release(build.toolkit) < indexes.release(indexes.ROCM.toolkit) or not build.archs:
        advice = f"{indexes.from_index(build.package, indexes.ROCM)} {_AMDS_OWN}"
    else:
        advice = _AMDS_OWN
    # An override is for the whole process, so only torch's own code may decide it.
    can_override = build.package == "torch" and files.platform() != "win32"
    if not (can_override and build.archs and isinstance(inventory, _scan.Gpus)):
        return advice
    models = [model or "" for _, model in _visible_models(inventory)]
    if _set_overrides() and all(can_run(build, Device("rocm", arch=each)) for each in models):
        return f"Unset {_set_overrides()}: it has code for the GPU as it is."
    for kin in (kin for kin in _KIN if all(model.startswith(kin) for model in models)):
        for arch in build.archs:
            if arch.startswith(kin) and (parts := re.fullmatch(r"gfx(\d\d?)(\d)([\da-f])", arch)):
                version = f"{parts[1]}.{parts[2]}.{int(parts[3], 16)}"
                return (
                    f"Try its {arch} code, with {_scan.OVERRIDE}={version}. If that fails: {advice}"
                )
    return advice


def _set_overrides() -> str:
    return " and ".join(name for name in sorted(os.environ) if name.startswith(_scan.OVERRIDE))


def _design(arch: str) -> str:
    """What GPUs must share for one to have any chance with another's code."""
    return next((each for each in _INSTINCTS if arch.startswith(each)), arch[:-2])


def _visible_models(found: _scan.Gpus) -> list[tuple[int, str | None]]:
    """Each visible GPU's index and own architecture."""
    pairs = zip(found.devices, found.models, strict=True)
    return sorted((gpu.index, model) for gpu, model in pairs if gpu.index is not None)


def _order(found: _scan.Gpus) -> Iterator[Finding]:
    cards = tuple(gpu for gpu in found.visible if not gpu.integrated)
    if cards and cards[0].index != 0:
        masks = " ".join(f"{n}={v}" for n, v in _mask.masks_for(cards).items())
        model = _visible_models(found)[0][1]
        yield Finding(
            "rocm",
            "integrated-first",
            f"Device 0 is the processor's own GPU ({model}). A program that takes the first "
            f"device gets that, and not the {cards[0].name or 'card'}.",
            f"Set {masks}.",
            is_fault=False,
        )


def _overrides(found: _scan.Gpus) -> Iterator[Finding]:
    for index, model in _visible_models(found):
        claimed = found.visible[index].arch
        if model and claimed and _design(model) != _design(claimed):
            yield Finding(
                "rocm",
                "bad-override",
                f"Device {index} is a {model}, and is made to pose as a {claimed}. That is of "
                "another generation, whose code crashes or hangs on it.",
                f"Correct or unset {_set_overrides()}, or mask that device.",
                is_fault=index == 0 or not found.visible[index].integrated,
            )


def _unread(builds: Sequence[Build]) -> Iterator[Finding]:
    is_unread = any(build.package == "torch" and not build.archs for build in builds)
    if is_unread and packages.fact("has_zstd", lambda: bool(device_code.zstd_module())) is False:
        problem = "Whether torch has code for this GPU was not checked: reading it may take zstd."
        advice = f"{installers.install('backports.zstd')} Then run doctor again."
        yield Finding("rocm", "no-details", problem, advice, is_fault=False)


def _how_to_bind(card: str) -> str:
    return how_to_allow("amdgpu", [card]) or (
        "`sudo dmesg | grep amdgpu` says why. A new card often needs a newer kernel or firmware."
    )


def _how_to_get_runtime() -> str:
    advice = "If this machine has an AMD GPU, update AMD's Adrenalin driver in Windows."
    if files.platform() == "win32":
        return advice
    needs_switch = os.environ.get(_scan.DXG_DETECTION) != "1"
    switch = f", and before ROCm 7.13 set {_scan.DXG_DETECTION}=1" * needs_switch
    return f"{advice} In WSL2, install librocdxg{switch}."


# For verify, simulate and snapshots

_KEYS = (_hip.ANSWER, _hip.MASKED_ANSWER)
_GPU = {**dict.fromkeys(("name", "uuid", "pci_address", "arch"), TEXT), "memory": NUMBER}


# Each model's PCI id and revision, gfx_target_version, compute units and GiB.
_CHIPS = {
    "MI210": (0x740F, 0x02, 90010, 104, 64),
    "MI300X": (0x74A1, 0x00, 90402, 304, 192),
    "MI325X": (0x74A5, 0x00, 90402, 304, 256),
    "MI355X": (0x75A3, 0x00, 90500, 256, 288),
    "RX 6700 XT": (0x73DF, 0xC1, 100301, 40, 12),
    "RX 7900 XTX": (0x744C, 0xC8, 110000, 96, 24),
    "RX 9070 XT": (0x7550, 0xC0, 120001, 64, 16),
}


def _model(model: Model, names: Sequence[str]) -> None:
    nodes, chips = "sys/devices/virtual/kfd/kfd/topology/nodes", look_up(names, _CHIPS)
    model.nodes("kfd")
    for cpu in (0, 1):
        model.write(f"{nodes}/{cpu}", gpu_id=0, properties="cpu_cores_count 48\nsimd_count 0")
    ids = [chip[0] for chip in chips]
    for number, address in enumerate(
        model.mixed_cards(ids, _scan.VENDOR, model.ACCELERATOR, "amdgpu")
    ):
        _, revision, version, units, gibibytes = chips[number]
        simds_per_unit = 2 if version >= 100000 else 4
        domain, bus, _ = address.split(":")
        properties = {
            "simd_count": units * simds_per_unit,
            "simd_per_cu": simds_per_unit,
            "gfx_target_version": version,
            "domain": int(domain, 16),
            "location_id": int(bus, 16) << 8,
            "drm_render_minor": model.render_node(address),
            "hive_id": int(version < 100000),  # xGMI joins the Instincts, and no Radeon has it.
            "unique_id": uuid5(NAMESPACE_OID, f"rocm {number}").int >> 64,
        }
        node = f"{nodes}/{2 + number}"
        model.write(model.pci(address), revision=f"{revision:#04x}", mem_info_vram_used=1 << 30)
        model.write(
            node,
            gpu_id=1000 + number,
            properties="\n".join(f"{key} {value}" for key, value in properties.items()),
        )
        bank = f"heap_type 1\nsize_in_bytes {gibibytes << 30}"
        model.write(f"{node}/mem_banks/0", properties=bank)


TOOLS = BackendTools(
    remedies=REMEDIES,
    diagnose=diagnose,
    explain=explain,
    can_run=can_run,
    suggest_build=suggest_build,
    is_integrated=_hsa.has_only_apus,
    list_devices=_hsa.list_devices,
    use_runtime=_hsa.create_queue,
    model=lambda model, count: _model(model, ["MI300X"] * count),
    named_model=_model,
    inert_settings=(_scan.OVERRIDE, _scan.DXG_DETECTION),
    shapes=dict.fromkeys(_KEYS, listing_of(_GPU)),
    unasked={"answers": dict.fromkeys(_KEYS, NOT_LISTED)},
)
