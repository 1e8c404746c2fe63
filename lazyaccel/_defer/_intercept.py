"""Takes the calls of a package's function for a while."""

from collections.abc import Callable
from functools import update_wrapper
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, getattr_static, isroutine
from types import FunctionType
from typing import Any

_MARK = "_lazyaccel_intercepts"


class Interception:
    """Sends the calls of `owner.name` to `handler`, from `begin()` until `end()`."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._function = self._theirs = function = getattr(owner, name)
        self._handler: Callable[..., Any] | None = None
        # Where possible its code is changed in place, since others may hold the function already,
        # and torch.compile knows functions by their identity.
        self._is_in_place = (
            isinstance(function, FunctionType)
            and not function.__closure__
            and not function.__code__.co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR)
        )
        #: What the function does when it is left alone.
        self.original: Callable[..., Any] = _copy(function) if self._is_in_place else function

    def begin(self, handler: Callable[..., Any]) -> None:
        def call(*args: object, **kwargs: object) -> object:
            return (self._handler or self.original)(*args, **kwargs)

        was_on, self._handler = self._handler is not None, handler
        if was_on:
            return
        if self._is_in_place:
            function = self._function
            vars(function).update({"__wrapped__": self.original, _MARK: True})
            function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_lazyaccel": call}
            function.__code__ = _forward.__code__
        else:
            self._theirs = getattr_static(self._owner, self._name, self.original)
            self._function = update_wrapper(call, self.original)
            vars(call)[_MARK] = True
            is_bound = isinstance(self._owner, type) and self._theirs is not self.original
            setattr(self._owner, self._name, staticmethod(call) if is_bound else call)

    def is_displaced(self) -> bool:
        """Whether its owner now holds something else under its name, such as a mock."""
        held = getattr(self._owner, self._name, None)
        return self._handler is not None and held is not self._function

    def end(self) -> None:
        was_on, is_displaced = self._handler is not None, self.is_displaced()
        self._handler = None
        if was_on and self._is_in_place:
            self._function.__code__ = self.original.__code__
            self._function.__kwdefaults__ = self.original.__kwdefaults__
        elif was_on and not is_displaced:
            setattr(self._owner, self._name, self._theirs)


def can_intercept(function: object) -> bool:
    """Not a mock, nor a function that is taken already, as by another copy of lazyaccel."""
    return isroutine(function) and not hasattr(function, _MARK)


def _forward(*args: object, _lazyaccel: Callable[..., object], **kwargs: object) -> object:
    return _lazyaccel(*args, **kwargs)


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(copy, function)
    if "__wrapped__" not in vars(function):
        del vars(copy)["__wrapped__"]
    return copy
