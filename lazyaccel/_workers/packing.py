"""Pickles a Process for a clean worker, along with the script's globals that it needs."""

import gc
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.process import BaseProcess
from types import FunctionType
from typing import Any

from .._errors import LazyAccelError
from .._host.guest import swallow
from .script import Script
from .sending import by_value_pickler, is_in_the_script, main_script, pickled

_POOLS = ("multiprocessing.pool", "concurrent.futures.process")
_UNSENDABLE = (TypeError, ValueError, RuntimeError, AttributeError, pickle.PickleError)


def pack(process: object) -> tuple[bytes, dict[str, bytes]]:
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
    return message, _pickled_globals(partial(pickled, kind=Copier), met, is_in_a_pool)


def unpack(process: bytes, values: dict[str, bytes]) -> object:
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


def _pickled_globals(
    dumps: Callable[[object], bytes], met: list[object], is_in_a_pool: bool
) -> dict[str, bytes]:
    """The globals for the script's code among the objects met, to which `dumps` adds."""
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
