"""Looks at a running process, usually this one, without changing it."""

import os
import sys
import time
from _collections_abc import Iterable, Iterator

from .forks import no_fork
from .guest import hints, is_shortage, swallow

_FORKED_WITHOUT_EXEC = 0x40  # the kernel's PF_FORKNOEXEC
_PAUSE = 0.002  # seconds between looks at a running thread


class Unreadable(OSError):
    """What the system shows of a process is blank, cut short or garbled."""


class _Libraries:
    """The libraries that were loaded when their code had a certain total size."""

    def __init__(self, paths: Iterable[str], code_size: int | None) -> None:
        self.code_size = code_size
        self._names = {path: os.path.normcase(os.path.basename(path)) for path in sorted(paths)}
        self._found: dict[tuple[str, ...], list[str]] = {}

    def named(self, prefixes: tuple[str, ...]) -> list[str]:
        if prefixes not in self._found:
            starts = tuple(map(os.path.normcase, prefixes))  # Windows's names have no case.
            found = [path for path, name in self._names.items() if name.startswith(starts)]
            self._found[prefixes] = found
        return self._found[prefixes].copy()


_last_libraries = _Libraries((), None)


class Process:
    """One look at a process, shared by all backends: each list is read at most once.

    What cannot be read raises OSError, which the tracker reports as "cannot tell".
    """

    def __init__(self, pid: int | None = None, *, fork_was_seen: bool = False) -> None:
        self._fork_was_seen = fork_was_seen
        self._folder = f"/proc/{pid or 'self'}"
        self._own = pid is None
        self._maps: str | None = None
        self._libraries: _Libraries | None = None
        self._open_files: set[str] | None = None
        self._spans: dict[str, list[range]] = {}
        self.libraries_found = 0  # by all calls so far

    def libraries(self, *prefixes: str) -> list[str]:
        """The paths of the loaded libraries whose file names start with one of `prefixes`."""
        if self._libraries is None:
            self._libraries = self._current_libraries()
        found = self._libraries.named(prefixes)
        self.libraries_found += len(found)
        return found

    def handle(self, path: str) -> "hints.CDLL | None":
        """A handle on a library that is already loaded here. It never loads one."""
        from . import system

        return system.already_loaded(path)

    def open_files(self) -> set[str]:
        """What the descriptors point to, such as "/dev/kfd". Empty except on Linux."""
        if self._open_files is None:
            is_linux = sys.platform == "linux"
            self._open_files = _link_targets(f"{self._folder}/fd") if is_linux else set()
        return self._open_files

    def has_socket(self, prefix: str) -> bool:
        """Whether a Unix socket whose name starts with `prefix`, such as "@name", is open."""
        inodes = {path[8:-1] for path in self.open_files() if path.startswith("socket:[")}
        if not inodes:
            return False
        # "0000000000000000: 00000002 00000000 00010000 0005 01 31337 @name"
        rows = (line.split() for line in _read(f"{self._folder}/net/unix").split("\n"))
        return any(len(row) > 7 and row[6] in inodes and row[7].startswith(prefix) for row in rows)

    def thread_names(self, older_than: "Process | None" = None) -> Iterator[str]:
        """The kernel's name for each thread, or each older than a process. Only Linux has any."""
        names = dict(self._thread_files("comm", self._threads(older_than)))
        if not names and not older_than and sys.platform == "linux":
            raise Unreadable(f"{self._folder}/task names no thread")
        return iter(names.values())

    def has_mapping_at(self, address: int) -> bool:
        return f"\n{address:08x}-" in f"\n{self._read_maps()}"

    def waits_inside(self, path: str) -> bool:
        """Whether a thread sleeps on a lock in a library's own data, as an idle worker does."""
        try:
            spans = self.spans(path)
            return any(call and call[1] in span for call in self.native_waits() for span in spans)
        except PermissionError:  # Yama denies a debugger's rights over a parent.
            return False

    def native_waits(
        self, patience: float = 0.04, older_than: "Process | None" = None
    ) -> Iterator[list[int] | None]:
        """The system call that each thread which is not Python's sleeps in, as the kernel gives it.

        That is its number, its arguments, the stack pointer and the instruction pointer. None
        stands for one that runs for `patience` seconds, or that the kernel says nothing of.
        """
        pending = self._threads(older_than) - _python_threads()
        # A worker that has only just been created, or been used, is still on its way to sleep.
        for pauses_left in range(int(patience / _PAUSE), -1, -1):
            calls = dict(self._thread_files("syscall", pending))
            for thread, call in calls.items():
                # "202 0x7faa828a8060 0x189 ...": the call's number, then its arguments.
                if len(words := call.split()) > 4:
                    pending.remove(thread)
                    yield [_number(word, 0) for word in words]
            if pending.isdisjoint(calls) or not pauses_left:
                break
            time.sleep(_PAUSE)
        yield from (None for _ in self._thread_files("comm", pending))

    def flag(self, module: str, *attributes: str) -> "hints.Any":
        """An attribute of a module that is already imported here, or None. It imports nothing."""
        value: hints.Any = sys.modules.get(module) if self._own else None
        for attribute in attributes:
            if value is None:
                return None
            try:  # Not getattr: a lazy module would answer by importing.
                value = object.__getattribute__(value, "__dict__").get(attribute)
            except AttributeError:
                return None
        return value

    def forked_from(self) -> "Process | None":
        """The parent, if it forked this process unseen by lazyaccel, with no exec since."""
        if self._fork_was_seen or sys.platform != "linux":
            return None
        _, parent, flags = parse_stat(_read(f"{self._folder}/stat"))
        return Process(parent or 1) if flags & _FORKED_WITHOUT_EXEC else None

    def _current_libraries(self) -> _Libraries:
        # Listing them takes a millisecond beside torch, so first ask if any code came or went.
        global _last_libraries
        code_size = _code_size() if self._own else None
        libraries = _last_libraries
        if code_size is None or code_size != libraries.code_size:
            libraries = _Libraries(self._library_paths(), code_size)
            if code_size is not None:
                _last_libraries = libraries
        return libraries

    def _library_paths(self) -> set[str]:
        try:
            lines = self._read_maps().split("\n")
        except OSError as error:
            swallow(error, strict=True)
            if not self._own or is_shortage(error):
                raise
            lines = []
        # "7f0a...-7f0b... r-xp 00026000 fe:00 1234    /usr/lib/libc.so.6"
        code = (line for line in lines if "xp " in line and "/" in line)
        paths = {line[line.index("/") :].removesuffix(" (deleted)") for line in code}
        if paths or not self._own:
            return paths
        # No /proc, or a sandbox's blank one. A child must not inherit the loader's lock held.
        with no_fork:
            from . import system

            return set(system.loaded_paths())

    def _read_maps(self) -> str:
        if self._maps is None:
            self._maps = _read(f"{self._folder}/maps")
        return self._maps

    def spans(self, path: str) -> list[range]:
        """The addresses of a library's code and data."""
        if path not in self._spans:
            spans, follows = [], False
            for line in self._read_maps().split("\n") if sys.platform == "linux" else ():
                # A library's zero-filled data is the nameless mapping that comes after its own.
                if path in line or (follows and len(line.split()) == 5):
                    start, _, end = line.partition(" ")[0].partition("-")
                    spans.append(range(_number(start, 16), _number(end, 16)))
                follows = path in line
            self._spans[path] = spans
        return self._spans[path]

    def _threads(self, older_than: "Process | None") -> set[int]:
        names = os.listdir(f"{self._folder}/task") if sys.platform == "linux" else ()
        threads = set(map(_number, names))
        if older_than is None:
            return threads
        born = _birth(_read(f"{older_than._folder}/stat"))
        stats = self._thread_files("stat", threads)
        return {thread for thread, stat in stats if _birth(stat) < born}

    def _thread_files(self, name: str, threads: set[int]) -> Iterator[tuple[int, str]]:
        for thread in threads:
            try:
                yield thread, _read(f"{self._folder}/task/{thread}/{name}").strip()
            except (FileNotFoundError, ProcessLookupError):  # it has ended
                pass


