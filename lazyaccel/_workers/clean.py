"""Gives an unedited program clean workers, by changing what multiprocessing starts.

    the default method   a worker from a template that holds what the program has imported
    "fork"               a real fork for as long as that is safe, and then the same
    the other methods    as before

This is imported along with multiprocessing, so the rest is imported when a worker is started.
"""

import gc
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from multiprocessing import context, reduction
from multiprocessing.process import BaseProcess
from types import FunctionType
from typing import Any

from .._defer import importing
from .._errors import LazyAccelError
from .._host import swallow
from .._host.forks import after_fork

_POOLS = ("multiprocessing.pool", "concurrent.futures.process")
_UNSENDABLE = (TypeError, ValueError, RuntimeError, AttributeError, pickle.PickleError)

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
        return start(process, settings, _template(), _pickled_process)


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
    _templates.clear()
    return _templates.setdefault(len(sys.modules), template.Template(plan, warns=False))


@cache
def _send_by_value() -> None:
    """Let lambdas and local classes through queues and pipes too."""
    from .sending import by_value_pickler, pickled

    by_value_pickler()  # so that the template holds cloudpickle
    pickler: Any = reduction.ForkingPickler
    pickler.dumps = staticmethod(lambda obj, protocol=None: pickled(obj, kind=by_value_pickler()))


def _pickled_process(process: object) -> bytes:
    from .sending import by_value_pickler, pickled

    met: list[object] = []

    class Pickler(by_value_pickler()):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            met.append(value)
            return super().reducer_override(value)

    class Copier(Pickler):
        """torch's reducers would have all workers share a tensor, where a fork gives a copy."""

        dispatch_table = {
            kind: reducer
            for kind, reducer in getattr(Pickler, "dispatch_table", {}).items()
            if not getattr(reducer, "__module__", "").startswith("torch.multiprocessing")
        }

    try:
        message = pickled(process, kind=Pickler)
    except _UNSENDABLE as error:
        swallow(error)
        raise LazyAccelError(
            f"cannot send {_name_of_the_last(met)} to a clean worker: {error}. Have the worker "
            "create it instead, such as on its first use."
        ) from error
    is_in_a_pool = getattr(getattr(process, "_target", None), "__module__", None) in _POOLS
    values = _pickled_globals(partial(pickled, kind=Copier), met, is_in_a_pool)
    return pickle.dumps(_Arrival(message, values))


def _pickled_globals(
    dumps: Callable[[object], bytes], met: list[object], is_in_a_pool: bool
) -> dict[str, bytes]:
    """The globals for the script's code among the objects met, to which `dumps` adds."""
    from .script import Script
    from .sending import is_in_the_script, main_script

    script, values, tried = Script(main_script()), vars(sys.modules["__main__"]), set[str]()
    found: dict[str, bytes] = {}
    while True:
        code = {each.__qualname__.split(".")[0] for each in filter(is_in_the_script, met)}  # type: ignore[attr-defined]
        code |= script.jobs if is_in_a_pool else set()
        if not (names := set().union(*map(script.globals_for, code)) - tried):
            return found
        tried |= names
        for name in sorted(names & values.keys()):
            try:
                found[name] = dumps(values[name])
            except _UNSENDABLE as error:
                swallow(error)
                if name in script.guarded | script.assigned:  # Or else the worker makes its own.
                    _warn_of_a_global(name, error)


def _warn_of_a_global(name: str, error: Exception) -> None:
    message = f"a clean worker does not get the value of the script's {name!r}: {error}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _name_of_the_last(met: list[object]) -> str:
    """Such as "Records.index.lock", found among the objects that were met before it."""
    held, path = met[-1], ""
    for owner in reversed(met):
        if isinstance(owner, type | BaseProcess):
            continue
        if names := [
            name for name, value in getattr(owner, "__dict__", {}).items() if value is held
        ]:
            held, path = owner, f".{names[0]}{path}"
    kind = f"an object of type {type(met[-1]).__qualname__!r}"
    return f"{type(held).__name__}{path}, {kind}," if path else kind


class _Arrival:
    """It unpickles as the Process, in a worker whose own workers and results are treated alike."""

    def __init__(self, process: bytes, values: dict[str, bytes]) -> None:
        self._arguments = process, values

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


def _arrive(process: bytes, values: dict[str, bytes]) -> object:
    take_over("multiprocessing")
    _send_by_value()
    if values:
        # "spawn" runs the script in one namespace, which its functions keep, and copies that.
        spaces = (each.__globals__ for each in gc.get_objects() if type(each) is FunctionType)
        of_functions = next((each for each in spaces if each.get("__name__") == "__mp_main__"), {})
        for name, value in values.items():
            try:
                of_functions[name] = vars(sys.modules["__main__"])[name] = pickle.loads(value)
            except (*_UNSENDABLE, ImportError) as error:
                _warn_of_a_global(name, error)
    return pickle.loads(process)
