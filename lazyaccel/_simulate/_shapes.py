"""What each child's answer and each fact looks like, so that a snapshot can hold nothing else.

A shape is a type, a set of texts, a tuple of alternatives, a dict of fields (optional if the name
ends in "?"), or a list: of one shape for any length, of several for exactly those.
"""

from __future__ import annotations

from typing import Any

_TEXT, _NUMBER = (str, type(None)), (int, type(None))
_IDENTITY = {"name": _TEXT, "uuid": _TEXT, "memory": _NUMBER}
_INSTANCE = {**_IDENTITY, "gpu_instance": _NUMBER, "compute_instance": _NUMBER}
_GPU = {
    **_IDENTITY,
    "pci_address": _TEXT,
    "minor": _NUMBER,
    "capability": ([int, int], type(None)),
    "instances": ([_INSTANCE], type(None)),
}
_SHAPES: dict[str, Any] = {
    "lazyaccel._backends.cuda._in_child:ask_nvml": (
        {"driver_version": _TEXT, "gpus": [_GPU], "unreachable": [str]},
        {
            "error": str,
            "state?": {"denied", "no-driver", "broken", "unknown"},
            "library_missing?": bool,
        },
    ),
    "lazyaccel._backends.cuda._in_child:ask_driver": [
        {"name": _TEXT, "uuid": _TEXT, "pci_address": _TEXT}
    ],
    "lazyaccel._backends.opencl._runtime:list_devices": {
        "devices": [{"kind?": {"gpu", "accelerator", "cpu"}, "name?": _TEXT, "memory?": _NUMBER}],
        "driver_version": _TEXT,
        "errors": [str],
    },
    "opencl.drivers": [str],
    "mps.kernel": str,
    "mps.chip": [_TEXT, _NUMBER],
}


def is_usable(name: str, value: object) -> bool:
    """Whether an answer or a fact has its shape. One that is not listed is checked where used."""
    return name not in _SHAPES or _fits(value, _SHAPES[name])


def _fits(value: object, shape: Any) -> bool:
    if isinstance(shape, type):
        return type(value) is shape
    if isinstance(shape, set):
        return isinstance(value, str) and value in shape
    if isinstance(shape, tuple):
        return any(_fits(value, each) for each in shape)
    if isinstance(shape, list):
        if not isinstance(value, list):
            return False
        shapes = shape * len(value) if len(shape) == 1 else shape
        return len(value) == len(shapes) and all(map(_fits, value, shapes))
    fields = {name.removesuffix("?"): each for name, each in shape.items()}
    return (
        isinstance(value, dict)
        and all(name in value or name.endswith("?") for name in shape)
        and all(name in fields and _fits(each, fields[name]) for name, each in value.items())
    )
