"""The person at the command line: the names that would identify them, and the files they name."""

import getpass
import os
import socket
import sys
from contextlib import suppress


def user_names() -> set[str]:
    names = {os.environ.get(name, "") for name in ("USER", "LOGNAME", "USERNAME", "SUDO_USER")}
    with suppress(ImportError, KeyError, OSError):  # A container's user often has no name.
        names.add(getpass.getuser())
        if sys.platform != "win32":
            import pwd

            names.add(pwd.getpwuid(os.getuid()).pw_name)
    return names - {""}


def host_names() -> set[str]:
    name = socket.gethostname()
    return {name, name.partition(".")[0]} - {""}


def home_folders() -> set[str]:
    home = os.path.expanduser("~")
    if not os.path.isabs(home):
        return set()
    return {path for path in (home, os.path.realpath(home)) if os.path.dirname(path) != path}


def read_at_most(path: str, size: int) -> bytes:
    """The start of a file. "-" is standard input."""
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        return file.read(size)


def write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)
