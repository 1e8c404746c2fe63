"""Words a change to the environment for the tool that owns it, since that tool undoes any other."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ..._backends import builds
from ..._host import files, packages
from ..._records import Record


class _Tool(Record):
    """Its commands, each of which is followed by the packages."""

    add: str
    remove: str
    restore: str  # the same versions again
    index: str = "--index-url {url}"
    no_cache: str = "--no-cache-dir"
    is_conda: bool = False
    caveat: str = ""


def _conda(program: str) -> _Tool:
    add = f"{program} install -c conda-forge"
    return _Tool(add, f"{program} remove", f"{add} --force-reinstall", is_conda=True)


_PIP = _Tool("pip install", "pip uninstall -y", "pip install --force-reinstall --no-deps")
# A default index in uv's settings would win over --index-url.
_UV = _Tool(
    "uv pip install", "uv pip uninstall", "uv pip install --reinstall --no-deps", "--index {url}"
)
_TOOLS = {
    "pip": _PIP,
    "uv": _UV,
    "uv-project": _UV.replace(
        add="uv add", remove="uv remove", index="--index pytorch-{name}={url}"
    ),
    "pixi": _Tool("pixi add", "pixi remove", "pixi reinstall", is_conda=True),
    "uv-pixi": _Tool("pixi add --pypi", "pixi remove --pypi", "pixi reinstall", "", ""),
    **{program: _conda(program) for program in ("conda", "mamba", "micromamba")},
    **{
        name: _PIP.replace(caveat=f"Make the same change in {name}'s files, or it will undo this.")
        for name in ("poetry", "pdm")
    },
}
_CONDA_NAMES = {"torch": "pytorch", "jax": "jaxlib"}
_NAME = re.compile(r"[\w.-]+")
# These are safe in double quotes, the only ones that Windows's cmd knows.
_SPECIFIER = re.compile(r"[\w.+=,-]*[<>*~\[][\w.+=,<>*~\]-]*")


class _Owner(Record):
    """Who installed a package."""

    tool: str = "pip"
    prefix: str = ""  # of a conda environment that is not the active one
    # A project can remove only what its own file lists, and not what another package has "brought".
    standing: str = "removable"  # or "absent"


def install(
    *wanted: str, instead_of: Sequence[str] = (), index: str = "", compiles: bool = False
) -> str:
    """How to install these requirements, from the index at that address, in place of others."""
    names = [_name(each) for each in wanted]
    present = [name for name in instead_of if _owner(name).standing != "absent"]
    removable = [name for name in present if _owner(name).standing == "removable"]
    owner = _owner([*present, *names][0])
    tool = _TOOLS[owner.tool]
    steps = [_command(owner, tool.remove, removable)] if removable else []
    notes = [
        f"First add {name} to `exclude-dependencies` under [tool.uv]."
        for name in present  # but not a part of what is wanted, as jax-cuda13-plugin is of jax
        if name not in removable and not any(f"{name}-".startswith(f"{n}-") for n in names)
    ]
    if index and tool.is_conda:  # conda has no such build, so pip must take the package over.
        owner = _Owner("uv-pixi" if owner.tool == "pixi" else "pip")
        tool = _TOOLS[owner.tool]
    if index and not tool.index:
        rows = " and ".join(f'`{name} = {{ index = "{index}" }}`' for name in names)
        first = f"Run {steps[0]}. " if steps else ""
        return f"{first}Write {rows} under pixi's pypi-dependencies, and run `pixi install`."
    options = [tool.no_cache] if compiles else []
    if index:
        options.append(tool.index.format(url=index, name=index.rpartition("/")[2]))
    steps.append(_command(owner, tool.add, wanted, *options))
    notes.append(f"Run {', then '.join(steps)}.")
    if index and owner.tool == "uv-project":
        notes.append(
            "If other packages do not resolve then, give that index `explicit = true` in "
            "pyproject.toml."
        )
    return " ".join(filter(None, (*notes, tool.caveat)))


def restore(name: str, version: str, index: str = "") -> str:
    """The command that puts back the files of an installed release."""
    owner = _owner(name)
    tool = _TOOLS[owner.tool]
    if "pixi" in owner.tool:  # It takes the version from its lock file.
        return _command(owner, tool.restore, [name])
    tool = _UV if owner.tool == "uv-project" else tool  # Its lock file already has this version.
    options = [tool.index.format(url=index)] if index else []
    return _command(owner, tool.restore, [f"{name}=={version}"], *options)


def is_condas(package: str) -> bool:
    """Whether it is a conda package. pip may have put a wheel into a conda environment."""
    return _TOOLS[_owner(package).tool].is_conda


def from_conda_forge(names: Sequence[str], cuda: int) -> str:
    """How to get conda-forge's builds for a major version of CUDA."""
    # Their build strings have the word, as in cuda129_py312. cupy has no build without CUDA.
    wanted = [name if name == "cupy" else f"{name}=*=*cuda*" for name in names]
    advice = install(*wanted, f"cuda-version={cuda}.*")
    if _owner(names[0]).tool == "pixi":
        first = f"`pixi workspace system-requirements add cuda {cuda}`"
        advice = advice.replace("Run ", f"Run {first}, then ", 1)
    return f"{advice} That may downgrade {names[0]}. Remove any `-cpu` package that is in its way."


