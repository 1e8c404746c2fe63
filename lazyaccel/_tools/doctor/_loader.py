"""Asks glibc's dynamic loader what a library would load, as `ldd -r` does.

With LD_TRACE_LOADED_OBJECTS set, the loader maps the libraries, lists them and exits before any
of their code runs. It is given this Python as the program, so that Python's own search path counts.
Source: man7.org/linux/man-pages/man8/ld.so.8.html
"""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module

from ..._backends.binary import Binary, DamagedError, Tables
from ..._child import describe_exit, timeout
from ..._host.guest import debug, swallow
from ..._records import Record

_FOUND = re.compile(r"^\t(?:(\S+) => )?(.+) \(0x[0-9a-f]+\)$", re.MULTILINE)
_NOT_FOUND = re.compile(r"^\t(\S+) => not found$", re.MULTILINE)
_NOT_PRELOADED = re.compile(r"object '(.+?)' from LD_PRELOAD cannot be preloaded")
_FAILURE = re.compile(r"error while loading shared libraries: (.+)")
_NO_VERSION = re.compile(r": ([^:\n]+): version `(.+?)' not found")
_NO_SYMBOL = re.compile(r"^undefined symbol: (?!_?Py)([^\s,]+)", re.MULTILINE)
_CHUNK = 4 << 20


class Trace(Record):
    """What the loader made of some libraries."""

    paths: Mapping[str, str]  # by the name that was asked for
    missing: Sequence[str]
    borrowed: Sequence[str]  # found only in a wheel's folder that the loader does not search
    versions: Sequence[str]  # such as "version GLIBCXX_3.4.30 of /lib/libstdc++.so.6"
    env: Mapping[str, str]  # the variables under which it was asked
    failure: str  # why it gave up, such as "/lib/libnccl.so.2: file too short"

    def undefined_symbols(self) -> list[str]:
        """Binding them takes ten times as long as the rest, so it is done only on request."""
        if self.missing:  # Everything in a missing library would be among them.
            return []
        return _NO_SYMBOL.findall(_run({**self.env, "LD_BIND_NOW": "1", "LD_WARN": "1"}))


def trace(paths: Sequence[str], names: Sequence[str], in_wheels: Mapping[str, str]) -> Trace | None:
    """Load these files in order, and then these names. None means that the loader cannot tell.

    A library that the loader misses is taken from `in_wheels`, since many packages load their
    dependencies from other wheels themselves.
    """
    if not _has_glibc():
        return None
    # By name and folder, because LD_PRELOAD cannot hold a path with a space in it.
    own = [os.path.basename(path) for path in paths]
    preload = " ".join([os.environ.get("LD_PRELOAD", ""), *own, *names])
    folders = [*map(os.path.dirname, paths[::-1]), *_entries("LD_LIBRARY_PATH")]
    if names:  # The library that opens them has a search path of its own.
        own_path = names_in(paths[-1], rb"\$ORIGIN[^:\0]*", b".dynstr")
        folders += (each.replace("$ORIGIN", os.path.dirname(paths[-1])) for each in own_path)
    borrowed: list[str] = []
    while True:
        env = {"LD_PRELOAD": preload, "LD_LIBRARY_PATH": ":".join(folders)}
        output = _run(env)
        refused = _NOT_PRELOADED.findall(output)
        if not output or set(own) & set(refused):
            return None
        missing = [*_NOT_FOUND.findall(output), *(name for name in refused if name in names)]
        more = {os.path.dirname(in_wheels[name]) for name in missing if name in in_wheels}
        if not (more := more - set(folders)):
            break
        borrowed += (name for name in missing if name in in_wheels)
        folders += sorted(more)
    return Trace(
        {name or path: path for name, path in _FOUND.findall(output)},
        list(dict.fromkeys(missing)),
        list(dict.fromkeys(borrowed)),
        [f"version {version} of {path}" for path, version in _NO_VERSION.findall(output)],
        env,
        "".join(_FAILURE.findall(output)[:1]),
    )


class _Loaded(BaseException):
    """Cuts an import short, past any `except Exception` of the package's."""


def loads(package: str, choices: Sequence[Sequence[str]]) -> bool:
    """Whether all the libraries of one choice load once a package is imported. For a child only."""

    def opens(mode: int) -> bool:
        for names in choices:
            with suppress(OSError):
                return all(ctypes.CDLL(name, mode) for name in names)
        return False

    def stop_when_loaded(event: str, arguments: object) -> None:
        if event == "import" and is_importing and opens(getattr(os, "RTLD_NOLOAD", 0)):
            raise _Loaded  # The rest of torch's import would take seconds.

    is_importing = True
    sys.addaudithook(stop_when_loaded)
    with suppress(Exception, _Loaded):
        import_module(package)
    is_importing = False
    return opens(0)


def replacements(found: Trace, in_wheels: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """Each variable, file and name by which the environment replaces a wheel's library."""
    preloaded = [found.paths[each] for each in _entries("LD_PRELOAD") if each in found.paths]
    searched = set(map(os.path.realpath, _entries("LD_LIBRARY_PATH")))
    # A preloaded file answers to its soname, whatever it is called itself.
    chosen = [("LD_PRELOAD", path, os.fsdecode(tables(path).soname)) for path in preloaded] + [
        ("LD_LIBRARY_PATH", path, name)
        for name, path in found.paths.items()
        if os.path.realpath(os.path.dirname(path)) in searched
    ]
    ours = {os.path.realpath(path) for path in in_wheels.values()}
    return [e for e in chosen if e[2] in in_wheels and os.path.realpath(e[1]) not in ours]


def names_in(path: str, pattern: bytes, section: bytes = b".rodata") -> list[str]:
    """The matches among a library's constant strings, where the names that it opens are kept."""
    found: set[bytes] = set()
    try:
        with open(path, "rb", buffering=0) as file:
            binary = Binary(file)
            place = dict(binary.tables().sections).get(section, range(0))
            for at in place[::_CHUNK]:  # They overlap, so that no name is cut in two.
                chunk = binary.read(at, min(_CHUNK + 64, place.stop - at))
                found.update(re.findall(pattern + b"(?=[:\0])", chunk))
    except (OSError, DamagedError):
        return []
    return sorted(map(os.fsdecode, found))


def tables(path: str) -> Tables:
    """A library's tables, which are empty if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return Binary(file).tables()
    except (OSError, DamagedError):
        return Tables([])


def _entries(variable: str) -> list[str]:
    separators = "[: ]" if variable == "LD_PRELOAD" else "[:;]"
    return list(filter(None, re.split(separators, os.environ.get(variable, ""))))


def _has_glibc() -> bool:
    """Any other loader would ignore the variable, and run the libraries' code."""
    if sys.platform != "linux" or not sys.executable or getattr(sys, "frozen", False):
        return False
    try:
        return bool(os.confstr("CS_GNU_LIBC_VERSION"))
    except (OSError, ValueError):
        return False


def _run(changes: Mapping[str, str]) -> str:
    try:
        done = subprocess.run(
            [sys.executable, "-S", "-c", ""],
            env={**os.environ, **changes, "LD_TRACE_LOADED_OBJECTS": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout(),
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        swallow(error)
        return ""
    debug(f"the dynamic loader, asked about {dict(changes)}, {describe_exit(done.returncode)}")
    if sys.platform == "linux" and done.returncode == -signal.SIGBUS:  # It read past a file's end.
        return "error while loading shared libraries: one of its libraries is cut short"
    return os.fsdecode(done.stdout + done.stderr)
