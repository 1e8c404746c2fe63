"""Gives an unedited program clean workers, by changing what multiprocessing starts.

    the default method   a worker from a template that holds what the program has imported
    "fork"               a real fork for as long as that is safe, and then the same
    the other methods    as before

This is imported along with multiprocessing, so the rest is imported when a worker is started.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from multiprocessing import context, reduction
from typing import Any

from .._defer import importing
from .._errors import LazyAccelError
from .._host.forks import after_fork

_templates: dict[int, Any] = {}  # The one in use, by how many modules the program had then.
after_fork(_templates.clear)


class CleanProcess(context.SpawnProcess):
    _start_method = None  # type: ignore[assignment]

    @staticmethod
    def _Popen(process: Any) -> Any:
        from .context import can_have_template, start
        from .sending import current_settings

        _check_the_script()
        if not can_have_template():
            return context.SpawnProcess._Popen(process)
        _send_by_value()
        settings = current_settings(process.name)
        settings.basics.pop("start_method", None)  # The script may set it again in the worker.
        return start(_Arrival(process), settings, _template())


class CleanContext(context.SpawnContext):
    Process = CleanProcess


@cache
def take_over(package: str) -> None:
    """Change multiprocessing, or `multiprocess`, the copy of it that datasets uses."""
    module = sys.modules[f"{package}.context"]
    if package == "multiprocessing":
        clean = CleanContext()
    else:
        clean = module._concrete_contexts["spawn"]
        clean.Process._Popen = staticmethod(partial(_spawn_if_guarded, clean.Process._Popen))
    module._default_context._default_context = clean
    if forked := getattr(module, "ForkProcess", None):
        forked._Popen = staticmethod(partial(_fork_if_safe, forked._Popen, clean.Process._Popen))
        locks = f"{package}.synchronize"
        importing.after_import(locks, lambda: _name_every_lock(sys.modules[locks].SemLock, clean))


def _spawn_if_guarded(spawn: Callable[[object], object], process: object) -> object:
    _check_the_script()
    return spawn(process)


def _fork_if_safe(fork: Any, start_clean: Any, process: object) -> object:
    """Code that asks for a fork may count on inheriting, so it has one while one can work."""
    from .._fork.policy import is_fork_safe

    return fork(process) if is_fork_safe() else start_clean(process)


def _name_every_lock(lock: Any, clean: object) -> None:
    """A lock that was made for a fork has no name, so no other kind of worker could open it."""
    initialize = lock.__init__
    lock.__init__ = lambda *arguments, **options: initialize(*arguments, **options | {"ctx": clean})


def _check_the_script() -> None:
    from .script import Script
    from .sending import guarded_names, is_importing_main, main_script

    path = main_script()
    # Reading it first spares a worker from running all of it again, up to this same line.
    if is_importing_main() or not Script(path).has_a_guard:
        raise LazyAccelError(
            f"each clean worker imports {path or sys.argv[0]}, and would start workers of its "
            'own. Put the code that starts them under `if __name__ == "__main__":`.'
        )
    guarded_names.update(Script(path).guarded)


def _template() -> Any:
    """It is kept from epoch to epoch, unless the program has since doubled what it has imported."""
    if sys.platform != "linux":
        raise NotImplementedError("only Linux has templates")
    from . import template
    from .preloading import Plan

    for size, kept in list(_templates.items()):
        if len(sys.modules) < 2 * size:
            return kept
    plan = Plan(["__main__"])
    plan.add_what_is_imported()
    plan.held[f"{__package__}.packing"] = None  # Every worker needs it.
    _templates.clear()
    return _templates.setdefault(len(sys.modules), template.Template(plan, warns=False))


@cache
def _send_by_value() -> None:
    """Let lambdas and local classes through queues and pipes too."""
    from .sending import by_value_pickler, pickled

    by_value_pickler()  # so that the template holds cloudpickle
    pickler: Any = reduction.ForkingPickler
    pickler.dumps = staticmethod(lambda obj, protocol=None: pickled(obj, kind=by_value_pickler()))


class _Arrival:
    """It unpickles as the Process, in a worker whose own workers and results are treated alike."""

    def __init__(self, process: object) -> None:
        self._process = process

    def __reduce__(self) -> tuple[Any, ...]:
        from .packing import pack

        return _arrive, pack(self._process)


def _arrive(process: bytes, values: dict[str, bytes]) -> object:
    from .packing import unpack

    take_over("multiprocessing")
    _send_by_value()
    return unpack(process, values)
