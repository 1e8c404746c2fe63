"""The tools for CUDA, with the shapes of its answers and a model of its machines."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import NAMESPACE_OID, uuid5

from ...._backends import cuda
from ...._backends.cuda import _in_child, _libcuda, _mask, _nvml, _scan
from ...._records import Inventory, Record
from .._contract import NUMBER, TEXT, BackendTools, Model, look_up
from . import _advice, _builds, _cures
from ._trap import CudaTrap

_IDENTITY = {"name": TEXT, "uuid": TEXT, "memory": NUMBER, "free?": NUMBER}
_INSTANCE = {**_IDENTITY, "gpu_instance": NUMBER, "compute_instance": NUMBER, "sms?": NUMBER}
_GPU = {
    **_IDENTITY,
    "pci_address": TEXT,
    "pci_id?": TEXT,
    "obstacle?": (set(_advice.OBSTACLES), type(None)),
    "peers?": ([str], type(None)),
    "fabric?": TEXT,
    "confidential?": (bool, type(None)),
    "minor": NUMBER,
    "index?": int,
    "cores?": NUMBER,
    "capability": ([int, int], type(None)),
    "instances": ([_INSTANCE], type(None)),
}
_SHAPES = {
    _nvml.ANSWER: (
        {"driver_version": TEXT, "gpus": [_GPU], "unreachable": [str]},
        {
            "error": str,
            "state?": {"denied", "no-driver", "broken", "unknown"},
            "cause?": ({"no-bindings", "mismatch"}, type(None)),
            "library_missing?": bool,
        },
    ),
    _mask.RANKS: [{"name": TEXT, "uuid": TEXT, "pci_address": TEXT}],
    _libcuda.START: int,
    "cuda.libraries": [str],
}


def _use_runtime() -> bool:
    _in_child.ask_driver()  # A poisoned child gets no further than cuInit.
    return True


def _newest_toolkit(inventory: Inventory) -> str | None:
    library, newest = _libcuda.find(), _libcuda.newest_cuda(inventory)
    kernel, ours = (_scan.major(each) or 0 for each in (inventory.driver_version, library.release))
    if 0 < kernel < ours and newest == library.cuda_version:
        return f"{newest} through the compat library {library.path}"
    return newest


class _Chip(Record):
    name: str
    pci_id: int
    gibibytes: int
    cores: int
    #: The SMs of a MIG instance, by its number of slices.
    mig_sms: Mapping[int, int] = {}
    board: int = 1  # how many of them NVLink joins in one server
    fabric: str | None = None
    confidential: bool = False


_AMPERE_MIG = {1: 14, 2: 28, 3: 42, 4: 56, 7: 98}
_HOPPER_MIG = {1: 16, 2: 32, 3: 60, 4: 64, 7: 132}
_FABRIC = f"{uuid5(NAMESPACE_OID, 'cuda fabric')}.1"
_CHIPS = {
    "V100": _Chip("Tesla V100-SXM2-16GB", 0x1DB1, 16, 5120, board=4),
    "T4": _Chip("Tesla T4", 0x1EB8, 15, 2560),
    "A100": _Chip("NVIDIA A100-SXM4-40GB", 0x20B0, 40, 6912, _AMPERE_MIG, board=8),
    "A10": _Chip("NVIDIA A10", 0x2236, 22, 9216),
    "L4": _Chip("NVIDIA L4", 0x27B8, 22, 7424),
    "L40S": _Chip("NVIDIA L40S", 0x26B9, 45, 18176),
    "H100": _Chip("NVIDIA H100 80GB HBM3", 0x2330, 80, 16896, _HOPPER_MIG, board=8),
    "H100 CC": _Chip("NVIDIA H100 80GB HBM3", 0x2330, 80, 16896, confidential=True),
    "H200": _Chip("NVIDIA H200", 0x2335, 141, 16896, _HOPPER_MIG, board=8),
    "B200": _Chip("NVIDIA B200", 0x2901, 180, 18944, board=8),
    "GB200": _Chip("NVIDIA GB200", 0x2941, 186, 19456, board=4, fabric=_FABRIC),
    "RTX 3090": _Chip("NVIDIA GeForce RTX 3090", 0x2204, 24, 10496),
    "RTX 4090": _Chip("NVIDIA GeForce RTX 4090", 0x2684, 24, 16384),
    "RTX 5090": _Chip("NVIDIA GeForce RTX 5090", 0x2B85, 32, 21760),
}
_VERSION, _PROC = "580.65.06", "proc/driver/nvidia"


def _model(model: Model, names: Sequence[str]) -> None:
    chips = look_up([name.partition(":")[0] for name in names], _CHIPS)
    ids = [chip.pci_id for chip in chips]
    addresses = model.mixed_cards(ids, _scan.VENDOR, model.GPU, "nvidia")
    model.write("sys/module/nvidia", version=_VERSION)
    model.write(
        _PROC,
        version=f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {_VERSION}",
        params="ModifyDeviceFiles: 1",
    )
    model.nodes("nvidiactl", "nvidia-uvm", *(f"nvidia{minor}" for minor in range(len(chips))))
    gpus = []
    for minor, (name, chip, address) in enumerate(zip(names, chips, addresses, strict=True)):
        uuid = f"GPU-{uuid5(NAMESPACE_OID, f'cuda {minor}')}"
        model.write(
            f"{_PROC}/gpus/{address}",
            information=f"Model: \t\t {chip.name}\nGPU UUID: \t {uuid}\n"
            f"Bus Location: \t {address}\nDevice Minor: \t {minor}\nGPU Excluded:\t No",
        )
        alike = [at for at, other in zip(addresses, names, strict=True) if other == name]
        first = alike.index(address) // chip.board * chip.board
        board = [] if ":" in name else alike[first : first + chip.board]
        gpus.append(
            {
                **_sized(chip.name, uuid, chip.gibibytes),
                "index": minor,
                "cores": chip.cores,
                "pci_address": address,
                "peers": [at for at in board if at != address],
                "fabric": chip.fabric,
                "confidential": chip.confidential,
                "minor": minor,
                "capability": list(_scan.of_chip(chip.pci_id)["capability"]),
                "instances": _instances(model, minor, chip, name) if ":" in name else None,
            }
        )
    model.answer(_nvml.ANSWER, {"driver_version": _VERSION, "gpus": gpus, "unreachable": []})
    # The driver's measure of "fastest" is unpublished. The newest first is how it orders the
    # chips on which the tests compare the two.
    fastest_first = sorted(gpus, key=lambda gpu: (gpu["capability"], gpu["cores"]), reverse=True)
    keys = ("name", "uuid", "pci_address")
    model.answer(_mask.RANKS, [{key: gpu[key] for key in keys} for gpu in fastest_first])
    library = {"state": "found", "path": f"/usr/lib/libcuda.so.{_VERSION}", "cuda_version": "13.0"}
    model.answer(_libcuda.ANSWER, library)


def _sized(name: str, uuid: str, gibibytes: int) -> dict[str, Any]:
    return {"name": name, "uuid": uuid, "memory": gibibytes << 30, "free": (gibibytes - 1) << 30}


def _instances(model: Model, minor: int, chip: _Chip, name: str) -> list[dict[str, Any]]:
    """Divide a GPU into the MIG profiles that follow the colon in its name."""
    if not chip.mig_sms:
        able = ", ".join(key for key, each in _CHIPS.items() if each.mig_sms)
        raise ValueError(f"cannot simulate {name!r}: for MIG, choose from {able}")
    instances: list[dict[str, Any]] = []
    slices_left, gibibytes_left = max(chip.mig_sms), chip.gibibytes
    for number, profile in enumerate(filter(None, name.partition(":")[2].split(",")), 1):
        match = re.fullmatch(r"([12347])g\.([1-9][0-9]{0,2})gb", profile.strip())
        if not match:
            raise ValueError(f"in {name!r}, {profile!r} is not a MIG profile such as 3g.40gb")
        slices, gibibytes = int(match[1]), int(match[2])
        slices_left, gibibytes_left = slices_left - slices, gibibytes_left - gibibytes
        if min(slices_left, gibibytes_left) < 0:
            raise ValueError(f"{name!r} needs more than 7 slices or {chip.gibibytes} GB")
        node = 4 + 135 * minor + 9 * number  # as in nv-caps.c
        folder = f"{_PROC}/capabilities/gpu{minor}/mig/gi{number}/ci0"
        model.write(folder, access=f"DeviceFileMinor: {node}")
        model.nodes(f"nvidia-caps/nvidia-cap{node}")
        uuid = f"MIG-{uuid5(NAMESPACE_OID, f'cuda {minor} {number}')}"
        instance = _sized(f"{chip.name} MIG {match[0]}", uuid, gibibytes)
        instance |= {"gpu_instance": number, "compute_instance": 0, "sms": chip.mig_sms[slices]}
        instances.append(instance)
    return instances


TOOLS = BackendTools(
    remedies=_cures.REMEDIES,
    diagnose=_advice.diagnose,
    explain=_cures.explain,
    newest_toolkit=_newest_toolkit,
    can_run=cuda.can_run,
    suggest_build=_builds.suggest_build,
    list_devices=_in_child.ask_driver,
    use_runtime=_use_runtime,
    model=lambda model, count: _model(model, ["H100"] * count),
    named_model=_model,
    shapes=_SHAPES,
    unasked={
        "answers": {
            _nvml.ANSWER: {"value": {"error": "the snapshot does not hold NVML's answer"}},
            _mask.RANKS: {"value": []},
        }
    },
    trap=CudaTrap,
)
