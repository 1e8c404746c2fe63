"""The report that `lazyaccel` prints with no subcommand."""

import argparse
from typing import Any

from .._detect.choice import built_by, current
from .._detect.queries import devices, probe
from .._detect.registry import backends
from .._records import Device
from ._output import say, say_json, table

_DEVICE_HEADINGS = (
    *("DEVICE", "PHYSICAL", "KIND", "NAME", "ARCH", "MEMORY"),
    *("PCI ADDRESS", "NUMA", "UUID"),
)


def run(arguments: argparse.Namespace) -> int:
    choice = current()
    found = [_survey(name) for name in backends()]
    if arguments.json:
        say_json({"current": choice, "backends": found})
        return 0
    here = [each for each in found if each["state"] != "absent"]
    here.sort(key=lambda each: (each["backend"] != choice, not each["devices"]))
    say(f"current: {choice or 'none'}")
    if choice is None and here:
        say("Run `lazyaccel doctor` to see why.")
    if listed := [_device_row(device) for backend in here for device in backend["devices"]]:
        say("\n" + table([_DEVICE_HEADINGS, *listed]))
    if here:
        say("\n" + table([("BACKEND", "BUILT BY", "STATE", "REASON"), *map(_backend_row, here)]))
    if absent := [_label(each) for each in found if each["state"] == "absent"]:
        say(f"\nabsent: {', '.join(absent)}")
    return 0


def _survey(name: str) -> dict[str, Any]:
    return {
        **vars(probe(name)),
        "built_by": built_by(name),
        "devices": devices(name, visible=False),
    }


def _backend_row(survey: dict[str, Any]) -> tuple[object, ...]:
    built = ", ".join(survey["built_by"]) or None
    return (survey["backend"], built, survey["state"], survey["reason"])


def _label(survey: dict[str, Any]) -> str:
    built = " and ".join(survey["built_by"])
    return f"{survey['backend']}" + (built and f" (built by {built})")


def _device_row(device: Device) -> tuple[object, ...]:
    return (
        f"{device.backend}:{'masked' if device.index is None else device.index}",
        device.physical_index,
        device.kind,
        device.name,
        device.arch,
        None if device.memory is None else f"{device.memory / 2**30:.1f} GiB",
        device.pci_address,
        device.numa_node,
        device.uuid,
    )
