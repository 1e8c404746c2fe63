"""Shows check-import's GPU to a module that looks for NVIDIA's files or for nvidia-smi.

Such a module would otherwise skip its CUDA code, and pass. It is for a disposable child.
"""

import builtins
import io
import json
import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from pathlib import Path
from threading import get_ident
from typing import Any

from ..._backends import registry
from ..._host import files
from ..run import startup

_NVIDIAS = ("/dev/nvidia", "/proc/driver", "/sys/module/nvidia", "/usr/bin/nvidia-smi")
_PCI = "/sys/bus/pci/devices"
_PLACES = (*_NVIDIAS, _PCI, "/proc/modules")
_READERS = ("access", "listdir", "lstat", "open", "scandir", "stat")
_COMMANDS = {"os.system": 0, "subprocess.Popen": 1}  # where the command is in each audit event
_NVIDIA_SMI = Path(__file__).with_name("stand_in_nvidia_smi.py")


class _Led(partial[Any]):
    """Like the function that it replaces, it is pickled by name and is no method in a class."""

    __name__: str

    def __reduce__(self) -> str:
        return self.__name__


def show() -> Path:
    """Lay the simulated files out in a folder, and lead Python's functions there. Returns it."""
    top = Path(os.environ[files.ROOT_VARIABLE], "shown")
    _lay_out(top)
    os.environ["PATH"] = os.pathsep.join([f"{top}/usr/bin", *os.get_exec_path()])
    for module, name in [*((os, name) for name in _READERS), (io, "open")]:
        real = getattr(module, name)
        led = update_wrapper(_Led(_lead, str(top), real), real)
        led.__module__ = module.__name__
        setattr(module, name, led)
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            able.update([led] if real in able else [])
    builtins.open = io.open
    for name in ("pathlib", "glob"):  # Some versions keep those functions as they are imported.
        startup.forget(name)

    def note_a_command(event: str, arguments: tuple[Any, ...]) -> None:
        if (position := _COMMANDS.get(event)) is not None:
            for place in _NVIDIAS:
                if re.search(rf"(?<![\w/]){place}", str(arguments[position])):
                    (top / "doubt").write_text(f"a command looked for {place}, and cannot see it")

    sys.addaudithook(note_a_command)
    return top


def doubts(top: Path) -> list[str]:
    return [doubt] if (doubt := files.read_real(f"{top}/doubt")) else []


def _lay_out(top: Path) -> None:
    found = registry.get("cuda").scan(False)
    gpu = found.devices[0]
    fields = {"index": "0", "count": "1", "name": gpu.name, "uuid": gpu.uuid, "compute_cap": "9.0"}
    fields |= {"memory.total": "81920 MiB", "memory.free": "81920 MiB", "memory.used": "0 MiB"}
    fields["driver_version"] = found.driver_version
    smi = [sys.executable, "-IS", str(_NVIDIA_SMI), json.dumps(fields), f"{top}/doubt"]
    _write(top, "/usr/bin/nvidia-smi", f'#!/bin/sh\nexec {shlex.join(smi)} "$@"').chmod(0o755)

    # These lists keep their real entries, since other backends are watched on real hardware.
    module = "nvidia 56823808 0 - Live 0x0000000000000000 (POE)"
    card = f"{gpu.pci_address} 3D controller [0302]: NVIDIA Corporation {gpu.name} [10de:2330]"
    _write(top, "/proc/modules", f"{module}\n{files.read_real('/proc/modules') or ''}".strip())
    for name, line in (("lsmod", module), ("lspci", card)):
        script = f'#!/bin/sh\ncommand -p {name} "$@" 2>/dev/null\necho {shlex.quote(line)}'
        _write(top, f"/usr/bin/{name}", script).chmod(0o755)
    identity = (f"{_PCI}/{gpu.pci_address}/{name}" for name in ("vendor", "device", "class"))
    for place in ("/proc/driver", "/sys/module/nvidia", *identity):
        _copy(place, top)
    (top / "dev").mkdir()
    for name in files.names("/dev"):
        (top / "dev" / name).symlink_to(os.devnull)  # a character device, which can be opened
    for real in (*Path("/dev").glob("*"), *Path(_PCI).glob("*")):
        if not real.name.startswith("nvidia"):
            with suppress(FileExistsError):
                Path(f"{top}{real}").symlink_to(real)


def _copy(path: str, top: Path) -> None:
    for name in (names := files.names(path)):
        _copy(f"{path}/{name}", top)
    if not names:
        _write(top, path, files.read(path) or "")


def _write(top: Path, path: str, text: str) -> Path:
    (file := top / path[1:]).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"{text}\n", "utf-8")
    return file


def _lead(top: str, real: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    first = arguments[0] if arguments else None
    if isinstance(first, str | bytes | os.PathLike) and get_ident() not in files.on_real_machine:
        path = os.fsdecode(first)
        is_listed = real.__name__ in ("listdir", "scandir") and path.rstrip("/") == "/dev"
        if is_listed or path.startswith(_PLACES):
            led = top + path
            arguments = (os.fsencode(led) if isinstance(first, bytes) else led, *arguments[1:])
    return real(*arguments, **options)
