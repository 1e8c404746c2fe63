"""Has a runtime describe its devices in a child, and keeps the answers for later masks."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._child.ask import ask
from .._host import cached, once
from .._records import Device

Properties = Mapping[str, Any]


def shape(numbers: Iterable[str]) -> dict[str, Any]:
    """What a snapshot's copy of an answer must look like, given the fields that are numbers."""
    texts = dict.fromkeys(["identity", "name", "gcnArchName", "uuid?"], str)
    return {"masks": [(str, type(None))], "devices": [{**texts, **dict.fromkeys(numbers, int)}]}


def answer(masks: Sequence[str], devices: Sequence[Properties]) -> dict[str, Any]:
    """What a child returns. Each device's "identity" is its UUID, or else its PCI address."""
    return {"masks": [os.environ.get(name) for name in masks], "devices": devices}


def described(
    devices: Sequence[Device], masks: Sequence[str], key: str, target: str
) -> tuple[Properties, ...] | None:
    """The runtime's account of the visible devices: empty if it refuses, None if unknown.

    The child keeps the masks, since a faulty GPU that they hide would keep it from starting.
    """
    setting = [os.environ.get(name) for name in masks]
    if (found := _recall(devices, setting, key)) is None:
        _ask(key, target, *setting)
        found = _recall(devices, setting, key)
    return found


def _recall(
    devices: Sequence[Device], setting: list[str | None], key: str
) -> tuple[Properties, ...] | None:
    for earlier in _answers(key):
        if earlier["masks"] == setting:
            return tuple(earlier["devices"])
        matches = [[each for each in earlier["devices"] if _is(each, d)] for d in devices]
        if all(len(each) == 1 for each in matches):
            return tuple(each[0] for each in matches)
    return None


def _is(properties: Properties, device: Device) -> bool:
    return properties["identity"] in (device.uuid, device.pci_address)


@cached
def _answers(key: str) -> list[dict[str, Any]]:
    return []


@once
def _ask(key: str, target: str, *setting: str | None) -> None:
    if value := ask(key, target).value:
        _answers(key).append(value)
