"""Sets what lazyaccel said beside what the runtime did."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from ..._records import Inventory, Record

Result = Literal["agrees", "differs", "unknown", "skipped"]
_Fields = Mapping[str, Any]


class Check(Record):
    """One comparison. "skipped" means that lazyaccel made no claim that could be checked."""

    backend: str
    subject: str
    result: Result
    detail: str
    advice: str = ""  # where the cause is known to lie with the machine


class Outcome(Record):
    """What became of one call to a runtime."""

    kind: Literal["worked", "refused", "missing", "died"]
    text: str = ""
    value: Any = None
    seconds: float = 0
    advice: str = ""


def compare_devices(name: str, found: Inventory, listed: Outcome) -> Iterator[Check]:
    """The checks of count, identity and order."""
    if listed.kind == "died":
        yield Check(name, "count", "unknown", listed.text)
        return
    ours, theirs = [vars(device) for device in found.visible], listed.value or []
    said = str(len(ours)) if ours else f"0 ({found.state})"
    got = f"lists {len(theirs)}" if listed.kind == "worked" else f"refuses: {listed.text}"
    result = "unknown" if found.state == "unknown" else _same(len(ours), len(theirs))
    advice = "" if result == "agrees" else listed.advice
    yield Check(name, "count", result, f"lazyaccel says {said}; the runtime {got}", advice)
    if ours and theirs:
        yield from _compare_identities(name, ours, theirs)


def compare_fork(name: str, subject: str, verdict: str, control: Outcome, child: Outcome) -> Check:
    """The tracker's verdict against a forked child's fate. `control` is a fresh process's."""
    is_harmed = child.kind != "worked" and (child.kind, child.text) != (control.kind, control.text)
    if child.kind == "worked":
        fate = "used the runtime" if child.value else "listed the devices, which proves little"
    elif child.kind == "died":
        fate = child.text
    else:
        fate = f"failed: {child.text}" if is_harmed else "was refused just as a fresh process is"

    result: Result
    if is_harmed:
        result = "differs" if verdict == "safe" else "agrees"
    elif verdict != "unsafe":
        result = "agrees"
    else:  # Only a real use of the device can show that the warning was needless.
        result = "differs" if child.value else "unknown"
    return Check(name, subject, result, f"lazyaccel says {verdict}; the forked child {fate}")


def _compare_identities(
    name: str, ours: Sequence[_Fields], theirs: Sequence[_Fields]
) -> Iterator[Check]:
    known = [
        field
        for field in ("uuid", "pci_address", "name")
        if all(device.get(field) for device in (*ours, *theirs))
    ]
    # A driver and its runtime may word one model's name differently, so it is the last resort.
    fields = [field for field in known if field != "name"] or known
    if not fields:
        yield Check(name, "identity", "skipped", "no UUID, address or name is known on both sides")
        return
    said, got = ([_identity(device, fields) for device in side] for side in (ours, theirs))
    if sorted(said) != sorted(got):
        yield Check(name, "identity", "differs", _contrast(said, got))
        return
    by = f"by {' and '.join(fields)}"
    yield Check(name, "identity", "agrees", by)
    yield Check(name, "order", _same(said, got), by if said == got else _contrast(said, got))


def _identity(device: _Fields, fields: Sequence[str]) -> str:
    # A runtime gives a UUID's bytes alone, and cannot know that it is a "MIG-" and no "GPU-".
    return " ".join(
        re.sub(r"^[A-Z]{3}-", "", device[field]).lower() if field == "uuid" else device[field]
        for field in fields
    )


def _contrast(said: Sequence[str], got: Sequence[str]) -> str:
    return f"lazyaccel says {', '.join(said)}; the runtime lists {', '.join(got)}"


def _same(ours: object, theirs: object) -> Result:
    return "agrees" if ours == theirs else "differs"
