"""Has torch compute on each device."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ..._backends import Backend
from ..._child.ask import timeout
from ..._child.child import Child, ChildError
from ..._errors import LazyAccelError
from ..._records import Device, Inventory
from ._compare import Check, Outcome

_ANSWER_LIMIT = 1 << 20
_PATIENCE = 6  # times a runtime's, since torch has to be imported, and may have to compile
_AT_ONCE = 4
_ADVICE = "`lazyaccel doctor` sets torch's build beside the devices and their driver."


def check(backend: Backend, found: Inventory) -> Iterator[Check]:
    counted = _ask(backend, None, {})
    yield _compare_count(backend.name, found, counted)
    devices: tuple[Device | None, ...] = found.visible or (None,) * (counted.value or 0)
    if not counted.value:
        yield Check(backend.name, "kernel", "unknown", "torch has no device to compute on")
        return
    # A child for each: an error can spoil a whole process, and some can hold only one device.
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        yield from pool.map(_compute, [backend] * len(devices), range(len(devices)), devices)


def _compare_count(name: str, found: Inventory, counted: Outcome) -> Check:
    ours, theirs = len(found.visible), counted.value or 0
    got = f"counts {theirs}" if counted.kind == "worked" else f"fails: {counted.text}"
    detail = f"lazyaccel says {ours or f'0 ({found.state})'}; torch {got}"
    if found.state == "unknown":
        return Check(name, "torch-count", "skipped", detail)
    # A framework has its own way to count the chips and cores of what is no GPU.
    if ours == theirs or (ours and theirs and found.visible[0].kind == "accelerator"):
        return Check(name, "torch-count", "agrees", detail)
    return Check(name, "torch-count", "differs", detail, "" if theirs else _ADVICE)


def _compute(backend: Backend, index: int, device: Device | None) -> Check:
    masks = {}
    with suppress(LazyAccelError):  # No mask can name it, so its index has to.
        masks = backend.restrict((device,)) if device else {}
    outcome, subject = _ask(backend, 0 if masks else index, masks), f"kernel-{index}"
    where = f"device {index}" + (f" ({device.name})" if device and device.name else "")
    if outcome.kind == "worked":
        return Check(backend.name, subject, "agrees", f"torch computed on {where}")
    detail = f"torch fails on {where}: {outcome.text}"
    return Check(backend.name, subject, "differs", detail, _ADVICE)


def _ask(backend: Backend, index: int | None, masks: Mapping[str, str]) -> Outcome:
    question = [backend.device_type or backend.name, backend.packages.get("torch"), index]
    try:
        with Child(f"{__package__}._torch:serve", json.dumps(question), env=masks) as child:
            return Outcome(**json.loads(child.receive(_ANSWER_LIMIT, _PATIENCE * timeout())))
    except ChildError as error:
        return Outcome("died", f"the child {error}")
