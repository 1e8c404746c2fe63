"""What the tools know of ROCm."""

from uuid import NAMESPACE_OID, uuid5

from ..._host import files
from .._model import Model
from .._tools import NOT_LISTED, NUMBER, TEXT, BackendTools, listing_of
from . import _advice, _asked, _code, _hip, _properties, _runtime, _scan

_KEYS = (_asked.ANSWER, _asked.MASKED_ANSWER)
_GPU = {**dict.fromkeys(("name", "uuid", "pci_address", "arch"), TEXT), "memory": NUMBER}


def _list_devices() -> list[dict[str, str | None]]:
    return _hip.list_devices() if files.platform() == "win32" else _runtime.list_devices()


def _model(model: Model, count: int) -> None:
    nodes = "sys/devices/virtual/kfd/kfd/topology/nodes"
    model.nodes("kfd")
    model.files["usr/share/libdrm/amdgpu.ids"] = "1.0.0\n74A1,\t00,\tAMD Instinct MI300X\n"
    for cpu in (0, 1):
        model.write(f"{nodes}/{cpu}", gpu_id=0, properties="cpu_cores_count 48\nsimd_count 0")
    gpus = []
    for number, address in enumerate(
        model.cards(count, _scan.VENDOR, 0x74A1, model.ACCELERATOR, "amdgpu")
    ):
        domain, bus, _ = address.split(":")
        properties = {
            "simd_count": 1216,
            "simd_per_cu": 4,
            "gfx_target_version": 90402,
            "domain": int(domain, 16),
            "location_id": int(bus, 16) << 8,
            "drm_render_minor": model.render_node(address),
            "unique_id": uuid5(NAMESPACE_OID, f"rocm {number}").int >> 64,
        }
        node = f"{nodes}/{2 + number}"
        model.write(model.pci(address), revision="0x00", mem_info_vram_used=1 << 30)
        model.write(
            node,
            gpu_id=1000 + number,
            properties="\n".join(f"{key} {value}" for key, value in properties.items()),
        )
        model.write(f"{node}/mem_banks/0", properties=f"heap_type 1\nsize_in_bytes {192 << 30}")
        gpus.append((address, properties["unique_id"]))
    model.answer(_properties.ANSWER, _properties.modelled(gpus))


TOOLS = BackendTools(
    remedies=_advice.REMEDIES,
    diagnose=_advice.diagnose,
    explain=_advice.explain,
    can_run=_code.can_run,
    suggest_build=_advice.suggest_build,
    is_integrated=_scan.has_only_apus,
    list_devices=_list_devices,
    use_runtime=_runtime.create_queue,
    model=_model,
    inert_settings=(_scan.OVERRIDE, _scan.DXG_DETECTION),
    shapes={_properties.ANSWER: _properties.SHAPE, **dict.fromkeys(_KEYS, listing_of(_GPU))},
    unasked={"answers": dict.fromkeys(_KEYS, NOT_LISTED)},
)
