"""Checks lazyaccel's passive answers against the real runtimes, which it starts in children."""

import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import wait
from typing import Any, Literal

from .._backends import builds, registry
from .._backends.base import Backend
from .._child import call, describe_exit, timeout
from .._detect import is_built
from .._errors import InitError, LazyAccelError
from .._fork.policy import on_unsafe_fork
from .._fork.tracker import tracker
from .._host import packages
from .._records import Device, Inventory, Record
from .doctor import install_findings

Result = Literal["agrees", "differs", "unknown", "skipped"]
_Fields = Mapping[str, Any]

_LEAST_PATIENCE = 2.0  # seconds
_TORCH_PATIENCE = 6  # times a runtime's, since torch has to be imported, and may have to compile
_AT_ONCE = 4
_BUILD_ADVICE = "`lazyaccel doctor` sets torch's build beside the devices and their driver."
_IMPORT_ADVICE = (
    "The fault is in the install, since no device has been used yet. "
    '`python -c "import torch"` shows the whole traceback. Reinstall the package that it ends in, '
    "or install torch in a fresh environment."
)
# The module that teaches torch a device type, where it is not `torch_TYPE`.
_BRIDGES = {"hpu": "habana_frameworks.torch.core", "neuron": "torch_neuronx"}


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


def verify(backends: Iterable[str] = (), *, torch: bool = False) -> tuple[Check, ...]:
    """The checks of these backends; by default, of all that have hardware or a runtime here.

    With `torch`, it computes on each device too, and the default is what it was built for.
    """
    named = tuple(dict.fromkeys(map(registry.check_name, backends)))
    if torch:
        return tuple(_check_with_torch(named))
    return tuple(check for name in named or registry.backends() for check in _check(name, named))


def overall(checks: Iterable[Check]) -> Result:
    """Having compared nothing is not agreement."""
    results = {check.result for check in checks}
    if "differs" in results:
        return "differs"
    return "agrees" if "agrees" in results and "unknown" not in results else "unknown"


def _check_with_torch(named: tuple[str, ...]) -> Iterator[Check]:
    if not packages.is_installed("torch"):
        raise LazyAccelError("torch is not installed in this environment")
    here = [name for name in registry.backends() if is_built(name, "torch") and _shows(name)]
    # Without any, the hardware that torch cannot use is what there is to tell.
    for name in named or here or filter(_has_devices, registry.backends()):
        if registry.get(name).tools().list_devices:
            yield from _check(name, named)
        if is_built(name, "torch"):
            yield from _check_kernels(registry.get(name), registry.inventory(name, details=True))
        else:
            yield Check(name, "kernel", "unknown", "torch was not built for it")


def _shows(name: str) -> bool:
    return registry.inventory(name, masked=False).state != "absent"


def _has_devices(name: str) -> bool:
    return not registry.get(name).last_resort and bool(registry.inventory(name).devices)


def _check(name: str, named: tuple[str, ...]) -> Iterator[Check]:
    found = registry.inventory(name, details=True)
    if registry.get(name).tools().list_devices is None:
        listed = Outcome("missing", "only its framework can: try `--package torch`")
    else:
        listed = _outcome("list_devices", name)
    if listed.kind == "missing":
        detail = f"the state is {found.state}, and no runtime can be asked: {listed.text}"
        if named or found.state == "available":
            yield Check(name, "count", "unknown", detail)
        elif found.state != "absent":
            yield Check(name, "count", "skipped", detail)
        return
    yield from compare_devices(name, found, listed)
    if listed.kind != "died" and hasattr(os, "fork"):
        yield from _fork_experiments(name)


def _fork_experiments(name: str) -> Iterator[Check]:
    # A runtime that refuses every process has not been harmed by a fork, so there is a control.
    control = _outcome("use_runtime", name)
    if control.kind in ("died", "missing"):
        yield Check(name, "fork", "unknown", f"even without a fork, {control.text}")
        return
    patience = min(timeout(), max(_LEAST_PATIENCE, 3 * control.seconds))
    for parent in ("clean", "started"):
        subject = f"fork-{parent}"
        # There is time for the parent to start, and then to wait for its own child.
        answer = call(f"{__name__}:fork", name, parent, patience, seconds=2 * timeout())
        if "failure" in answer:
            yield Check(name, subject, "unknown", f"the parent {answer['failure']}")
        else:
            verdict, child = answer["value"]
            yield compare_fork(name, subject, verdict, control, Outcome(**child))


def _check_kernels(backend: Backend, found: Inventory) -> Iterator[Check]:
    counted = _ask_torch(backend, None, {})
    if counted.kind == "missing" or (counted.kind == "died" and _faults_of_install()):
        advice = " ".join(_faults_of_install()) or _IMPORT_ADVICE
        detail = f"torch cannot be imported: {counted.text}"
        yield Check(backend.name, "torch-count", "differs", detail, advice)
        return
    yield _compare_count(backend.name, found, counted)
    devices: tuple[Device | None, ...] = found.visible or (None,) * (counted.value or 0)
    if not counted.value:
        yield Check(backend.name, "kernel", "unknown", "torch has no device to compute on")
        return
    # A child for each: an error can spoil a whole process, and some can hold only one device.
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        yield from pool.map(_compute, [backend] * len(devices), range(len(devices)), devices)


def _faults_of_install() -> list[str]:
    """What doctor finds wrong with the packages that `import torch` loads."""
    loaded = {"torch", *builds.add_on_modules(), *builds.torch_add_ons()}
    faults = (each for each in install_findings() or () if each.is_fault and each.package in loaded)
    return [f"{each.problem} {each.advice}" for each in faults]


