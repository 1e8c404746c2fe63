"""Shows check-import's GPU to a module that looks for NVIDIA's files or for nvidia-smi.

Such a module would otherwise skip its CUDA code, and pass. It is for a disposable child.
"""

import builtins
import io
import json
import os
import shlex
import sys
from collections.abc import Callable
from functools import partial, update_wrapper
from pathlib import Path
from threading import get_ident
from typing import Any

from ..._backends import registry
from ..._host import files
from ..run import startup

_PLACES = ("/dev/nvidia", "/proc/driver", "/sys/module/nvidia", "/usr/bin/nvidia-smi")
_READERS = ("access", "listdir", "lstat", "open", "scandir", "stat")
_NVIDIA_SMI = Path(__file__).with_name("stand_in_nvidia_smi.py")


def show() -> Path:
    """Lay the simulated files out in a folder, and lead Python's functions there. Returns it."""
    top = Path(os.environ[files.ROOT_VARIABLE], "shown")
    for place in ("/dev", "/proc/driver", "/sys/module/nvidia"):
        _copy(place, top)
    _add_nvidia_smi(top)
    os.environ["PATH"] = os.pathsep.join([f"{top}/usr/bin", *os.get_exec_path()])
    for module, name in [*((os, name) for name in _READERS), (io, "open"), (builtins, "open")]:
        real = getattr(module, name)
        # Like the function that it replaces, a partial does not become a method in a class.
        led = update_wrapper(partial(_lead, str(top), real), real)
        setattr(module, name, led)
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            able.update([led] if real in able else [])
    for name in ("pathlib", "glob"):  # Some versions keep those functions as they are imported.
        startup.forget(name)
    return top


def doubts(top: Path) -> list[str]:
    asked = files.read_real(f"{top}/unanswered")
    return [f"it ran `nvidia-smi {asked}`, which the stand-in cannot answer"] if asked else []


def _copy(path: str, top: Path) -> None:
    if names := files.names(path):
        (top / path[1:]).mkdir(parents=True)
        for name in names:
            _copy(f"{path}/{name}", top)
    else:
        (top / path[1:]).write_text(f"{files.read(path) or ''}\n")


def _add_nvidia_smi(top: Path) -> None:
    found = registry.get("cuda").scan(False)
    gpu = found.devices[0]
    fields = {"index": "0", "count": "1", "name": gpu.name, "uuid": gpu.uuid, "compute_cap": "9.0"}
    fields |= {"memory.total": "81920 MiB", "memory.free": "81920 MiB", "memory.used": "0 MiB"}
    fields["driver_version"] = found.driver_version
    words = [sys.executable, "-IS", str(_NVIDIA_SMI), json.dumps(fields), f"{top}/unanswered"]
    (command := top / "usr/bin/nvidia-smi").parent.mkdir(parents=True)
    command.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n', "utf-8")
    command.chmod(0o755)


def _lead(top: str, real: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    first = arguments[0] if arguments else None
    if isinstance(first, str | os.PathLike) and get_ident() not in files.on_real_machine:
        path = os.fsdecode(first)
        is_listed = real.__name__ in ("listdir", "scandir") and path.rstrip("/") == "/dev"
        if is_listed or path.startswith(_PLACES):
            arguments = (top + path, *arguments[1:])
    return real(*arguments, **options)
