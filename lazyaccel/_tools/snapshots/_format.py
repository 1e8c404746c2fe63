"""The snapshot format, and the checks that make a stranger's file safe to replay."""

import codecs
import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, chain, cycle
from typing import Any

from ..._backends import builds, registry
from ..._defer import _simulated
from ..._errors import LazyAccelError
from ..._host.replay import LinkError, Replay
from ..vendors import TEXT, BackendTools

FORMAT = "lazyaccel-snapshot"
VERSION = 1

SIZE_LIMIT = 8 << 20
_MOST_PATHS, _MOST_LINKS = 20_000, 5_000
_LONGEST_TEXT = 1 << 16
_LONGEST_PATH = 1024
_DEEPEST = 32
_MOST_NEARBY_CPUS = 1 << 20  # summed over all devices


class SnapshotError(LazyAccelError, ValueError):
    """A snapshot cannot be read, or is not safe to replay."""


def blank() -> dict[str, Any]:
    """A snapshot of a Linux machine with nothing in it."""
    return check({"files": {}})


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read and check a snapshot file. "-" is standard input."""
    name = os.fspath(path)
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            return check(parse(file.read(SIZE_LIMIT + 1)))
    except OSError as error:
        raise SnapshotError(f"cannot read the snapshot {name}: {error.strerror}") from None
    except SnapshotError as error:
        raise SnapshotError(f"{name}: {error}") from None


def parse(data: bytes) -> Any:
    """The JSON in a file that an editor, a shell or a paste may have re-encoded."""
    if len(data) > SIZE_LIMIT:
        raise SnapshotError(f"a snapshot may be at most {SIZE_LIMIT >> 20} MiB")
    encoding = json.detect_encoding(data)  # PowerShell's ">" writes UTF-16.
    try:
        text = _without_fence(data.decode(encoding).lstrip(codecs.BOM_UTF8.decode()).strip())
        if not text:
            raise SnapshotError("it is empty")
        return json.loads(text, object_pairs_hook=_without_repeats)
    except SnapshotError:
        raise
    except UnicodeError:
        raise SnapshotError("it is not UTF-8 or UTF-16 text") from None
    except RecursionError:
        raise SnapshotError("it is nested too deeply") from None
    except ValueError as error:
        raise SnapshotError(f"it is not JSON ({error})") from None


def check(document: object) -> dict[str, Any]:
    """A checked copy of a snapshot, with every part present and unknown parts left out."""
    if not isinstance(document, Mapping) or document.get("format", FORMAT) != FORMAT:
        raise SnapshotError("it is not a snapshot: make one with `lazyaccel snapshot`")
    version = document.get("version", VERSION)
    if type(version) not in (int, float):
        raise SnapshotError(f'"version" must be a number, not {_quote(version)}')
    if version != VERSION:
        raise SnapshotError(
            f"it is a snapshot of version {_quote(version)}, and this lazyaccel reads version "
            f"{VERSION}"
        )
    if "files" not in document:
        raise SnapshotError('it is not a snapshot, as it has no "files"')
    platform = document.get("platform", "linux")
    if not _is_text(platform):
        raise SnapshotError('"platform" must be text')
    snapshot: dict[str, Any] = {"format": FORMAT, "version": VERSION, "platform": platform}
    for name in ("present", "denied"):
        snapshot[name] = _paths(document, name)
    tools = [registry.get(name).tools() for name in registry.backends()]
    for name, (is_valid, expected) in _TABLES.items():
        unasked = {k: v for each in tools for k, v in each.unasked.get(name, {}).items()}
        snapshot[name] = {**unasked, **_table(document, name, is_valid, expected)}
    _check_shapes(snapshot, tools)
    _check_tree(snapshot)
    _check_cpu_lists(snapshot)
    for package in filter(snapshot["builds"].get, snapshot["builds"]):
        snapshot["modules"].setdefault(builds.module_of(package), True)
    return snapshot


def _without_fence(text: str) -> str:
    """The inside of a Markdown code block, which is how bug reports carry a snapshot."""
    if text.startswith("```") and text.endswith("```"):
        return text.partition("\n")[2].rstrip("`")
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise SnapshotError(f"it gives {_quote(key)} twice")
        table[key] = value
    return table


def _is_text(value: object) -> bool:
    return isinstance(value, str) and len(value) <= _LONGEST_TEXT


def _is_variable(value: object) -> bool:
    try:
        return isinstance(value, str) and _is_text(value) and b"\0" not in os.fsencode(value)
    except UnicodeError:
        return False


def _is_build(value: object) -> bool:
    return isinstance(value, dict) and all(
        _is_text(backend) and (toolkit is None or _is_text(toolkit))
        for backend, toolkit in value.items()
    )


def _is_plain(value: object, depth: int = 0) -> bool:
    if isinstance(value, dict):
        return all(map(_is_text, value)) and _is_plain(list(value.values()), depth)
    if isinstance(value, list):
        return depth < _DEEPEST and all(_is_plain(each, depth + 1) for each in value)
    if isinstance(value, int | float):
        return abs(value) < 1 << 64
    return value is None or _is_text(value)


def _is_answer(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    if list(value) == ["failure"]:
        return _is_text(value["failure"]) and bool(value["failure"])
    return list(value) == ["value"] and _is_plain(value["value"])


_TEXT = f"text of at most {_LONGEST_TEXT} characters"
_TABLES: dict[str, tuple[Callable[[object], bool], str]] = {
    "files": (_is_text, _TEXT),
    "links": (_is_text, "a path"),
    "env": (_is_variable, f"{_TEXT}, with no NUL or lone surrogate"),
    "builds": (_is_build, "an object that gives each backend a version or null"),
    "modules": (lambda value: isinstance(value, bool), "true or false"),
    "answers": (_is_answer, 'an object with either a "value" or a "failure"'),
    "facts": (_is_plain, "plain JSON of modest depth and size"),
    "packages": (_is_plain, "plain JSON of modest depth and size"),
}
_NOTHING = ()  # a shape that no value has
_CODE = {"toolkit": TEXT, "archs": ([str], type(None))}
_DEVICE_TYPES = [{"type": str, "names": [TEXT], "error": TEXT, "dist_backend": TEXT}]
_FRAMEWORK_SHAPES = {
    f"{package}{end}": _DEVICE_TYPES for package in builds.ASKABLE for end in ("", ", masked")
}
# By what comes before the colon in a name.
_PACKAGE_SHAPES = {
    "code": {"*?": _CODE},
    "extensions": [str],
    "frameworks": [str],
    "has_cudnn": bool,
    "installs": [{"code": str, "problem": str, "advice": str, "is_fault": bool, "package": str}],
    "torch_add_ons": [str],
    "torch_label": str,
    "version": str,
}


def _table(
    document: Mapping[str, Any], name: str, is_valid: Callable[[object], bool], expected: str
) -> dict[str, Any]:
    table = document.get(name, {})
    if not isinstance(table, Mapping):
        raise SnapshotError(f'"{name}" must be an object')
    for key, value in table.items():
        if not _is_text(key) or not is_valid(value):
            raise SnapshotError(f'in "{name}", {_quote(key)} must be {expected}')
    return dict(table)


def _paths(document: Mapping[str, Any], name: str) -> list[str]:
    paths = document.get(name, [])
    if not isinstance(paths, list) or not all(map(_is_text, paths)):
        raise SnapshotError(f'"{name}" must be a list of paths')
    return list(paths)


def _check_shapes(snapshot: dict[str, Any], tools: list[BackendTools]) -> None:
    """An answer or a fact that has no shape is checked where it is used."""
    answers = {name: each["value"] for name, each in snapshot["answers"].items() if "value" in each}
    shapes: dict[str, Any] = {**_FRAMEWORK_SHAPES, **_simulated.SHAPES}
    for each in tools:
        # A replay gives None for a fact that it lacks, and a snapshot of that replay records so.
        nullable = snapshot["facts"].keys() - each.unasked.get("facts", {}).keys()
        shapes |= {k: (v, type(None)) if k in nullable else v for k, v in each.shapes.items()}
    for name in snapshot["packages"]:
        if shape := _PACKAGE_SHAPES.get(name.partition(":")[0]):
            shapes[name] = (shape, type(None))
    tables = {"answers": answers, "facts": snapshot["facts"], "packages": snapshot["packages"]}
    for section, table in tables.items():
        for name in filter(shapes.__contains__, table):
            if (where := _misfit(table[name], shapes[name])) is not None:
                at = "".join(f"[{_quote(key)}]" for key in where)
                raise SnapshotError(
                    f'in "{section}", this lazyaccel cannot use {_quote(name)}{at}: it is missing, '
                    "unknown or of the wrong type"
                )


def _misfit(value: object, shape: Any) -> list[object] | None:
    """The keys that lead to the first part of a value that lacks its shape; None if it all fits.

    A shape is a type, a set of texts, a tuple of alternatives, a dict of fields or a list. A field
    whose name ends in "?" is optional, and "*?" stands for any. A list of one shape stands for any
    number of such items, and a list of several for exactly those items.
    """
    parts: dict[Any, tuple[object, Any]]
    if isinstance(shape, tuple):
        misfits = [_misfit(value, each) for each in sorted(shape, key=partial(_distance, value))]
        return None if None in misfits else next(filter(None, misfits), [])
    if isinstance(shape, list) and isinstance(value, list) and len(shape) in (1, len(value)):
        parts = dict(enumerate(zip(value, cycle(shape))))
    elif isinstance(shape, dict) and isinstance(value, dict):
        fields = {name.removesuffix("?"): each for name, each in shape.items()}
        other = fields.get("*", _NOTHING)
        parts = {name: (each, fields.get(name, other)) for name, each in value.items()}
        parts |= {name: (None, _NOTHING) for name in shape if name not in value and "?" not in name}
    else:
        is_among = isinstance(shape, set) and isinstance(value, str) and value in shape
        return None if is_among or type(value) is shape else []
    found = ((key, _misfit(*pair)) for key, pair in parts.items())
    return next(([key, *inner] for key, inner in found if inner is not None), None)


def _distance(value: object, shape: object) -> int:
    """How many of a value's fields a shape does not name."""
    if isinstance(value, dict) and isinstance(shape, dict):
        return sum(name not in shape and f"{name}?" not in shape for name in value)
    return 0


