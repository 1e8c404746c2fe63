"""Brings back from a copy an object that only a started runtime can make."""

import sys
from typing import NoReturn

from .._host.guest import hints, swallow


class Likeness:
    """Stands for a native object, such as torch's properties of a device.

    It has the fields and the text that the real one had in the copy, and passes `isinstance`.
    """

    __slots__ = ("__dict__", "__weakref__", "_kind", "_text")
    _kind: tuple[str, str]
    _text: str

    def __init__(self, kind: tuple[str, str], text: str, fields: dict[str, object]) -> None:
        object.__setattr__(self, "_kind", kind)
        object.__setattr__(self, "_text", text)
        vars(self).update(fields)

    @property  # type: ignore[misc]
    def __class__(self) -> "hints.Any":
        module, name = self._kind
        return getattr(sys.modules.get(module), name, Likeness)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, self.__class__) and str(other) == self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"{name!r} of {self._kind[1]!r} object cannot be changed")

    __delattr__ = __setattr__

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(f"cannot pickle '{'.'.join(self._kind)}' object")


class Description:
    """It unpickles as a Likeness, which like the real object cannot itself be pickled."""

    def __init__(self, kind: tuple[str, str], text: str, fields: dict[str, object]) -> None:
        self._arguments = (kind, text, fields)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Likeness, self._arguments


def describe_object(value: object) -> object:
    kind = type(value)
    if kind.__module__ == "builtins":
        return value
    fields = {}
    for name in dir(value):
        try:
            if not name.startswith("_") and not callable(field := getattr(value, name)):
                fields[name] = describe_object(field)
        except RuntimeError as error:  # This device lacks it.
            swallow(error)
    return Description((kind.__module__, kind.__name__), str(value), fields)
