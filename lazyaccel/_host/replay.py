"""Answers for a machine from its snapshot, as `files.Machine` does from its files.

A replayed machine's files are never written out: so a stranger's path can touch nothing, root is
denied what its owner was denied, and /sys's colons and links work on every platform.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

Value = TypeVar("Value")
_MOST_LINKS = 16
#: The sections that a modelled machine leaves to the real one. No stored snapshot can have this.
LEFT_OPEN = "left_open"
# What the other sections say of a name that they lack, if not None.
_UNRECORDED = {
    "answers": {"failure": "was not asked when this snapshot was taken"},
    "builds": {},
    "modules": False,
}


class LinkError(ValueError):
    """A path cannot be followed to its end inside the root."""


class Replay:
    """A machine as a snapshot describes it. Paths in a snapshot have no leading slash."""

    def __init__(self, snapshot: Mapping[str, Any]) -> None:
        self.platform = snapshot["platform"]
        self._snapshot = snapshot
        self._files: Mapping[str, str] = snapshot["files"]
        self._links: Mapping[str, str] = snapshot["links"]
        self._denied = set(snapshot["denied"])
        self._solid = {"", *self._files, *self._denied, *snapshot["present"]}
        self._entries: dict[str, set[str]] = {}
        for path in (*self._solid, *self._links):
            while path:
                path, _, name = path.rpartition("/")
                if path in self._entries:  # and so are the folders above it
                    self._entries[path].add(name)
                    break
                self._entries[path] = {name}
        self._solid.update(self._entries)

    @classmethod
    def load(cls, path: str) -> Replay:
        with open(path, encoding="ascii") as file:
            return cls(json.load(file))

    def read(self, path: str) -> str | None:
        found = self._find(path)
        if found is None or found in self._denied or found not in self._files:
            return None
        return self._files[found].strip()

    def names(self, path: str, prefix: str) -> list[str]:
        found = self._find(path)
        if found is None or found in self._denied:
            return []
        return sorted(name for name in self._entries.get(found, ()) if name.startswith(prefix))

    def link_name(self, path: str) -> str | None:
        folder, _, name = path.rpartition("/")
        found = self._find(folder)
        target = None if found is None else self._links.get(f"{found}/{name}".lstrip("/"))
        return None if target is None else target.rpartition("/")[2]

    def exists(self, path: str) -> bool:
        return self._find(path) is not None

    def can_use(self, node: str) -> bool:
        found = self._find(node)
        return found is not None and found not in self._denied

    def recall(self, section: str, name: str, find_out: Callable[[], Value]) -> Value:
        if name in self._snapshot.get(section, ()):
            return cast(Value, self._snapshot[section][name])
        if section in self._snapshot.get(LEFT_OPEN, ()):
            return find_out()
        return cast(Value, _UNRECORDED.get(section))

    def resolve(self, path: str) -> str:
        """Where a path leads. A link that was recorded along with its contents is not followed."""
        here, ahead, followed = "", path.split("/")[::-1], 0
        while ahead:
            name = ahead.pop()
            if name == "..":
                if not here:
                    raise LinkError("leaves the snapshot's root")
                here = here.rpartition("/")[0]
            elif name not in ("", "."):
                there = f"{here}/{name}" if here else name
                if there in self._solid or there not in self._links:
                    here = there
                elif (followed := followed + 1) > _MOST_LINKS:
                    raise LinkError(f"passes through more than {_MOST_LINKS} links")
                else:
                    ahead += self._links[there].split("/")[::-1]
        return here

    def _find(self, path: str) -> str | None:
        try:
            found = self.resolve(path)
        except LinkError:
            return None
        return found if found in self._solid else None
