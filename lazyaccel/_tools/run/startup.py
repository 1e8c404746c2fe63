"""What runs in each Python of the program, before its first line. It must stay cheap to import."""

import os
import sys
from _collections_abc import Container
from _frozen_importlib_external import PathFinder  # Python has yet to load importlib.

from ..._host.guest import PACKAGE, load, swallow

#: Each variable with this prefix holds "module:function", and then one argument a line.
CALL_PREFIX = "_LAZYACCEL_AT_START_"
_STANDARD_LIBRARY = os.path.dirname(os.__file__)

_server: int | None = None  # the process that forks a server's workers, or 0 once it has been told


def begin(preloaded: Container[str]) -> None:
    """Make the calls that the variables ask for. `preloaded` are the modules from before ours."""
    calls = {name: call for name, call in os.environ.items() if name.startswith(CALL_PREFIX)}
    if _is_disposable():
        for name in calls:
            del os.environ[name]
        return
    sys.path.insert(0, _STANDARD_LIBRARY)  # PYTHONPATH may hold a random.py.
    try:
        for call in calls.values():
            target, *arguments = call.split("\n")
            module, _, function = target.partition(":")
            getattr(load(module), function)(*arguments)
    finally:
        sys.path.remove(_STANDARD_LIBRARY)
    unshadow([*_first_entry(), *sys.path], preloaded)


def cure(*words: str) -> None:
    """What `run` does. A word with a colon is a question, and any other names an option."""
    from ... import defer

    options = {word: True for word in words if ":" not in word}
    defer(*(word for word in words if ":" in word), **options)
    if sys.platform != "win32":
        os.register_at_fork(before=_tell_a_server)


def _tell_a_server() -> None:
    """Say once that a server's workers cannot use the device. It would only fail at each request.

    Other programs are not told, since the workers of most never need the device.
    """
    global _server
    if _server not in (None, os.getpid()) or not {"gunicorn", "billiard", "rq"} & set(sys.modules):
        return
    from ..._fork import advice, policy

    if advice.host() not in advice.SERVERS:
        return
    _server = os.getpid()
    if hazards := [hazard for hazard in policy.fork_hazards() if hazard.certain]:
        _server = 0
        text = (
            "lazyaccel: this server has used a device before forking, so its workers cannot:\n"
            f"{policy.describe(hazards)}\n{advice.remedy()}\n"
        )
        try:
            os.write(2, text.encode(errors="backslashreplace"))
        except OSError as error:
            swallow(error)


def unshadow(path: list[str], keep: Container[str] = ()) -> None:
    """Forget each module that we imported and that would hide a user's, such as a random.py."""
    for name in sys.modules.keys() & sys.stdlib_module_names:
        is_from_a_file = getattr(getattr(sys.modules[name], "__spec__", None), "has_location", 0)
        if name not in keep and is_from_a_file and users_file(name, path):
            forget(name)


def users_file(name: str, path: list[str]) -> str | None:
    """The file that comes before the standard library's module of this name."""
    homes = (_STANDARD_LIBRARY, os.path.join(sys.base_exec_prefix, "DLLs"))
    origin = getattr(PathFinder.find_spec(name, path), "origin", None)
    is_theirs = origin and not origin.startswith(tuple(home + os.sep for home in homes))
    return origin if is_theirs else None


def forget(package: str) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]


def _is_disposable() -> bool:
    """Whether this is a disposable child of ours, which is no part of the user's program."""
    target = sys.argv[1] if sys.argv[0] == "-c" and len(sys.argv) > 1 else ""
    package, _, module = target.removeprefix("_vendored.").partition(".")
    is_ours = package == PACKAGE.rpartition(".")[2] and module.startswith("_")
    return is_ours and not module.startswith("_workers.")


def _first_entry() -> list[str]:
    """What Python is about to put at the front of the path."""
    if getattr(sys.flags, "safe_path", False):
        return []
    if sys.argv[0] in ("", "-", "-c", "-m"):
        return [""]
    script = os.path.realpath(sys.argv[0])
    return [script if os.path.isdir(script) else os.path.dirname(script)]
