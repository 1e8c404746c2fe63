"""The advice that follows from a state and its cause, whoever made the hardware."""

import os
import re
import sys
from collections.abc import Iterator

from ..._backends.base import Backend
from ..._host import files
from ..._records import Inventory
from ..._words import counted
from ..vendors import Finding

_READ_WRITE = 0o6
_FIRST_PERSONAL_GROUP = 1000  # Such a group is named after a user, and no snapshot may hold that.
_CGROUP_ADVICE = (
    "Ask the scheduler for a device, as with `srun --gpus=1`, or start the container with one. "
    "For a systemd service, see its DevicePolicy and DeviceAllow."
)
_LOST_ADVICE = (
    "Restart the container: it loses its devices when the host's systemd reloads, unless each node "
    "is also given as a `--device`. If it never had them, start it with them, or ask the scheduler "
    "for one, as with `srun --gpus=1`."
)
_UUID = r"(?:GPU|MIG)-[0-9a-fA-F-]+"
_EMPTY_MASKS = ("", "NoDevFiles")  # The second is Slurm's.
_ASK_FOR_A_GPU = {
    "ray": "Ray empties the mask of a task or an actor that asked for no GPU, so give it "
    "`num_gpus=1`.",
    "slurm": "Slurm hides the GPUs from a job that asked for none, so give it `--gpus=1`.",
}
_GENERAL_ADVICE = {
    "no-driver": "Install the vendor's kernel driver, and reboot.",
    "container": "Start the container with the device, as by Docker's `--device`.",
    "no-node": "Reload the driver or reboot, so that udev creates the node. If this is a container "
    "or a sandbox, pass the node into it.",
    "permission": "Give this user read and write access to the device nodes.",
    "broken": "Look for the driver's errors in `sudo dmesg`. If it is only slow, raise "
    "LAZYACCEL_TIMEOUT.",
    "unknown": "`lazyaccel verify` asks the runtime itself, where one is installed.",
}


def of_hardware(backend: Backend, found: Inventory, is_built: bool) -> Finding:
    """Why a backend offers no device even without masks."""
    if found.state == "unknown":
        problem = f"It is not known whether a device can be used: {found.reason}."
        advice = _remedy(backend, "unknown")
        if not is_built:
            advice = f"If there is one, install a build for {backend.name}. {advice}"
        return Finding(backend.name, "unknown", problem, advice, False)
    if found.cause == "plugin":  # That is no evidence of any hardware.
        advice = "Update or uninstall the package that provides it. Other backends are unharmed."
        return Finding(backend.name, "plugin", f"Its plugin fails: {found.reason}.", advice, False)
    problem = f"No device can be used: {found.reason}."
    if found.state != "denied":
        where = "On the host, and not in this container: " * (
            found.state == "no-driver" and files.in_container()
        )
        return Finding(backend.name, found.state, problem, where + _remedy(backend, found.state))
    code, cause, advice = _denial(backend, found)
    return Finding(backend.name, code, f"{problem} {cause}".strip(), advice)


def of_masks(backend: Backend, found: Inventory) -> Iterator[Finding]:
    """A mask that hides everything or has a bad entry. One that picks some devices is meant."""
    values = {name: os.environ[name] for name in backend.masks if name in os.environ}
    named = found.variables
    problem = f"{found.reason}."
    if not named and values:
        problem += f" Here {', '.join(f'{name}={value!r}' for name, value in values.items())}."
    variables = " and ".join(named or values) or "the mask"
    total, visible = len(found.devices), len(found.visible)
    unmasked = counted(total, "device")
    advice = f"Correct or unset {variables}. Without a mask this process has {unmasked}."
    # An unknown effect goes with a grammar that is not known, or is not a list of indices.
    is_list = len(named) == 1 and found.state != "unknown"
    is_list = is_list and not named[0].endswith("_ORDER")
    if is_list and (meant := _as_list(backend, values.get(named[0], ""), total)):
        advice = f"Write {variables}={meant}: a mask is a list with commas, and nothing else."
    elif is_list and values.get(named[0]) in _EMPTY_MASKS:
        # Unsetting it would take a GPU that the scheduler has given to another task.
        scheduler = str(files.fact("scheduler", _scheduler))
        advice = _ASK_FOR_A_GPU.get(scheduler) or f"{_ASK_FOR_A_GPU['ray']} Elsewhere: {advice}"
    if found.state != "available":
        yield Finding(backend.name, found.state, problem, advice, found.state != "unknown")
    elif found.cause == "mask-cut-short":
        problem += f" That leaves {counted(visible, 'device')}."
        yield Finding(backend.name, "mask-cut-short", problem, advice, visible < total)


