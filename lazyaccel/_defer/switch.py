"""Turns `defer()` on, and takes over each package of the table as it is imported.

A .pth file may call it before the script's folder is on the path. So until such a package is
imported, this loads no standard module that a file of the user's could stand in for.
"""

import gc
import os
import sys
from _thread import get_ident

from .._host import forks
from .._host.guest import PACKAGE, swallow
from . import importing
from ._table import TABLE, Function, Row

_rows: list[Row] = []
_paused: set[int] = set()  # the threads that have turned the collector off for their fork


def defer(*questions: str) -> None:
    """Keep this process forkable until it really uses an accelerator.

    From now on, a question such as `torch.cuda.is_available()` is answered by the package itself,
    in a disposable copy of this process. `questions` are further functions to treat so, each named
    as "module:attribute". Name only those that return plain data and have no effects.

    Raises:
        ValueError: A question's name is malformed.

    Example:
        >>> lazyaccel.defer("mypackage.gpu:count")
        >>> import bitsandbytes, mypackage
        >>> lazyaccel.is_fork_safe()
        True
    """
    names = [check_question(each).split(":") for each in questions]
    named = [Row(module, (Function(name),), backends=()) for module, name in names]
    with forks.no_fork:
        if not forks.is_deferring and sys.platform != "win32":
            os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_in_child)
        forks.is_deferring = True
        rows = [row for row in dict.fromkeys([*TABLE, *named]) if row not in _rows]
        _rows.extend(rows)
    for row in rows:
        importing.after_import(row.module, lambda row=row: _adapt(row))  # type: ignore[misc]


def is_on() -> bool:
    return forks.is_deferring


def check_question(name: str) -> str:
    module, _, attribute = name.partition(":") if isinstance(name, str) else ("", "", "")
    if not all(part.isidentifier() for part in (*module.split("."), *attribute.split("."))):
        raise ValueError(
            f'{name!r} does not name a question: write "module:function", as in '
            '"torch.cuda:is_available"'
        )
    return name


def _adapt(row: Row) -> None:
    try:
        from ._packages import adapt
    except (ImportError, OSError) as error:  # Python was built without ctypes, say.
        swallow(error)
    else:
        adapt(row)


def _pause() -> None:
    """The hooks that run before `_in_child` could set off a collection."""
    if gc.isenabled():
        _paused.add(get_ident())
        gc.disable()


def _resume() -> None:
    if get_ident() in _paused:
        _paused.remove(get_ident())
        gc.enable()


def _in_child() -> None:
    """Freeing the parent's garbage would call a runtime that is broken here, and abort."""
    module = sys.modules.get(f"{PACKAGE}._fork.tracker")  # It is loaded if there can be a hazard.
    if module and module.tracker.has_inherited():
        gc.freeze()
    if _paused:
        _paused.clear()
        gc.enable()
