"""Reads what the installed distributions say of themselves, however odd their metadata is.

`importlib.metadata` will not do here: it raises on Latin-1, and waits for ever on a FIFO.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterator
from email.parser import HeaderParser
from functools import cached_property

from ..._host import files
from ..._host.cache import cached

try:
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name
    from packaging.version import InvalidVersion, Version

    HAS_PACKAGING = True
except ImportError:  # A vendored copy may have none of our dependencies.
    HAS_PACKAGING = False

FRAMEWORKS = ("torch", "jax", "tensorflow", "paddlepaddle")  # that other packages extend
_LONGEST_FILE = 16 << 20
# Not "~orch-2.8.dist-info", which pip leaves behind when it is interrupted.
_METADATA_FOLDER = re.compile(r"\w.*\.(dist|egg)-info")
# nvidia/nccl/lib/libnccl.so.2,sha256=...,383162424
_LIBRARY_ROW = re.compile(r"([^,]+\.(?:so(?:\.\d+)*|dll)),([^,]*),(\d*)")
# A prebuilt extension names its torch in its version: 2.8.3+cu128torch2.8, or 2.1.2+pt28cu128.
# Not torch280 or pt201, which hold the patch number too, nor torch2.9.0andhigher.
_TORCH_IN_LABEL = re.compile(r"\+(?!.*higher).*?(?:torch(?=\d\.)|pt)(\d)\.?(0|[1-9]\d?)(?!\d)")


@cached
def installed() -> dict[str, Distribution]:
    """The distributions by name. As for an import, the first on the path hides the others."""
    found: dict[str, Distribution] = {}
    for site in dict.fromkeys(str(entry) or "." for entry in sys.path if HAS_PACKAGING):
        entries = (name for name in files.names_real(site) if _METADATA_FOLDER.fullmatch(name))
        folders = filter(os.path.exists, (os.path.join(site, name) for name in entries))
        # An upgrade sometimes leaves the old release's metadata behind.
        for each in map(Distribution, sorted(folders, key=os.path.getmtime, reverse=True)):
            found.setdefault(each.name, each)
    return dict(sorted(found.items()))


def providers(module: str) -> list[Distribution]:
    """The distributions that install a top-level module, its owner first."""
    # Others may put files in its folder, as PoCL's wheel does in pyopencl's, or overwrite it.
    return sorted(
        (each for each in installed().values() if each.provides(module)),
        key=lambda each: (
            not each.name.startswith(module),
            not all(map(each.owns_copy_at, each.libraries)),
        ),
    )


def with_requirements(root: Distribution) -> dict[Distribution, set[str]]:
    """A distribution and all that it requires, each with the extras that were asked of it."""
    found: dict[Distribution, set[str]] = {root: set()}
    ahead = [root]
    while ahead:
        each = ahead.pop()
        for need in each.requirements(found[each]):
            other = installed().get(need.name)
            if other and (other not in found or not need.extras <= found[other]):
                found.setdefault(other, set()).update(need.extras)
                ahead.append(other)
    return found


class Distribution:
    """One `.dist-info` or `.egg-info`. Whatever cannot be read is left out, and is its `oddity`."""

    def __init__(self, folder: str) -> None:
        self._folder, self.oddity = folder, ""
        site, entry = os.path.split(folder)
        name, _, version = entry.rpartition(".")[0].partition("-")
        file = "METADATA" if entry.endswith(".dist-info") else "PKG-INFO"
        headers = HeaderParser().parsestr(self._read(file, until="\n\n"))
        self.name: str = canonicalize_name(name)
        self.version = headers.get("Version", version.partition("-")[0]).strip()
        self._requires = headers.get_all("Requires-Dist", [])
        rows = self._read("RECORD").splitlines()
        self._tops = {row.partition("/")[0] for row in rows}
        # Debian's distributions list no files, and an editable one lists only a path file.
        self._lists_its_files = any(map(str.isidentifier, self._tops - {"__pycache__"}))
        matches = (_LIBRARY_ROW.match(row) for row in rows if ".so" in row or ".dll" in row)
        #: The hash and the size of each library, by its path.
        self.libraries = {os.path.join(site, m[1]): (m[2], m[3]) for m in matches if m}

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    def provides(self, package: str) -> bool:
        if self._lists_its_files:
            return package in self._tops
        return f"{self.name}-".startswith(f"{canonicalize_name(package)}-")  # as llama-cpp-python

    @property
    def installer(self) -> str:
        """The tool that says that it installed this, such as "pip" or "conda"; or ""."""
        return "".join(self._read("INSTALLER").lower().split()[:1])

    def frameworks(self) -> set[str]:
        """The frameworks that it extends."""
        needs = (*self.requirements(), *self.implied_requirements())
        return {need.name for need in needs if need.name in FRAMEWORKS}

    def mentions(self) -> set[str]:
        """The names of all that it requires, with any extra."""
        return {need.name for need, _ in self._parsed}

    @property
    def is_c_library(self) -> bool:
        """Whether it ships a library for others to link to, as nvidia-nccl-cu13 does."""
        # What auditwheel bundles has a hash in its name, and is for that wheel alone.
        return any(re.search(r"[/\\]lib[^-./]+\.so\.\d+$", path) for path in self.libraries)

    def owns_copy_at(self, path: str) -> bool:
        """Whether the file is its own, going by size: to hash a library would take seconds."""
        return os.path.isfile(path) and self.libraries[path][1] == str(os.path.getsize(path))

    def has_lost_part_of(self, path: str) -> bool:
        """Whether one of its libraries is gone, or shorter than it was when installed."""
        return not os.path.isfile(path) or os.path.getsize(path) < int(self.libraries[path][1] or 0)

    def requirements(self, extras: Collection[str] = ()) -> list[Requirement]:
        """Those that apply on this platform, with these extras."""
        return [need for need, when in self._parsed if not when.isdisjoint(("", *extras))]

    def implied_requirements(self) -> Iterator[Requirement]:
        """What it needs of the installed packages, although no installer would insist on it."""
        if label := _TORCH_IN_LABEL.search(self.version):
            yield Requirement(f"torch=={label[1]}.{label[2]}.*")
        # Its own plugins, such as jax-cuda13-plugin, are pinned only by its extras.
        stated = {need.name for need in self.requirements()}
        optional = [need for need, _ in self._parsed if need.name not in stated]
        for name, plugin in installed().items():
            pins = [need for need in optional if need.name == name]
            if pins and name.startswith(f"{self.name}-") and not any(map(plugin.meets, pins)):
                yield pins[0]

    def meets(self, need: Requirement) -> bool:
        """A version that cannot be parsed is given the benefit of the doubt."""
        version = _version(self.version)
        # A vendor's container has a torch such as 2.9.0a0+50eac81, which serves as 2.9.0.
        return version is None or any(
            need.specifier.contains(each, prereleases=True)
            for each in (version, version.base_version)
        )

    def is_older_than(self, need: Requirement) -> bool:
        floors = (
            each.version for each in need.specifier if each.operator in ("==", ">=", ">", "~=")
        )
        return any(_is_before(self.version, floor.removesuffix(".*")) for floor in floors)

    @cached_property
    def _parsed(self) -> list[tuple[Requirement, set[str]]]:
        """Each requirement with the extras under which it applies, where "" is none."""
        parsed = []
        for line in self._requires:
            try:
                need = Requirement(line)
                named = re.findall(r"""extra\s*==\s*["']([^"']*)""", line)
                marker, need.name = need.marker, canonicalize_name(need.name)
                need.marker = need.url = None  # A URL may hold a password, and this is printed.
                when = {e for e in ("", *named) if not marker or marker.evaluate({"extra": e})}
            except (ValueError, KeyError):  # The second is for a marker's unknown name.
                self.oddity = f"its requirement {line!r} is not valid"
            else:
                parsed += [(need, when)] if when else []
        return parsed

    def _read(self, name: str, until: str | None = None) -> str:
        path = os.path.join(self._folder, name)
        text = files.read_real(path, _LONGEST_FILE) if os.path.isfile(path) else None
        if text is None and os.path.lexists(path):
            self.oddity = f"its {name} is not a file that can be read"
        text = (text or "").replace("\r\n", "\n").removeprefix("\ufeff")
        text = text.partition(until)[0] if until else text
        if "\ufffd" in text or "\0" in text:
            self.oddity = f"its {name} is not UTF-8 text"
        return text.replace("\0", "\ufffd")


def _version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def _is_before(first: str, second: str) -> bool:
    one, other = _version(first), _version(second)
    return one is not None and other is not None and one < other
