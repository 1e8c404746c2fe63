"""For when the files show no device: says why, or asks the runtime where files cannot tell."""

import os

from .._host import files, pci
from .._host.cache import once
from .._host.guest import hints
from .._records import Inventory
from . import builds
from .base import Backend

_RENDER_GROUP = ("/dev/kfd", "/dev/dri/")


def denied(node: str) -> Inventory:
    """The driver has a device, and this process cannot open its node."""
    cause: hints.Cause
    if files.exists(node):
        group = " (the render group usually may)" if node.startswith(_RENDER_GROUP) else ""
        reason, cause = f"this process may not open {node}{group}", "permission"
    elif files.in_container():
        reason, cause = f"this container was started without {node}", "container"
    else:
        reason, cause = f"the driver is loaded, but there is no {node}", "no-node"
    return Inventory("denied", reason, cause=cause, node=node)


def unusable(what: str, cards: list[str], drivers: tuple[str, ...], node: str) -> Inventory:
    """No node was found for `cards`, the PCI addresses of this vendor's hardware."""
    if not cards:
        return Inventory("absent", f"no {what} was found")
    if any(pci.driver(card) in drivers for card in cards):
        return denied(node)
    where = f"the {what} at {cards[0]}"
    if driver := pci.driver(cards[0]):
        return Inventory("no-driver", f"{where} is bound to {driver}, not to {drivers[0]}")
    return Inventory("no-driver", f"no driver is loaded for {where}")


def platform_without_files() -> str | None:
    """This platform's name, if any vendor's GPU can be present on it and show in no file."""
    if files.platform() == "win32":
        return "Windows"
    return "WSL2" if files.exists("/dev/dxg") else None


def ask_for_gpus(
    backend: Backend, what: str, key: str, target: str
) -> "list[dict[str, hints.Any]] | Inventory":
    """The "gpus" in `target`'s answer without masks, or why there are none.

    Only a build for the backend earns a child, so that an ordinary machine starts none.
    """
    why = f"{platform_without_files()} has no files that would show an {what}"
    if not any(builds.is_built(backend.name, each) for each in builds.PACKAGES):
        return Inventory("unknown", why)
    answer = ask_under(backend, key, target, {})
    if answer.failure:
        return Inventory("broken", f"{why}, and the child that asked its runtime {answer.failure}")
    if "error" in answer.value:
        return Inventory("unknown", f"{why}, and {answer.value['error']}")
    return answer.value["gpus"] or Inventory("absent", f"its runtime finds no {what}")


def ask_under(backend: Backend, key: str, target: str, masks: dict[str, str]) -> "hints.Any":
    """Ask once for these masks and the present settings."""
    env = {name: masks.get(name) for name in backend.masks}
    env |= {name: os.environ.get(name) for name in backend.settings}
    return _ask(key, target, tuple(env.items()))


@once
def _ask(key: str, target: str, env: tuple[tuple[str, str | None], ...]) -> "hints.Any":
    from .._child import ask

    return ask(key, target, dict(env))
