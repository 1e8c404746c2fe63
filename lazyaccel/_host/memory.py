"""How much more memory this process and its children can take.

LAZYACCEL_ROOT does not apply: jobs on a simulated machine still take real memory.
"""

import ctypes
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from . import system
from .files import number
from .guest import swallow

# For each kind of cgroup: the limits' files, the usage's file, and the prefix in memory.stat.
_CGROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ""),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}
# 40 36 0:36 /docker/1f /sys/fs/cgroup/memory rw,relatime shared:9 - cgroup cgroup rw,memory
_CGROUP_MOUNT = re.compile(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", re.MULTILINE)
# 4:memory:/docker/1f in version 1, and 0::/user.slice in version 2
_MEMBERSHIP = re.compile(r"^\d+:([^:\n]*):(/.*)$", re.MULTILINE)


def available_memory() -> int | None:
    """The bytes that can be had without swapping or being killed, or None if that is unknown."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        return int(status[2]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else None
    if sys.platform == "darwin":
        total, percent_free = map(system.sysctl_number, ("hw.memsize", "kern.memorystatus_level"))
        return total * percent_free // 100 if total and percent_free else None
    return free_on_linux(Path("/proc"))


def free_on_linux(proc: Path) -> int | None:
    """The least that the machine, this process's cgroup or any cgroup above it has left."""
    amounts = [room for kind, folder in _cgroups(proc) for room in _room_in(kind, folder)]
    if (kibibytes := _field(_read(proc / "meminfo"), "MemAvailable:")) is not None:
        amounts.append(kibibytes * 1024)
    return min(amounts, default=None)


def _cgroups(proc: Path) -> Iterator[tuple[str, Path]]:
    """The kind and folder of each visible cgroup that can limit this process's memory."""
    paths = {
        "cgroup" if controllers else "cgroup2": PurePosixPath(path)
        for controllers, path in _MEMBERSHIP.findall(_read(proc / "self/cgroup"))
        if not controllers or "memory" in controllers.split(",")
    }
    for root, mount_point, kind, options in _CGROUP_MOUNT.findall(_read(proc / "self/mountinfo")):
        if kind not in paths or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        # A container mounts only its own part of the tree.
        if ".." not in paths[kind].parts and paths[kind].is_relative_to(_unescape(root)):
            own = paths[kind].relative_to(_unescape(root))
            for level in (own, *own.parents):
                yield kind, Path(_unescape(mount_point), level)


def _room_in(kind: str, folder: Path) -> Iterator[int]:
    limit_files, usage_file, prefix = _CGROUP_FILES[kind]
    for name in limit_files:
        limit = number(_read(folder / name))
        if limit is None or limit >= 1 << 62:  # "max", which version 1 spells as a huge number
            continue
        # Cached files count as used, but the kernel drops them before it kills anything.
        stat = _read(folder / "memory.stat")
        cached = sum(_field(stat, f"{prefix}{age}_file") or 0 for age in ("active", "inactive"))
        used = max(0, (number(_read(folder / usage_file)) or 0) - cached)
        yield max(0, limit - used)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape").strip()
    except OSError as error:
        swallow(error, strict=True)
        return ""


def _field(text: str, name: str) -> int | None:
    found = re.search(rf"^{name} +(\S+)", text, re.MULTILINE)
    return number(found[1]) if found else None


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
