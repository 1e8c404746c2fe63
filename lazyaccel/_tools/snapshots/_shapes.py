"""What each child's answer and each fact looks like, so that a snapshot can hold nothing else.

A shape is a type, a set of texts, a tuple of alternatives, a dict of fields (optional if the name
ends in "?"), or a list: of one shape for any length, of several for exactly those.
"""

from typing import Any


def fits(value: object, shape: Any) -> bool:
    if isinstance(shape, type):
        return type(value) is shape
    if isinstance(shape, set):
        return isinstance(value, str) and value in shape
    if isinstance(shape, tuple):
        return any(fits(value, each) for each in shape)
    if isinstance(shape, list):
        if not isinstance(value, list):
            return False
        shapes = shape * len(value) if len(shape) == 1 else shape
        return len(value) == len(shapes) and all(map(fits, value, shapes))
    fields = {name.removesuffix("?"): each for name, each in shape.items()}
    return (
        isinstance(value, dict)
        and all(name in value or name.endswith("?") for name in shape)
        and all(name in fields and fits(each, fields[name]) for name, each in value.items())
    )
