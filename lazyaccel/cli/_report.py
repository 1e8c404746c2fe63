"""The report that `lazyaccel` prints with no subcommand."""

import argparse
from typing import Any

from .._detect.choice import built_by, current
from .._detect.queries import devices, probe
from .._detect.registry import backends
from .._records import Device
from ._output import say, say_json, table

_DEVICE_HEADINGS = ("DEVICE", "KIND", "NAME", "ARCH", "MEMORY", "PCI ADDRESS", "NUMA", "UUID")


def run(arguments: argparse.Namespace) -> int:
    choice = current()
    found = [_survey(name) for name in backends()]
    if arguments.json:
        say_json({"current": choice, "backends": found})
        return 0
    rows = [
        (b["backend"], ", ".join(b["built_by"]) or None, b["state"], b["reason"]) for b in found
    ]
    say(table([("BACKEND", "BUILT BY", "STATE", "REASON"), *rows]))
    if listed := [_device_row(device) for backend in found for device in backend["devices"]]:
        say("\n" + table([_DEVICE_HEADINGS, *listed]))
    say(f"\ncurrent: {choice or 'none'}")
    return 0


def _survey(name: str) -> dict[str, Any]:
    return {
        **vars(probe(name)),
        "built_by": built_by(name),
        "devices": devices(name, visible=False),
    }


def _device_row(device: Device) -> tuple[object, ...]:
    return (
        f"{device.backend}:{'masked' if device.index is None else device.index}",
        device.kind,
        device.name,
        device.arch,
        None if device.memory is None else f"{device.memory / 2**30:.1f} GiB",
        device.pci_address,
        device.numa_node,
        device.uuid,
    )
