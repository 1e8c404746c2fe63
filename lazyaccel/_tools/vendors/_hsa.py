"""What only the tools ask of AMD's GPUs, mostly through the HSA runtime in a child."""

import ctypes
import os

from ..._backends.rocm import _hip, _mask, _scan
from ..._backends.rocm._runtime import check, start
from ..._host import files, pci

_PROCESSOR_VENDOR = 0x1022
_GPU, _MULTI_PRODUCER = 1, 0
# What hsa_agent_get_info can be asked.
_QUEUE_MIN_SIZE, _DEVICE_TYPE = 13, 17
_LOCATION, _PRODUCT_NAME, _DOMAIN, _UUID = 0xA006, 0xA009, 0xA00F, 0xA011


def has_only_apus() -> bool:
    """Whether every GPU is part of the processor, even where none can be used."""
    if gpus := _scan.gpu_nodes()[0]:
        return all(
            (_scan.describe(each).arch or "").startswith(_scan.APUS) for each in gpus.values()
        )
    # An APU shares its PCI slot with the processor's own functions, such as its USB controllers.
    slots = {address[:-1] for address in pci.from_vendor(_PROCESSOR_VENDOR)}
    return bool(_scan.cards()) and all(card[:-1] in slots for card in _scan.cards())


def list_devices() -> list[dict[str, str | None]]:
    """The runtime's GPUs. It has applied ROCR_ itself; HIP's mask is applied here."""
    if files.platform() == "win32":
        return _hip.list_gpus(_hip.start())
    hsa = start()
    gpus = [_describe(hsa, agent) for agent in _gpu_agents(hsa)]
    if not (gpus and (variable := _mask.hip_variable())):
        return gpus
    parsed = _mask.parse_hip(os.environ[variable], [gpu["uuid"] for gpu in gpus])
    return [gpus[position] for position in parsed.entries]


def create_queue() -> bool:
    """Reach the kernel, as hsa_init and listing agents do not in a forked child."""
    hsa = start()
    for agent in _gpu_agents(hsa)[:1]:
        size, queue = _number(hsa, agent, _QUEUE_MIN_SIZE), ctypes.c_void_p()
        unknown = ctypes.c_uint32(-1)
        arguments = (size, _MULTI_PRODUCER, None, None, unknown, unknown, ctypes.byref(queue))
        check(hsa, "hsa_queue_create", ctypes.c_uint64(agent), *arguments)
        return True
    return False


def _gpu_agents(hsa: ctypes.CDLL) -> list[int]:
    agents: list[int] = []

    def visit(agent: int, data: int | None) -> int:
        agents.append(agent)
        return 0

    visitor = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64, ctypes.c_void_p)(visit)
    check(hsa, "hsa_iterate_agents", visitor, None)
    return [agent for agent in agents if _number(hsa, agent, _DEVICE_TYPE) == _GPU]


def _describe(hsa: ctypes.CDLL, agent: int) -> dict[str, str | None]:
    uuid = _text(hsa, agent, _UUID)
    domain, location = _number(hsa, agent, _DOMAIN), _number(hsa, agent, _LOCATION)
    return {
        "name": _text(hsa, agent, _PRODUCT_NAME),
        "uuid": None if uuid == "GPU-XX" else uuid,
        "pci_address": _scan.pci_address(domain, location),
    }


def _number(hsa: ctypes.CDLL, agent: int, attribute: int) -> int:
    value = ctypes.c_uint32()
    hsa.hsa_agent_get_info(ctypes.c_uint64(agent), attribute, ctypes.byref(value))
    return value.value


def _text(hsa: ctypes.CDLL, agent: int, attribute: int) -> str | None:
    buffer = ctypes.create_string_buffer(256)
    hsa.hsa_agent_get_info(ctypes.c_uint64(agent), attribute, buffer)
    return buffer.value.decode(errors="replace") or None
