"""Takes the calls of a framework's function for a while."""

from collections.abc import Callable
from functools import update_wrapper
from types import FunctionType

from ..._host import hints

#: Each is called, on the asker's thread, when an answer has spared a start.
listeners: list[Callable[[], object]] = []


class Interception:
    """Sends the calls of `owner.name` to `handler(self, *arguments, **named)`, until `end()`."""

    def __init__(self, owner: object, name: str, handler: Callable[..., object]) -> None:
        self.owner, self.name = owner, name
        self.original = function = getattr(owner, name)

        def call(*arguments: object, **named: object) -> object:
            return handler(self, *arguments, **named)

        self._replaced = not isinstance(function, FunctionType) or bool(function.__closure__)
        if not self._replaced:
            # In place, since others hold it already. torch.compile knows functions by identity.
            self.original = vars(function)["__wrapped__"] = _copy(function)
            function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_lazyaccel": call}
            function.__code__ = _forward.__code__
            self._function: hints.Any = function
        else:
            self._function = update_wrapper(call, function)
            setattr(owner, name, call)

    def end(self) -> None:
        if not self._replaced:
            self._function.__code__ = self.original.__code__
        elif getattr(self.owner, self.name, None) is self._function:
            setattr(self.owner, self.name, self.original)


def _forward(*arguments: object, _lazyaccel: Callable[..., object], **named: object) -> object:
    return _lazyaccel(*arguments, **named)


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    vars(copy).update(vars(function))
    return copy