def _check_cpu_lists(snapshot: dict[str, Any]) -> None:
    """A few characters can name thousands of CPUs, which each device then lists one by one."""
    paths = (path for name in ("files", "links", "present") for path in snapshot[name])
    # Each device has a node, or an object in a child's answer.
    devices = sum(path.startswith("dev/") for path in paths) + str(snapshot["answers"]).count("{")
    for path, text in snapshot["files"].items():  # Any can be a list, by way of a link.
        is_list = re.fullmatch(r"[0-9,-]+", text.strip())
        runs = re.findall(r"\b([0-9]{1,6})-([0-9]{1,6})\b", text) if is_list else []
        count = text.count(",") + sum(max(int(last) - int(first), 0) for first, last in runs)
        if is_list and count * devices > _MOST_NEARBY_CPUS:
            raise SnapshotError(f'in "files", {_quote(path)} lists too many CPUs for its devices')


def _check_tree(snapshot: dict[str, Any]) -> None:
    sections = ("files", "links", "present", "denied")
    paths = [path for name in sections for path in snapshot[name]]
    if len(snapshot["links"]) > _MOST_LINKS:
        raise SnapshotError(f'"links" may have at most {_MOST_LINKS} links')
    if len(paths) > _MOST_PATHS:
        longest = max(sections, key=lambda name: len(snapshot[name]))
        raise SnapshotError(f'"{longest}" is too long: there may be at most {_MOST_PATHS} paths')
    for path in paths:
        if problem := _problem(path) or _not_canonical(path):
            raise SnapshotError(f"the path {_quote(path)} {problem}")
    machine, links = Replay(snapshot), snapshot["links"]
    # Every target is checked before any is followed, since one link may lead through another.
    for path, problem in chain(
        ((path, _problem(target)) for path, target in links.items()),
        ((path, _escape(machine, links, path)) for path in links),
    ):
        if problem:
            raise SnapshotError(f"the link {_quote(path)} to {_quote(links[path])} {problem}")


def _escape(machine: Replay, links: Mapping[str, str], path: str) -> str | None:
    folder, target = path.rpartition("/")[0], links[path]
    folders = accumulate(folder.split("/"), "{}/{}".format)
    if ".." in target.split("/") and any(each in links for each in folders):
        return "may leave the snapshot's root, as it lies under another link"
    try:
        machine.resolve(f"{folder}/{target}")
    except LinkError as error:
        return str(error)
    return None


def _problem(path: str) -> str | None:
    if path.startswith(("/", "\\")) or (path[1:2] == ":" and path[0].isalpha()):
        return "leaves the snapshot's root"
    if len(path) > _LONGEST_PATH or path.count("/") >= _DEEPEST:
        return f"has more than {_LONGEST_PATH} characters or {_DEEPEST} parts"
    if not path or "\0" in path:
        return "is not a valid path"
    return None


def _not_canonical(path: str) -> str | None:
    if ".." in path.replace("\\", "/").split("/"):
        return 'leaves the snapshot\'s root, or may: it has a ".."'
    return 'has an empty or "." part' if {"", "."} & set(path.split("/")) else None


def _quote(value: object) -> str:
    text = ascii(value)
    return text if len(text) <= 100 else f"{text[:100]}..."
