"""The report that `lazyaccel` prints with no subcommand, and `current` and `count`."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .. import __version__
from .._backends import builds, registry
from .._detect import built_by, current, device_count, devices, free_memory, known_packages, probe
from .._errors import LazyAccelError
from .._host import files
from .._records import Device
from .._words import counted
from ._output import AddCommand, add_json_option, complain, paragraph, say, say_json, table

_HEADINGS = ("DEVICE", "PHYSICAL", "NAME", "ARCH", "FREE / MEMORY", "PCI ADDRESS", "NUMA", "UUID")
_DISPENSABLE = ("UUID", "NUMA", "PCI ADDRESS", "PHYSICAL")  # The first goes first.

_Survey = Mapping[str, Any]


def add_commands(add: AddCommand) -> None:
    parser = add("current", _current)
    parser.add_argument("--package", help="count only this package's build, such as torch")
    add_json_option(parser)

    parser = add("count", _count)
    parser.add_argument("backend", nargs="?", help="default: the one this process would use")
    add_json_option(parser)


def _current(arguments: argparse.Namespace) -> int:
    """Print the backend that this process would use. With none, print nothing and exit 1."""
    choice = current(package=arguments.package)
    if arguments.json:
        say_json({"current": choice})
    elif choice:
        say(choice)
    else:
        complain("no backend is both built and available; run `lazyaccel doctor` to see why")
    return 0 if choice else 1


def _count(arguments: argparse.Namespace) -> int:
    """Print how many devices this process can see."""
    count = device_count(arguments.backend)
    if arguments.json:
        say_json({"count": count})
    else:
        say(str(count))
    return 0


def report(arguments: argparse.Namespace) -> int:
    current()  # Choosing may discover a backend that only torch knows.
    found = [_survey(name) for name in registry.backends()]
    choice = current()  # The survey may have shown a device to be of no use.
    if arguments.json:
        say_json({"current": choice, "backends": found})
        return 0
    here = [each for each in found if each["state"] != "absent"]
    here.sort(key=lambda each: (each["backend"] != choice, not each["devices"]))
    visible = [row for each in here for row in _device_rows(each["backend"])]
    states = [row for each in here for row in _backend_rows(each)]
    if absent := [each["backend"] for each in found if each["state"] == "absent"]:
        states.append(("absent:", ", ".join(absent)))
    has_hardware = any(not registry.get(each["backend"]).last_resort for each in here)
    parts = [
        f"current: {choice or 'none'}",
        table([_HEADINGS, *visible], wrapped=2, dispensable=_DISPENSABLE) if visible else "",
        table(states),
        table([*_package_rows(found), (f"lazyaccel {__version__}", f"on {files.platform()}")]),
        paragraph(_pointer(has_idle_hardware=has_hardware and choice is None)),
    ]
    say("\n\n".join(filter(None, parts)))
    return 0


def _survey(name: str) -> _Survey:
    listed = devices(name, visible=False)  # First, since the details can change the state.
    return {**vars(probe(name)), "built_by": built_by(name), "devices": listed}


def _device_rows(backend: str) -> Iterator[tuple[object, ...]]:
    for device, free in zip(devices(backend), free_memory(backend), strict=False):
        sizes = ("?" if size is None else f"{size / 2**30:.1f}" for size in (free, device.memory))
        yield (
            f"{backend}:{'?' if device.index is None else device.index}",
            device.physical_index,
            f"{device.name} (CPU)" if device.name and device.kind == "cpu" else device.name,
            device.arch,
            None if free is None and device.memory is None else f"{' / '.join(sizes)} GiB",
            device.pci_address,
            device.numa_node,
            device.uuid,
        )


def _backend_rows(survey: _Survey) -> Iterator[tuple[str, str]]:
    name, version = survey["backend"], survey["driver_version"]
    yield f"{name}:", f"{survey['state']}: {survey['reason']}"
    visible = devices(name)  # They have no index either where their order is unknown.
    if masked := [each for each in survey["devices"] if each.index is None and each not in visible]:
        yield "", f"not visible: {_grouped(masked)}"
    newest_toolkit = registry.get(name).tools().newest_toolkit
    newest = survey["devices"] and newest_toolkit and newest_toolkit(registry.inventory(name))
    if version or newest:
        runs = f", which runs {name} up to {newest}" if newest else ""
        yield "", f"driver {version or 'of unknown version'}{runs}"


def _grouped(listed: Sequence[Device]) -> str:
    """As in "2 x Tesla T4 (physical 0, 3)"."""
    groups = []
    for name in dict.fromkeys(device.name for device in listed):
        alike = [device.physical_index for device in listed if device.name == name]
        numbers = ", ".join(str(each) for each in dict.fromkeys(alike) if each is not None)
        group = f"{len(alike)} x {name}" if name else counted(len(alike), "device")
        groups.append(f"{group} (physical {numbers})" if numbers else group)
    return "; ".join(groups)


def _package_rows(found: Sequence[_Survey]) -> Iterator[tuple[str, str]]:
    from .._tools.doctor import version_of

    for package in known_packages():
        targets = [
            f"{each['backend']} {builds.toolkit(each['backend'], package) or ''}".strip()
            for each in found
            if package in each["built_by"]
        ]
        is_framework = package in builds.PACKAGES and package not in builds.BINDINGS
        if targets or (is_framework and builds.is_installed(package)):
            label = f"{package} {version_of(package) or ''}"
            yield label, f"built for {' and '.join(targets) or 'the CPU alone'}"


def _pointer(*, has_idle_hardware: bool) -> str:
    from .._tools.doctor import findings

    try:
        faults = sum(finding.is_fault for finding in findings(tries=False))
    except LazyAccelError as error:
        return f"Something is amiss: {error}"
    if faults:
        return f"Found {counted(faults, 'fault')}. Run `lazyaccel doctor` to see what to do."
    return "Run `lazyaccel doctor` to see why nothing is chosen." if has_idle_hardware else ""
