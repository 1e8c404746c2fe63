"""Asks a GPU's runtime in a child, on Windows and WSL2, where no file shows the GPU."""

import os
from typing import Any

from .._child.ask import Answer, ask
from .._detect import builds
from .._host import once
from .._records import Inventory
from . import CATALOGUE, Backend, _missing


def gpus(backend: Backend, what: str, key: str, target: str) -> list[dict[str, Any]] | Inventory:
    """The "gpus" in `target`'s answer without masks, or why there are none.

    Only a build for the backend earns a child, so that an ordinary machine starts none.
    """
    why = f"{_missing.platform_without_files()} has no files that would show an {what}"
    if not any(builds.is_built(backend.name, each) for each in CATALOGUE[backend.name].builds):
        return Inventory("unknown", why)
    answer = ask_under(backend, key, target, {})
    if answer.failure:
        return Inventory("broken", f"{why}, and the child that asked its runtime {answer.failure}")
    if "error" in answer.value:
        return Inventory("unknown", f"{why}, and {answer.value['error']}")
    return answer.value["gpus"] or Inventory("absent", f"its runtime finds no {what}")


def ask_under(backend: Backend, key: str, target: str, masks: dict[str, str]) -> Answer:
    """Ask once for these masks and the present settings."""
    env = {name: masks.get(name) for name in backend.masks}
    env |= {name: os.environ.get(name) for name in backend.settings}
    return _ask(key, target, tuple(env.items()))


@once
def _ask(key: str, target: str, env: tuple[tuple[str, str | None], ...]) -> Answer:
    return ask(key, target, dict(env))
