"""The last evidence: asks a framework itself, in a child, what nothing else can tell.

That takes seconds, so the registry comes here only for a machine that is out of the ordinary.
"""

import os
from collections.abc import Container, Iterator
from typing import Any

from .._child import Answer, ask
from .._host.cache import once
from .._records import Device, Inventory
from . import builds
from .base import Backend

# A framework that asks lazyaccel while it is imported must not start a child of its own in turn.
_IS_CHILD = "LAZYACCEL_ASKING_FRAMEWORK"
_TORCH_TYPES = ("cuda", "xpu", "mps", "mtia", "hpu")

Masks = tuple[tuple[str, str | None], ...]  # as the child is to have them: None unsets one


class AddOnBackend(Backend):
    """A backend that torch has and lazyaccel does not know."""

    def __init__(self, report: dict[str, Any]) -> None:
        self.name, self.packages = report["type"], {"torch": "torch"}
        self.dist_backend, self._report = report["dist_backend"] or "gloo", report

    def scan(self, details: bool) -> Inventory:
        return _as_inventory(self.name, "torch", self._report)


def unknown_backends(taken: Container[str]) -> Iterator[AddOnBackend]:
    for report in _answer("torch", ()).value or ():
        name = report["type"]
        if name not in taken and name.isascii() and name.isidentifier():
            yield AddOnBackend(report)


def ask_frameworks(backend: Backend, found: Inventory, masked: bool) -> Inventory:
    """What the frameworks built for a backend make of it. If none has a device, `found` stands."""
    masks = {name: os.environ[name] for name in backend.masks if name in os.environ}
    unmasked = tuple((name, None) for name in masks)
    # Only the framework knows how its runtime reads the masks.
    seen = _ask_under(backend, found, tuple(masks.items()) if masked else unmasked)
    if seen.devices:
        return seen.showing(range(len(seen.devices))) if masked else seen
    if masked and masks and (whole := _ask_under(backend, found, unmasked)).devices:
        reason = f"the framework finds no device under {' and '.join(masks)}"
        return whole.showing((), reason).replace(variables=tuple(masks))
    return seen


def _ask_under(backend: Backend, found: Inventory, masks: Masks) -> Inventory:
    refusals: list[str] = []
    for package in builds.ASKABLE:
        if not builds.is_built(backend.name, package):
            continue
        for report in _answer(package, masks).value or ():
            if report["type"] == (backend.device_type or backend.name):
                said = _as_inventory(backend.name, package, report)
                if said.devices:
                    return said.replace(refused_by=tuple(refusals))
                refusals.append(package)
                # That a framework finds nothing does not show that nothing is there.
                both = found.replace(reason=f"{found.reason}; {said.reason}")
                found = said if said.state == "broken" else both
    return found


def _as_inventory(name: str, package: str, report: dict[str, Any]) -> Inventory:
    if report["error"]:
        return Inventory("broken", f"{package} offers a device, and fails on it: {report['error']}")
    if not report["names"]:
        return Inventory("absent", f"{package} itself was asked, and finds no device")
    kind = "gpu" if report["type"] in ("cuda", "xpu", "mps") else "accelerator"
    devices = tuple(Device(name, kind=kind, name=each) for each in report["names"])
    return Inventory("available", f"{package} itself was asked, and can use it", devices)


@once
def _answer(package: str, masks: Masks) -> Answer:
    if os.environ.get(_IS_CHILD):
        return Answer(failure="was not started")
    key = f"{package}, masked" if any(value is not None for _, value in masks) else package
    return ask(key, f"{__name__}:ask_{package}", {**dict(masks), _IS_CHILD: "1"})


def ask_torch() -> list[dict[str, Any]]:
    """What torch has for each type of device. It runs only in a disposable child."""
    torch: Any = __import__("torch")
    added = getattr(torch._C, "_get_privateuse1_backend_name", str)()
    dist = getattr(getattr(torch, "distributed", None), "Backend", None)
    reports = []
    for kind in dict.fromkeys((*_TORCH_TYPES, added)):
        module = getattr(torch, kind, None)
        # torch.mps had no questions of its own at first.
        asked: Any = torch.backends.mps if kind == "mps" and module else module
        if not hasattr(asked, "is_available"):
            continue
        names, error = [], None
        try:
            if asked.is_available():
                name_of = getattr(module, "get_device_name", None)
                count = getattr(module, "device_count", lambda: 1)()
                names = [str(name_of(index)) if name_of else None for index in range(count)]
                # A virtual Mac offers a GPU on which nothing can be allocated.
                torch.ones(1, device=kind).add(1).cpu()
        except Exception as problem:
            error = _first_line(problem)
        suited = getattr(dist, "default_device_backend_map", {}).get(kind)
        reports.append({"type": kind, "names": names, "error": error, "dist_backend": suited})
    return reports


def ask_mlx() -> list[dict[str, Any]]:
    """The same of MLX, which works in some virtual Macs where torch does not."""
    mlx: Any = __import__("mlx.core").core
    names, error = [None] * mlx.metal.is_available(), None
    try:
        if names:
            mlx.eval(mlx.add(mlx.ones(1), 1, stream=mlx.gpu))
    except Exception as problem:
        error = _first_line(problem)
    return [{"type": "mps", "names": names, "error": error, "dist_backend": None}]


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:500]
