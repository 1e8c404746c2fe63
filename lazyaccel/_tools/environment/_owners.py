"""Finds out which tool installed a package, and how that tool knows it."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..._host import files


class Owner(NamedTuple):
    tool: str = "pip"
    #: The Python, environment or project to name, where a bare command would change another.
    place: str = ""
    #: Or "absent". A uv project's file lacks what is "brought" by others, and may have "repeated".
    standing: str = "removable"
    group: str = ""  # of a uv project, such as "--group=dev"


def find(name: str) -> Owner:
    from .distributions import installed, providers  # It is slow to import.

    found = installed().get(name) or next(iter(providers(name)), None)
    standing = "removable" if name in installed() else "absent"
    installer, records = found.installer if found else "", f"{sys.prefix}/conda-meta"
    is_conda = found and os.path.isdir(records) and installer in ("", "conda")
    if os.path.exists(f"{records}/pixi"):
        project = sys.prefix.rpartition(f"{os.sep}.pixi{os.sep}")[0]
        place = "" if Path(project) in _around() else project
        return Owner("pixi" if is_conda else "uv-pixi", place, standing)
    if is_conda:
        # "# cmd: /usr/local/bin/micromamba create -n work python"
        history = files.read_real(f"{records}/history") or ""
        programs = ["conda", *re.findall(r"# cmd: \S*?\b(conda|mamba|micromamba) ", history)]
        return Owner(programs[-1], "" if _is_active("CONDA_PREFIX") else sys.prefix, standing)
    if owner := _in_uv_project(name):
        return owner._replace(standing="absent") if standing == "absent" else owner
    is_uvs = re.search(r"(?m)^uv *=", files.read_real(f"{sys.prefix}/pyvenv.cfg") or "")
    if installer not in ("poetry", "pdm"):
        installer = "uv" if is_uvs or installer == "uv" else "pip"
    if installer == "uv":
        is_found = _is_active("VIRTUAL_ENV")
    else:
        is_found = shutil.which(os.path.basename(sys.executable or "")) == sys.executable
    return Owner(installer, "" if is_found else sys.executable or "", standing)


def _is_active(variable: str) -> bool:
    return os.path.realpath(os.environ.get(variable) or os.devnull) == os.path.realpath(sys.prefix)


def _around() -> list[Path]:
    """The current folder and those above it, where uv and pixi look for a project."""
    try:
        return [Path.cwd(), *Path.cwd().parents]
    except FileNotFoundError:
        return []


def _in_uv_project(name: str) -> Owner | None:
    """None unless this is a project's environment."""
    environment, around = Path(sys.prefix).resolve(), _around()
    place = os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
    for top in (*around, Path(sys.prefix).parent):
        if os.path.exists(top / "uv.lock") and (top / place).resolve() == environment:
            break
    else:
        return None
    # In a workspace, a command is for the member in whose folder it runs.
    folders = around if top in around else [top]
    texts = (files.read_real(f"{folder}/pyproject.toml") for folder in folders)
    groups = list(_groups(name, next(filter(None, texts), "")))
    standing = "brought" if not groups else "repeated" if len(groups) > 1 else "removable"
    return Owner("uv-project", "" if top in around else str(top), standing, "".join(groups[:1]))


def _groups(name: str, pyproject: str) -> Iterator[str]:
    """uv's option for each of a project's lists that has a package. Python 3.10 has no tomllib."""
    spelling = "[-_.]".join(map(re.escape, name.split("-")))
    table = ""
    # Each table's header, and each key with its text up to the next of either.
    for part in re.split(r"(?m)^[ \t]*(?=\[|[\w-]+ *=)", re.sub(r"(?m)(^|\s)#.*", "", pyproject)):
        key = part.partition("=")[0].strip()
        if part.startswith("["):
            table = part.strip("[] \r\n")
        elif re.search(rf"""["']{spelling}(?![\w.-])""", part, re.IGNORECASE):
            match table, key:
                case "project", "dependencies":
                    yield ""
                case "project.optional-dependencies", _:
                    yield f"--optional={key}"
                case "dependency-groups", _:
                    yield f"--group={key}"