def parse_stat(text: str) -> tuple[str, int, int]:
    """A process's name, its parent's id and its flags. OSError if they are not there."""
    # "4047 (python) R 3921 3921 1477 0 -1 4194368 ...": the name can hold anything.
    return text.rpartition(")")[0].partition("(")[2], _stat_field(text, 1), _stat_field(text, 6)


def _birth(stat: str) -> tuple[int, int]:
    """When a thread began: in clock ticks, and within one tick by its id."""
    return _stat_field(stat, 19), _number(stat.partition(" ")[0])


def _stat_field(stat: str, position: int) -> int:
    fields = stat.rpartition(")")[2].split()
    return _number(fields[position] if position < len(fields) else "")


def _number(text: str, base: int = 10) -> int:
    try:
        return int(text, base)
    except ValueError:
        raise Unreadable(f"a file in /proc makes no sense: {text[:20]!r} is no number") from None


def _link_targets(path: str) -> set[str]:
    found = set()
    folder = os.open(path, os.O_RDONLY)  # Resolving /proc/self for each link doubles the cost.
    try:
        for name in os.listdir(folder):
            try:
                found.add(os.readlink(name, dir_fd=folder))
            except FileNotFoundError:  # closed meanwhile, as the listing's own always is
                pass
    finally:
        os.close(folder)
    return found


def _code_size() -> int | None:
    """The kernel's count of this process's library code, in KiB. gVisor and WSL1 keep none."""
    try:
        return _number(_read("/proc/self/status").partition("\nVmLib:")[2].split("kB")[0]) or None
    except OSError as error:
        swallow(error, strict=True)
        return None


def _python_threads() -> set[int | None]:
    import threading

    ids = (getattr(thread, "native_id", None) for thread in threading.enumerate())  # eventlet
    return {threading.get_native_id(), *ids}


def _read(path: str) -> str:
    if sys.platform != "linux":  # On Windows, any user could have made a folder of that name.
        raise Unreadable(f"only Linux has {path}")
    with open(path, "rb", buffering=0) as file:
        content = file.read()
    if not content.endswith(b"\n"):  # What is not there would pass for a runtime not started.
        raise Unreadable(f"{path} is blank or cut short")
    return os.fsdecode(content)
