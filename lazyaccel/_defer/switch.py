"""Turns `defer()` on, and takes over each package of the table as it is imported."""

import sys
import warnings
from importlib import import_module

from .._host import debug, forks, swallow
from .._host.forks import is_being_imported, no_fork
from . import importing
from ._table import TABLE, Row, in_force

__all__ = ["TABLE", "check_question", "defer", "is_on"]

_waiting: dict[str, list[Row]] = {}  # by the module that has yet to be imported


def defer(*questions: str) -> None:
    """Keep this process forkable until it really uses an accelerator.

    From now on, a question such as `torch.cuda.is_available()` is answered by the package itself,
    in a disposable copy of this process. The first real use starts the runtime as always, and so
    does a question that no copy could answer. Call it before the imports that ask. It imports no
    framework.

    `questions` are further functions to treat so, each named as "module:attribute". Name only
    those that return plain data and are not called for their effects.

    Raises:
        ValueError: A question's name is malformed.

    Example:
        >>> lazyaccel.defer("mypackage.gpu:count")
        >>> import bitsandbytes, mypackage
        >>> lazyaccel.is_fork_safe()
        True
    """
    names = map(check_question, questions)
    rows = [*TABLE, *(Row(name.partition(":")[0], lasting=name, backends=()) for name in names)]
    with no_fork:
        rows = [row for row in dict.fromkeys(rows) if row not in in_force]
        in_force.extend(rows)
        for row in rows:
            _waiting.setdefault(row.module, []).append(row)
        importing.listen(_adapt)
        forks.is_deferring = True
    for module in [row.module for row in rows if sys.modules.get(row.module) is not None]:
        if is_being_imported(module):
            import_module(module)  # That waits if it is another thread that imports it.
        _adapt(module)


def is_on() -> bool:
    return bool(in_force)


def check_question(name: str) -> str:
    module, _, attribute = name.partition(":") if isinstance(name, str) else ("", "", "")
    if not all(part.isidentifier() for part in (*module.split("."), *attribute.split("."))):
        raise ValueError(
            f'{name!r} does not name a question: write "module:function", as in '
            '"torch.cuda:is_available"'
        )
    return name


def _adapt(module: str | None) -> None:
    """Take over a module's functions as soon as it is imported, before anyone can call them."""
    if module not in _waiting or sys.modules.get(module) is None:
        return
    from ._questions import Package, locate

    for row in _waiting.pop(module, ()):
        package = Package(row)
        try:
            adapter, _, function = row.adapter.partition(":")
            if adapter:
                getattr(import_module(f".{adapter}", __package__), function)(package)
            else:
                package.install()
        except Exception as error:  # A version of another shape answers for itself.
            package.end()
            swallow(error)
        debug(f"{module} has these questions deferred: {', '.join(package.questions) or 'none'}")
        if row not in TABLE and not callable(getattr(*locate(row.lasting), None)):
            text = f"defer() ignores {row.lasting!r}: that module has no such function"
            warnings.warn(text, RuntimeWarning, stacklevel=3)