def _scheduler() -> str:
    if "RAY_JOB_ID" in os.environ or "RAY_RAYLET_PID" in os.environ:
        return "ray"
    return "slurm" if "SLURM_JOB_ID" in os.environ else ""


def _as_list(backend: Backend, mask: str, count: int) -> str:
    """What a mask with ranges, spaces, quotes or brackets was meant to say; or ""."""
    if uuids := re.findall(_UUID, mask):
        has_more = re.search(r"\w", re.sub(_UUID, "", mask))
        return "" if has_more or re.fullmatch(r"[\w,-]*", mask) else ",".join(uuids)
    # Not one with words, a negative number or a decimal, nor one that is a plain list already.
    if re.search(r"[A-Za-z.]|(?<![0-9])-", mask) or re.fullmatch(r"[0-9,]*", mask):
        return ""
    spans = re.findall(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", mask)
    numbers = (n for first, last in spans for n in range(int(first), int(last or first) + 1))
    meant = [n for n in dict.fromkeys(numbers) if n < count]
    return ",".join(map(str, sorted(meant) if backend.tools().mask_must_rise else meant))


def _denial(backend: Backend, found: Inventory) -> tuple[str, str, str]:
    """A code, a sentence on the cause, and the advice."""
    node = found.node
    is_refused = node and files.exists(node) and not files.can_use(node)
    cause, group = refusal(node) if node and is_refused else ("", "")
    of_cgroup = _LOST_ADVICE if files.in_container() else _CGROUP_ADVICE
    if cause == "cgroup":
        return "cgroup", f"The mode of {node} allows it, so a cgroup is the cause.", of_cgroup
    if cause == "login":
        why = f"This user joined the {group} group after this session began."
        return "permission", why, "Log in again, or restart the service."
    if cause == "group":
        advice = f"Run `sudo usermod -aG {group} $USER`, and log in again."
        if files.in_container() or group.isdigit():
            advice = (
                f"Join that group. For a container: `--group-add $(stat -c %g {node})`, or "
                "`--group-add keep-groups` under rootless Podman."
            )
        return "permission", f"{node} is for the {group} group, which this user is not in.", advice
    if cause == "mode":  # No group may use it, so joining one would not help.
        advice = f"Run `sudo chmod a+rw {node}`. To make that last, set its mode in a udev rule."
        return "permission", f"The mode of {node} refuses this user.", advice
    if found.cause == "cgroup":
        return "cgroup", "", f"{of_cgroup} Otherwise check the nodes' owner and mode."
    code = found.cause or "permission"
    return code, "", _remedy(backend, code)


def _remedy(backend: Backend, problem: str) -> str:
    remedies: dict[str, str] = {**_GENERAL_ADVICE, **backend.tools().remedies}
    return remedies.get(problem, _GENERAL_ADVICE["unknown"])


def refusal(node: str) -> tuple[str, str]:
    """Why this process is refused a node, and the node's group. The node is not opened.

    The cause is "cgroup" (the mode allows it), "group" (the group's members may), "login" (the
    user has joined that group since this session began), "mode", or "" if it is not known.
    """
    match files.fact(f"refusal:{node}", lambda: _examine_node(node)):
        case [str(cause), str(group)]:
            return cause, group
    return "", ""


def _examine_node(node: str) -> list[str]:
    if sys.platform == "win32":
        return []
    try:
        status = os.stat(files.root() + node)
    except OSError:
        return []
    is_owner = status.st_uid == os.getuid()
    is_member = status.st_gid in (os.getgid(), *os.getgroups())
    if status.st_mode >> (6 if is_owner else 3 if is_member else 0) & _READ_WRITE == _READ_WRITE:
        return ["cgroup", ""]
    if is_owner or status.st_gid == 0 or status.st_mode >> 3 & _READ_WRITE != _READ_WRITE:
        return ["mode", ""]
    import grp
    import pwd

    name = str(status.st_gid)
    try:
        group = grp.getgrgid(status.st_gid)
        if status.st_gid < _FIRST_PERSONAL_GROUP:
            name = group.gr_name
        return ["login" if pwd.getpwuid(os.getuid()).pw_name in group.gr_mem else "group", name]
    except KeyError:  # A container often has no name for either.
        return ["group", name]