def _compare_count(name: str, found: Inventory, counted: Outcome) -> Check:
    ours, theirs = len(found.visible), counted.value or 0
    got = f"counts {theirs}" if counted.kind == "worked" else f"fails: {counted.text}"
    detail = f"lazyaccel says {ours or f'0 ({found.state})'}; torch {got}"
    if found.state == "unknown":
        return Check(name, "torch-count", "skipped", detail)
    # A framework has its own way to count the chips and cores of what is no GPU.
    if ours == theirs or (ours and theirs and found.visible[0].kind == "accelerator"):
        return Check(name, "torch-count", "agrees", detail)
    return Check(name, "torch-count", "differs", detail, "" if theirs else _BUILD_ADVICE)


def _compute(backend: Backend, index: int, device: Device | None) -> Check:
    masks = {}
    with suppress(LazyAccelError):  # No mask can name it, so its index has to.
        masks = backend.restrict((device,)) if device else {}
    outcome, subject = _ask_torch(backend, 0 if masks else index, masks), f"kernel-{index}"
    where = f"device {index}" + (f" ({device.name})" if device and device.name else "")
    if outcome.kind == "worked":
        return Check(backend.name, subject, "agrees", f"torch computed on {where}")
    detail = f"torch fails on {where}: {outcome.text}"
    return Check(backend.name, subject, "differs", detail, _BUILD_ADVICE)


def _ask_torch(backend: Backend, index: int | None, masks: Mapping[str, str]) -> Outcome:
    question = (backend.device_type or backend.name, backend.packages.get("torch"), index)
    return _outcome("use_torch", *question, env=masks, seconds=_TORCH_PATIENCE * timeout())


def _outcome(experiment: str, *arguments: object, **options: Any) -> Outcome:
    answer = call(f"{__name__}:{experiment}", *arguments, **options)
    if "failure" in answer:
        return Outcome("died", f"the child {answer['failure']}")
    return Outcome(**answer["value"])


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


# The experiments. Each public function below starts a runtime, and so has a child to itself.


def list_devices(name: str) -> dict[str, Any]:
    tools = registry.get(name).tools()
    assert tools.list_devices is not None
    return _attempt(tools.list_devices, tools.explain)


def use_runtime(name: str) -> dict[str, Any]:
    """The outcome's value says whether it was a use that must break after a bad fork."""
    if use := registry.get(name).tools().use_runtime:
        return _attempt(use)
    return {**list_devices(name), "value": False}


def fork(name: str, parent: str, patience: float) -> tuple[str, dict[str, Any]]:
    """The tracker's verdict on a "clean" or a "started" parent, and its forked child's outcome."""
    on_unsafe_fork("ignore")  # whatever LAZYACCEL_ON_FORK says: the unsafe fork is the point
    registry.inventory(name)  # Asking must leave a parent clean.
    if parent == "started":
        list_devices(name)  # Not through init(): the tracker has to see it by the signs alone.
    hazards = tracker.hazards(name)
    verdict = "safe" if not hazards else "unsafe" if hazards[0].certain else "uncertain"
    # A foretold hang is not sat out. One that would prove the tracker wrong gets longer.
    return verdict, _use_in_a_fork(name, patience if hazards else timeout())


def use_torch(device_type: str, bridge: str | None, index: int | None) -> dict[str, Any]:
    """Count torch's devices of a type, or compute on the one with the given index."""
    torch = None
    try:
        imported = import_module("torch")
        if not hasattr(imported, device_type):
            import_module(bridge or _BRIDGES.get(device_type, f"torch_{device_type}"))
        torch = imported
        if index is None:
            return vars(Outcome("worked", value=_count(torch, device_type)))
        _multiply(torch, f"{device_type}:{index}")
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        text = f"{type(error).__name__}: {first_line}"
        return vars(Outcome("missing" if torch is None else "refused", text))
    return vars(Outcome("worked"))


def _attempt(
    function: Callable[[], object], explain: Callable[[InitError], str] | None = None
) -> dict[str, Any]:
    began = time.monotonic()
    try:
        value = function()
        outcome = Outcome("worked", value=value)
    except InitError as error:
        outcome = Outcome("refused", str(error), advice=explain(error) if explain else "")
    except Exception as error:
        outcome = Outcome("missing", str(error) or type(error).__name__)
    return vars(outcome.replace(seconds=time.monotonic() - began))


def _count(torch: Any, device_type: str) -> int:
    if device_type == "xla":
        runtime = import_module("torch_xla.runtime")
        # Without an accelerator it offers the CPU under the same name.
        return 0 if runtime.device_type() == "CPU" else runtime.addressable_runtime_device_count()
    module = getattr(torch, device_type)
    if hasattr(module, "init"):  # Before it, a count may come from a management library.
        module.init()
    return int(module.device_count() if hasattr(module, "device_count") else module.is_available())


def _multiply(torch: Any, device: str) -> None:
    # One of torch's own kernels, and one of the vendor's BLAS library, which has its own targets.
    square = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).to(device)
    result, expected = (square @ square + 1).cpu().tolist(), [[8, 11], [16, 23]]
    if result != expected:
        raise ArithmeticError(f"the result is {result}, and should be {expected}")


def _use_in_a_fork(name: str, seconds: float) -> dict[str, Any]:
    """The outcome of `use_runtime` in a child that is forked as a program's workers are."""
    context: Any = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=lambda: writer.send(use_runtime(name)))
    child.start()
    try:
        if wait([reader, child.sentinel], seconds) and not reader.poll():
            child.join()
        if reader.poll():
            return dict(reader.recv())
        if child.exitcode is None:
            return vars(Outcome("died", f"hung for {seconds:.1f} s"))
        return vars(Outcome("died", describe_exit(child.exitcode)))
    finally:
        child.kill()