def version_of(package: str) -> str | None:
    """The version of the distribution that provides a package."""

    def find() -> str | None:
        from .distributions import providers  # It is slow to import, and `watch` loads this.

        return next((each.version for each in providers(builds.module_of(package))), None)

    return packages.fact(f"version:{package}", find)


def _name(requirement: str) -> str:
    return "".join(_NAME.findall(requirement)[:1])


def _command(owner: _Owner, start: str, requirements: Sequence[str], *options: str) -> str:
    if _TOOLS[owner.tool].is_conda:
        named = ((_name(each), each) for each in requirements)
        requirements = [each.replace(n, _CONDA_NAMES.get(n, n), 1) for n, each in named]
    words = [*(["-p", owner.prefix] if owner.prefix else []), *requirements]
    quoted = (f'"{word}"' if _SPECIFIER.fullmatch(word) else shlex.quote(word) for word in words)
    return f"`{' '.join(filter(None, (start, *quoted, *options)))}`"


def _owner(name: str) -> _Owner:
    match packages.fact(f"installer:{name}", lambda: _find_owner(name)):
        case [str(tool), str(prefix), str(standing)] if tool in _TOOLS:
            return _Owner(tool, prefix, standing)
    return _Owner()


def _find_owner(name: str) -> list[str]:
    from .distributions import installed, providers

    found = installed().get(name) or next(iter(providers(name)), None)
    standing = "removable" if name in installed() else "absent"
    installer, records = found.installer if found else "", f"{sys.prefix}/conda-meta"
    is_conda = found and os.path.isdir(records) and installer in ("", "conda")
    if os.path.exists(f"{records}/pixi"):
        return ["pixi" if is_conda else "uv-pixi", "", standing]
    if is_conda:
        # "# cmd: /usr/local/bin/micromamba create -n work python"
        history = files.read_real(f"{records}/history") or ""
        programs = ["conda", *re.findall(r"# cmd: \S*?\b(conda|mamba|micromamba) ", history)]
        is_active = os.environ.get("CONDA_PREFIX") == sys.prefix
        return [programs[-1], "" if is_active else sys.prefix, standing]
    if installer in ("poetry", "pdm"):
        return [installer, "", standing]
    if project := _uv_project():
        spelling = "[-_.]".join(map(re.escape, name.split("-")))
        text = files.read_real(f"{project}/pyproject.toml") or ""
        is_listed = re.search(rf"""["']{spelling}(?![\w.-])""", text, re.IGNORECASE)
        return ["uv-project", "", standing if is_listed or standing == "absent" else "brought"]
    is_uvs = re.search(r"(?m)^uv *=", files.read_real(f"{sys.prefix}/pyvenv.cfg") or "")
    return ["uv" if is_uvs or installer == "uv" else "pip", "", standing]


def _uv_project() -> str | None:
    """The folder of the uv project whose environment this is."""
    place = os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
    here = Path(os.path.realpath("."))
    for folder in (Path(sys.prefix).parent, here, *here.parents):
        is_ours = os.path.realpath(folder / place) == os.path.realpath(sys.prefix)
        if is_ours and os.path.exists(folder / "uv.lock"):
            return str(folder)
    return None
