"""The command and the variables that start a program under `run` or `trace`."""

import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence

from ..._defer.switch import check_question
from .startup import CALL_PREFIX

_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
_ISOLATING_FLAGS = "EIS"  # With any of these, Python imports no sitecustomize from PYTHONPATH.


def command_for(words: Sequence[str], option: str | None) -> list[str]:
    """A script, or what follows the option -m or -c, runs on this Python. A command runs as it is.

    Raises:
        ValueError: There is no such script.
    """
    first = words[0]
    if option is None and not _is_script(first):
        is_here = os.path.isfile(first)
        found = (is_here and shutil.which(os.path.abspath(first))) or shutil.which(first)
        if found or not is_here:
            return [found or first, *words[1:]]
    if option is None and not os.path.exists(first):
        raise ValueError(f"cannot run {first!r}: No such file or directory")
    import subprocess  # It is slow to load, and a command does not need it.

    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags = [flag for flag in flags if flag[1:] not in tuple(_ISOLATING_FLAGS)]
    return [sys.executable, *flags, option or "--", *words]


def deferring(questions: Iterable[str], **options: bool) -> dict[str, str]:
    """What to add to the environment, so that each Python calls `defer(*questions, **options)`.

    Raises:
        ValueError: A question's name is malformed.
    """
    words = [*map(check_question, questions), *(name for name, is_on in options.items() if is_on)]
    return variables("DEFER", "_tools.run.startup:cure", *words)


def variables(name: str, function: str, *arguments: str) -> dict[str, str]:
    """What to add to the environment, so that each Python calls "module:function"."""
    entries = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    path = os.pathsep.join([_SITE, *(entry for entry in entries if entry != _SITE)])
    earlier = os.environ.get(CALL_PREFIX + name, "").split("\n")[1:]  # of an outer `run`
    return {"PYTHONPATH": path, CALL_PREFIX + name: "\n".join([function, *earlier, *arguments])}


def escapes(command: Sequence[str], env: Mapping[str, str]) -> bool:
    """Whether the command starts a Python whose flags or variables shut lazyaccel out."""
    program, *options = [*_interpreter_of(command[0]), *command]
    if not os.path.basename(program).lower().startswith(("python", "pypy")):
        return False
    while options and options[0].startswith("-"):
        word = options.pop(0)[1:]
        flags = word[: len(word) - len(word.lstrip("bBdEiIOPqRsSuvx"))]
        if set(flags) & set(_ISOLATING_FLAGS):
            return True
        if word[len(flags) :] in ("W", "X"):
            del options[:1]
        elif word[len(flags) :].startswith(("c", "m")):
            break
    is_asked = any(name.startswith(CALL_PREFIX) for name in env)
    return not is_asked or _SITE not in env.get("PYTHONPATH", "").split(os.pathsep)


def _is_script(path: str) -> bool:
    has_main = os.path.isfile(os.path.join(path, "__main__.py"))
    return has_main or path.endswith((".py", ".pyc", ".pyw", ".pyz", ".zip"))


def _interpreter_of(path: str) -> list[str]:
    """The words of a script's #! line."""
    if not os.path.isfile(path):
        return []
    try:
        with open(path, "rb") as file:
            line = file.readline(256)
    except OSError:
        return []
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    return words[1:] if words[:1] == ["/usr/bin/env"] else words
