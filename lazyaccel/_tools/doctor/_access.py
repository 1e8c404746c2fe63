"""Why this process is refused a device node, from the node's owner and mode. It is not opened."""

import os
import sys

from ..._host import files, root

_READ_WRITE = 0o6
_FIRST_PERSONAL_GROUP = 1000  # Such a group is named after a user, and no snapshot may hold that.


def refusal(node: str) -> tuple[str, str]:
    """The cause, and the node's group.

    The cause is "cgroup" (the mode allows it), "group" (the group's members may), "login" (the
    user has joined that group since this session began), "mode", or "" if it is not known.
    """
    match files.fact(f"refusal:{node}", lambda: _examine(node)):
        case [str(cause), str(group)]:
            return cause, group
    return "", ""


def _examine(node: str) -> list[str]:
    if sys.platform == "win32":
        return []
    try:
        status = os.stat(root() + node)
    except OSError:
        return []
    is_owner = status.st_uid == os.getuid()
    is_member = status.st_gid in (os.getgid(), *os.getgroups())
    if status.st_mode >> (6 if is_owner else 3 if is_member else 0) & _READ_WRITE == _READ_WRITE:
        return ["cgroup", ""]
    if is_owner or status.st_gid == 0 or status.st_mode >> 3 & _READ_WRITE != _READ_WRITE:
        return ["mode", ""]
    import grp
    import pwd

    name = str(status.st_gid)
    try:
        group = grp.getgrgid(status.st_gid)
        if status.st_gid < _FIRST_PERSONAL_GROUP:
            name = group.gr_name
        return ["login" if pwd.getpwuid(os.getuid()).pw_name in group.gr_mem else "group", name]
    except KeyError:  # A container often has no name for either.
        return ["group", name]
