"""Words a change to the environment for the tool that owns it, since that tool undoes any other."""

import re
import shlex
from collections.abc import Sequence

from ..._backends import builds
from ..._host import packages
from ..._records import Record
from . import _owners
from ._owners import Owner


class _Tool(Record):
    """Its commands, each of which is followed by the packages."""

    add: str
    remove: str
    restore: str  # the same versions again
    elsewhere: str  # a command for an environment that it would not find by itself
    index: str = "--index-url {url}"
    no_cache: str = "--no-cache-dir"
    is_conda: bool = False


def _conda(program: str) -> _Tool:
    add, elsewhere = f"{program} install -c conda-forge", "{command} -p {place}"
    return _Tool(add, f"{program} remove", f"{add} --force-reinstall", elsewhere, is_conda=True)


_PIP = _Tool(
    "pip install",
    "pip uninstall -y",
    "pip install --force-reinstall --no-deps",
    "{place} -m {command}",
)
_UV = _Tool(
    "uv pip install",
    "uv pip uninstall",
    "uv pip install --reinstall --no-deps",
    "{command} --python {place}",
    "--index {url}",  # A default index in uv's settings would win over --index-url.
)
_UV_PROJECT = _Tool(
    "uv add",
    "uv remove",
    "uv sync --inexact --reinstall-package",
    "{command} --project {place}",
    "--index pytorch-{name}={url}",
)
_PIXI = _Tool("pixi add", "pixi remove", "pixi reinstall", "{command} -m {place}", "", "")
_TOOLS = {
    **dict.fromkeys(("pip", "poetry", "pdm"), _PIP),
    **{program: _conda(program) for program in ("conda", "mamba", "micromamba")},
    "uv": _UV,
    "uv-project": _UV_PROJECT,
    "pixi": _PIXI.replace(is_conda=True),
    "uv-pixi": _PIXI.replace(add="pixi add --pypi", remove="pixi remove --pypi"),
}
_CONDA_NAMES = {"torch": "pytorch", "jax": "jaxlib"}
_NAME = re.compile(r"[\w.-]*")
# These are safe in double quotes, the only ones that Windows's cmd knows.
_NEEDS_QUOTES = re.compile(r"[\w.+=,:-]*[<>*~\[\\][\w.+=,<>*~\]\\ -]*(?<!\\)")


def install(
    *wanted: str, instead_of: Sequence[str] = (), index: str = "", compiles: bool = False
) -> str:
    """How to install these requirements, from the index at that address, in place of others."""
    names = [_name(each) for each in wanted]
    present = [name for name in instead_of if _owner(name).standing != "absent"]
    owner = _owner(main := [*present, *names][0])
    if owner.standing == "repeated":
        return (
            f"pyproject.toml lists {main} more than once. Sync the extra that has the right build, "
            f"or make one require {' and '.join(wanted)}{f' from {index}' if index else ''}."
        )
    removals: dict[Owner, list[str]] = {}
    notes = []
    for name in present:
        if (holder := _owner(name)).standing != "brought":
            removals.setdefault(holder, []).append(name)
        elif not any(f"{name}-".startswith(f"{each}-") for each in names):  # as jax-cuda13-pjrt
            notes.append(f"First add {name} to `exclude-dependencies` under [tool.uv].")
    steps = [_command(each, _TOOLS[each.tool].remove, removals[each]) for each in removals]
    if index and _TOOLS[owner.tool].is_conda:  # conda has no such build.
        owner = _owner("any-new-wheel")
    tool = _TOOLS[owner.tool]
    if index and not tool.index:
        rows = " and ".join(f'`{name} = {{ index = "{index}" }}`' for name in names)
        first = f"Run {', then '.join(steps)}. " if steps else ""
        return f"{first}Write {rows} under pixi's pypi-dependencies, and run `pixi install`."
    options = [tool.no_cache] if compiles else []
    if index:
        options.append(tool.index.format(url=index, name=index.rpartition("/")[2]))
    steps.append(_command(owner, tool.add, wanted, *options))
    notes.append(f"Run {', then '.join(steps)}.")
    if index and owner.tool == "uv-project":
        notes.append(
            "If other packages do not resolve, add these without --index, after writing the index "
            "into pyproject.toml with `explicit = true` and naming it for each in tool.uv.sources."
        )
    elif owner.tool in ("poetry", "pdm"):
        notes.append(f"Make the same change in {owner.tool}'s files, or it will undo this.")
    return " ".join(notes)


def restore(name: str, version: str, index: str = "") -> str:
    """The command that puts back the files of an installed release."""
    owner = _owner(name)._replace(group="")
    tool = _TOOLS[owner.tool]
    if owner.tool in ("uv-project", "pixi", "uv-pixi"):  # Its lock file knows the rest.
        return _command(owner, tool.restore, [name])
    options = [tool.index.format(url=index)] if index else []
    return _command(owner, tool.restore, [f"{name}=={version}"], *options)


def is_condas(package: str) -> bool:
    """Whether it is a conda package. pip may have put a wheel into a conda environment."""
    return _TOOLS[_owner(package).tool].is_conda


def from_conda_forge(names: Sequence[str], cuda: int) -> str:
    """How to get conda-forge's builds for a major version of CUDA, or else an earlier one."""
    owner = _owner(names[0])
    # Their build strings have the word, as in cuda129_py312. cupy has no build without CUDA.
    wanted = [name if name == "cupy" else f"{name}=*=*cuda*" for name in names]
    steps = [_command(owner, _TOOLS[owner.tool].add, [*wanted, f"cuda-version<{cuda + 1}"])]
    if owner.tool == "pixi":
        steps.insert(0, _command(owner, f"pixi workspace system-requirements add cuda {cuda}", []))
    return (
        f"Run {', then '.join(steps)}. That may downgrade {names[0]}. Remove cpuonly or any -cpu "
        "package that is in its way."
    )


def version_of(package: str) -> str | None:
    """The version of the distribution that provides a package."""

    def find() -> str | None:
        from .distributions import providers  # It is slow to import, and `watch` loads this.

        return next((each.version for each in providers(builds.module_of(package))), None)

    return packages.fact(f"version:{package}", find)


def _name(requirement: str) -> str:
    return str(_NAME.findall(requirement)[0])


def _command(owner: Owner, command: str, requirements: Sequence[str], *options: str) -> str:
    tool = _TOOLS[owner.tool]
    if tool.is_conda:
        named = ((_name(each), each) for each in requirements)
        requirements = [each.replace(n, _CONDA_NAMES.get(n, n), 1) for n, each in named]
    words = map(_quoted, filter(None, (owner.group, *requirements)))
    command = " ".join(filter(None, (command, *words, *options)))
    if owner.place:
        command = tool.elsewhere.format(command=command, place=_quoted(owner.place))
    return f"`{command}`"


def _quoted(word: str) -> str:
    return f'"{word}"' if _NEEDS_QUOTES.fullmatch(word) else shlex.quote(word)


def _owner(name: str) -> Owner:
    match packages.fact(f"installer:{name}", lambda: list(_owners.find(name))):
        case [str(tool), str(place), str(standing), str(group)] if tool in _TOOLS:
            return Owner(tool, place, standing, group)
    return Owner()
