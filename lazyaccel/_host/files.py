"""Reads the machine's /proc/driver, /sys, /dev and /etc, so that a snapshot holds what was read.

A file that is missing or unreadable is an answer. Running out of descriptors or memory is not:
that raises OSError, so that nobody caches "no GPU" because of it. No device node is ever opened.
"""

import os
import sys
from _collections_abc import Callable
from _thread import get_ident

from .forks import after_fork
from .guest import hints, is_shortage, swallow

#: The part that plugins may rely on.
__all__ = ["can_use", "exists", "fact", "link_name", "names", "numbered", "read", "read_int"]

ROOT_VARIABLE = "LAZYACCEL_ROOT"
RECORDING = "lazyaccel-recording.json"
# Non-blocking, so that a FIFO in a file's place cannot hang a query.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)
_SIZE_LIMIT = 1 << 16
_CONTAINER_MARKS = (
    "/.dockerenv",
    "/run/.containerenv",
    "/run/secrets/kubernetes.io",
    "/.singularity.d",
)

#: The threads that are reading fork signs, for which LAZYACCEL_ROOT does not exist.
on_real_machine: set[int] = set()
after_fork(on_real_machine.clear)


def _attempt(call: "Callable[[str], hints.Value]", path: str) -> "hints.Value | None":
    """What a system call gives for a path, or None if there is no such file to be had."""
    try:
        return None if "\0" in path else call(path)
    except UnicodeEncodeError:  # No file has such a name either.
        return None
    except OSError as error:
        swallow(error, strict=True)
        if is_shortage(error):
            raise
        return None


def root() -> str:
    """The folder that stands for `/`, or "" on the real machine."""
    return "" if get_ident() in on_real_machine else os.environ.get(ROOT_VARIABLE, "")


class Machine:
    """Every kind of question that detection can put, answered from the files under a folder."""

    def __init__(self, top: str) -> None:
        self.top = top
        self.platform = "linux" if top else sys.platform

    def read(self, path: str) -> str | None:
        return read_real(self.top + path)

    def names(self, path: str, prefix: str) -> list[str]:
        return [name for name in names_real(self.top + path) if name.startswith(prefix)]

    def link_name(self, path: str) -> str | None:
        target = _attempt(os.readlink, self.top + path)
        return target and os.path.basename(target)

    def exists(self, path: str) -> bool:
        return exists_real(self.top + path)

    def can_use(self, node: str) -> bool:
        return os.access(self.top + node, os.R_OK | os.W_OK)

    def recall(
        self, section: str, name: str, find_out: "Callable[[], hints.Value]"
    ) -> "hints.Value":
        """Something that lies in no file under the root, but that a snapshot holds."""
        return find_out()


machines: dict[str, Machine] = {}  # by root


def machine() -> Machine:
    """Whatever answers for the present root: its files, or the one recording that it holds."""
    top = root()
    if top not in machines:
        if top and exists_real(f"{top}/{RECORDING}"):
            from .replay import Replay

            machines[top] = Replay.load(f"{top}/{RECORDING}")  # type: ignore[assignment]
        else:
            machines[top] = Machine(top)
    return machines[top]


def fact(name: str, find_out: "Callable[[], hints.Value]") -> "hints.Value":
    """Something about the machine that lies in no file. It must be a value that JSON keeps.

    Example:
        >>> kernel = files.fact("acme.kernel", platform.release)
    """
    return machine().recall("facts", name, find_out)


def platform() -> str:
    """The machine's `sys.platform`: a snapshot's own, and "linux" under any other root."""
    return machine().platform


def read(path: str) -> str | None:
    """A machine file's text without surrounding space, or None.

    Example:
        >>> version = files.read("/sys/module/acme/version")
    """
    return machine().read(path)


def read_real(path: str, limit: int = _SIZE_LIMIT) -> str | None:
    """Like `read`, for what stays real under a root, such as an installed package's file."""

    def read_start(path: str) -> str:
        descriptor = os.open(path, _READ_FLAGS)
        try:
            return os.read(descriptor, limit).decode(errors="replace").strip()
        finally:
            os.close(descriptor)

    return _attempt(read_start, path)


def read_int(path: str, base: int = 10) -> int | None:
    """A machine file that holds one integer, or None.

    Example:
        >>> node = files.read_int("/sys/class/acme/acme0/device/numa_node")
    """
    text = read(path)
    try:
        return int(text, base) if text else None
    except ValueError:
        return None


def names(path: str, prefix: str = "") -> list[str]:
    """The sorted entries of a machine folder that begin with `prefix`; none if it is unlistable.

    Example:
        >>> cards = files.names("/sys/class/acme")
    """
    return machine().names(path, prefix)


def names_real(path: str) -> list[str]:
    """Like `names`, for what stays real under a root."""
    return sorted(_attempt(os.listdir, path) or ())


def numbered(path: str, prefix: str = "") -> list[int]:
    """Each N for which a machine folder holds `<prefix>N`, in numeric order.

    Example:
        >>> numbers = files.numbered("/dev", "acme")
    """
    found = (number(name[len(prefix) :]) for name in names(path, prefix))
    return sorted({n for n in found if n is not None})


def number(text: str) -> int | None:
    """Plain decimal digits as an integer. `int` alone takes "²", "1_0" and more."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 20 else None


def link_name(path: str) -> str | None:
    """The last part of a link's target, such as a device's driver, or None.

    Example:
        >>> address = files.link_name("/sys/class/acme/acme0/device")
    """
    return machine().link_name(path)


def exists(path: str) -> bool:
    """Whether the machine has this path.

    Example:
        >>> has_driver = files.exists("/sys/module/acme")
    """
    return machine().exists(path)


def exists_real(path: str) -> bool:
    """Like `exists`, for what stays real. `os.path.exists` would swallow the host's exceptions."""
    return _attempt(os.stat, path) is not None


def resolve_real(path: str) -> str:
    """A real path with its links followed, or unchanged if it leads nowhere."""
    # Unless it is strict, it swallows every OSError.
    return _attempt(lambda path: os.path.realpath(path, strict=True), path) or path


def location(path: str) -> str:
    """Where a machine's file really lies, for native code that is to read it by itself."""
    return root() + path


def redirected(**folders: str) -> dict[str, str]:
    """The variables that send native code to this machine's folders, where it needs sending."""
    return {name: location(folder) for name, folder in folders.items() if root()}


def has_opened_foreign(*nodes: str) -> bool:
    """Whether a driver here uses one of these nodes, while the root describes another machine's."""
    from .process import Process

    # Only Linux lists what is open, so elsewhere any driver counts as foreign.
    return bool(root()) and (sys.platform != "linux" or bool({*nodes} & Process().open_files()))


def can_use(node: str) -> bool:
    """Whether this process may open a device node. Asking for both modes consults its cgroup.

    Example:
        >>> is_allowed = files.can_use("/dev/acme0")
    """
    return machine().can_use(node)


def in_container() -> bool:
    """Whether a container engine has left its mark."""
    return any(map(exists, _CONTAINER_MARKS))
