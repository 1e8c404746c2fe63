"""The advice that follows from a state and its reason, whoever made the hardware."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from .._backends import Backend
from .._backends._finding import Finding
from .._host import access, files
from .._plugins import Broken
from .._records import Inventory
from .._words import counted

# "/dev/kfd", or "/dev/accelN" for all that are numbered so
_NODE = re.compile(r"/dev/[\w/-]*\w", re.ASCII)
_CGROUP_ADVICE = (
    "Ask the scheduler for a device, as with `srun --gpus=1`, or start the container with one. "
    "For a systemd service, see its DevicePolicy and DeviceAllow."
)
_GENERAL_ADVICE = {
    "no-driver": "Install the vendor's kernel driver, and reboot.",
    "container": "Start the container with the device, as by Docker's `--device`.",
    "permission": "Give this user read and write access to the device nodes.",
    "broken": "Look for the driver's errors in `sudo dmesg`. If it is only slow, raise "
    "LAZYACCEL_TIMEOUT.",
    "unknown": "`lazyaccel verify` asks the runtime itself, where one is installed.",
}


def of_hardware(backend: Backend, found: Inventory) -> Finding:
    """Why a backend offers no device even without masks."""
    if found.state == "unknown":
        problem = f"It is not known whether a device can be used: {found.reason}."
        return Finding(backend.name, "unknown", problem, _remedy(backend, "unknown"), False)
    if found.state == "broken" and _is_plugins_own(backend, found.reason):
        advice = "Update or uninstall the package that provides it. Other backends are unharmed."
        return Finding(backend.name, "plugin", f"Its plugin fails: {found.reason}.", advice, False)
    problem = f"No device can be used: {found.reason}."
    if found.state != "denied":
        return Finding(backend.name, found.state, problem, _remedy(backend, found.state))
    code, cause, advice = _denial(backend, found.reason)
    return Finding(backend.name, code, f"{problem} {cause}".strip(), advice)


def of_masks(backend: Backend, found: Inventory) -> Iterator[Finding]:
    """A mask that hides everything or has a bad entry. One that picks some devices is meant."""
    values = {name: os.environ[name] for name in backend.masks if name in os.environ}
    named = [name for name in values if name in found.reason]
    problem = f"{found.reason}."
    if not named and values:
        problem += f" Here {', '.join(f'{name}={value!r}' for name, value in values.items())}."
    variables = " and ".join(named or values) or "the mask"
    total, visible = len(found.devices), len(found.visible)
    unmasked = counted(total, "device")
    advice = f"Correct or unset {variables}. Without a mask this process has {unmasked}."
    if found.state != "available":
        yield Finding(backend.name, found.state, problem, advice, found.state != "unknown")
    elif "is cut short" in found.reason:
        problem += f" That leaves {counted(visible, 'device')}."
        yield Finding(backend.name, "mask-cut-short", problem, advice, visible < total)


def _is_plugins_own(backend: Backend, reason: str) -> bool:
    """A plugin whose own code fails is no evidence of any hardware."""
    # "acme's scan() raised KeyError: 'x'"
    return isinstance(backend, Broken) or bool(re.match(r"\w+'s \w+\(\) ", reason))


def _denial(backend: Backend, reason: str) -> tuple[str, str, str]:
    """A code, a sentence on the cause, and the advice."""
    node = _refused_node(reason)
    cause, group = access.refusal(node) if node else ("", "")
    if cause == "cgroup":
        return "cgroup", f"The mode of {node} allows it, so a cgroup is the cause.", _CGROUP_ADVICE
    if cause == "login":
        why = f"This user joined the {group} group after this session began."
        return "permission", why, "Log in again, or restart the service."
    if cause == "group":
        advice = f"Run `sudo usermod -aG {group} $USER`, and log in again."
        if files.in_container() or group.isdigit():
            advice = f"Join that group. For a container: `--group-add $(stat -c %g {node})`."
        return (
            "permission",
            f"{node} is for the {group} group, and this user is outside it.",
            advice,
        )
    if cause == "mode":
        return (
            "permission",
            f"The mode of {node} refuses this user.",
            _remedy(backend, "permission"),
        )
    if "container" in reason:
        return "container", "", _remedy(backend, "container")
    if "cgroup" in reason:
        return "cgroup", "", f"{_CGROUP_ADVICE} Otherwise check the nodes' owner and mode."
    return "permission", "", _remedy(backend, "permission")


def _refused_node(reason: str) -> str | None:
    for named in _NODE.findall(reason):
        nodes = [named]
        if named.endswith("N"):
            folder, _, prefix = named[:-1].rpartition("/")
            nodes = [f"{named[:-1]}{number}" for number in files.numbered(folder, prefix)]
        for node in nodes:
            if files.exists(node) and not files.can_use(node):
                return str(node)
    return None


def _remedy(backend: Backend, problem: str) -> str:
    return backend._remedies.get(problem) or _GENERAL_ADVICE[problem]
