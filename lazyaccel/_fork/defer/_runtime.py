"""What an adapter works with: a runtime that has not started, and a way to speak for it."""

import functools
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from ..._detect import registry
from ..._records import Device
from ..tracker import tracker


class UnknownError(Exception):
    """There is no exact answer, so the question goes to the framework."""


class Runtime:
    def __init__(self, name: str, toolkit: str | None = None) -> None:
        """`toolkit` is the version that the framework was built with."""
        self.name, self.toolkit = name, toolkit
        self._has_started = False

    def has_started(self) -> bool:
        """Whether anyone has tried to start it, here or before a fork."""
        if not self._has_started:
            sign = tracker.look(self.name).get(self.name)
            self._has_started = sign is not None and sign.stage != "uncertain"
        return self._has_started

    def visible(self) -> tuple[Device, ...]:
        """The devices that the driver shows under the present masks."""
        found = registry.inventory(self.name)
        if found.state in ("unknown", "broken"):
            raise UnknownError
        return found.visible

    def count(self) -> int:
        """How many devices the runtime would have: none, if it could not start."""
        described = self._described()
        return len(self.visible() if described is None else described)

    def properties(self, index: object) -> Mapping[str, Any]:
        """What the runtime would say of a device. A bad index is the framework's to refuse."""
        described = self._described() or ()
        if type(index) is not int or not 0 <= index < len(described):
            raise UnknownError
        return described[index]

    def _described(self) -> tuple[Mapping[str, Any], ...] | None:
        backend, visible = registry.get(self.name), self.visible()
        if not visible or backend.objection(registry.inventory(self.name), self.toolkit):
            return ()
        return getattr(backend, "properties", lambda _: None)(visible)

    def answer(self, owner: object, name: str, answer: Callable[..., object]) -> None:
        """Until the start, have `answer` take the calls of one of a framework's functions.

        One that is missing, or whose parameters `answer` does not share, is left alone.
        """
        function = getattr(owner, name, None)
        if function is None or not _fits(answer, function):
            return
        # A Python function is changed in place, since others hold it already: torch.compile
        # knows torch's functions by identity.
        in_place = isinstance(function, FunctionType) and not function.__closure__
        original = _copy(function) if in_place else function

        def call(*arguments: object, **named: object) -> object:
            if not self.has_started():
                try:
                    return answer(*arguments, **named)
                except (UnknownError, TypeError):
                    pass
            elif in_place:
                function.__code__ = original.__code__
            return original(*arguments, **named)

        if in_place:
            function.__wrapped__ = original
            function.__kwdefaults__ = {**(original.__kwdefaults__ or {}), "_lazyaccel": call}
            function.__code__ = _forward.__code__
        else:
            setattr(owner, name, functools.update_wrapper(call, function))


def _forward(*arguments: object, _lazyaccel: Callable[..., object], **named: object) -> object:
    return _lazyaccel(*arguments, **named)


def _copy(function: Any) -> Any:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.wraps(function, updated=())(copy) and _unwrapped(copy)


def _unwrapped(copy: Any) -> Any:
    del copy.__wrapped__
    return copy


def _fits(answer: Any, function: Any) -> bool:
    if not isinstance(function, FunctionType) or answer.__code__.co_flags & 4:  # *arguments
        return True
    ours, theirs = answer.__code__, function.__code__
    return bool(ours.co_varnames[: ours.co_argcount] == theirs.co_varnames[: theirs.co_argcount])
