"""The immutable values that queries return and backends exchange."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from traceback import StackSummary
    from typing import Any, ClassVar, Literal

    from typing_extensions import Self, dataclass_transform

    State = Literal["available", "absent", "no-driver", "denied", "masked", "broken", "unknown"]
    Stage = Literal["uncertain", "failed", "started", "inherited"]

    @dataclass_transform(frozen_default=True)
    class _Fields:
        _names: ClassVar[tuple[str, ...]]
else:

    class _Fields:
        _names = ()


class Record(_Fields):
    """A frozen dataclass in all but name: importing `dataclasses` would cost ten budgets."""

    def __init_subclass__(cls) -> None:
        cls._names = (*cls._names, *cls.__annotations__)

    if not TYPE_CHECKING:  # Checkers derive a precise signature from the fields.

        def __init__(self, *values, **named):
            fields = vars(self)
            fields.update(zip(self._names, values, strict=False))
            for name in self._names[len(values) :]:
                try:
                    fields[name] = named.pop(name) if name in named else getattr(self, name)
                except AttributeError:
                    raise TypeError(f"{type(self).__name__} needs {name!r}") from None
            if named or len(values) > len(self._names):
                raise TypeError(f"{type(self).__name__} takes only {', '.join(self._names)}")

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return type(self)(**{**vars(self), **changes})

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(value for value in vars(self).values() if value.__hash__ is not None))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


class Device(Record):
    """One device. A field that is not known is None."""

    backend: str
    index: int | None = None  # as a runtime started now would number it; None if masked
    kind: str = "gpu"  # or "accelerator", "cpu"
    name: str | None = None
    uuid: str | None = None
    pci_address: str | None = None
    arch: str | None = None
    capability: tuple[int, int] | None = None
    memory: int | None = None  # bytes
    numa_node: int | None = None


class Probe(Record):
    """Whether this process can use a backend, and why."""

    backend: str
    state: State
    reason: str
    driver_version: str | None = None


class Hazard(Record):
    """A runtime that has started, or may have, so that a forked child could not use it."""

    backend: str
    evidence: str
    certain: bool
    origin: StackSummary | None = None


class Sign(Record):
    """What a process shows of one runtime.

    The stage is "uncertain" (it may have started), "failed" (a start was tried), "started", or
    "inherited" (it started before the fork that made this process).
    """

    stage: Stage
    evidence: str


class Inventory(Record):
    """What a backend found. The state is "available" exactly when a device is on offer."""

    state: State
    reason: str = ""
    devices: tuple[Device, ...] = ()
    driver_version: str | None = None

    def showing(self, positions: Sequence[int], reason: str = "") -> Self:
        """Number the devices at `positions` from 0, in that order, and mask the others."""
        indices = {position: index for index, position in enumerate(positions)}
        return self.replace(
            state="available" if indices else "masked",
            reason=reason or self.reason,
            devices=tuple(
                device.replace(index=indices.get(position))
                for position, device in enumerate(self.devices)
            ),
        )

    @property
    def visible(self) -> tuple[Device, ...]:
        """The devices that are not masked, by index."""
        numbered = (device for device in self.devices if device.index is not None)
        return tuple(sorted(numbered, key=lambda device: device.index or 0))
