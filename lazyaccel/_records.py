"""The immutable values that queries return and backends exchange."""

from _collections_abc import Iterable, Sequence

from ._host.guest import hints

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing_extensions import Self, dataclass_transform
else:
    Self = "Record"

    def dataclass_transform(**options):
        return lambda cls: cls


@dataclass_transform(frozen_default=True)
class Record:
    """A frozen dataclass in all but name: importing `dataclasses` would cost ten budgets.

    Add a field only at the end, and with a default, so that older calls and pickles still work.
    """

    _fields = {}  # type: dict[str, object]
    _counted = {}  # type: dict[str, str]  # the fields that a repr only counts, if they are long

    def __init_subclass__(cls) -> None:
        fields = cls._fields = {**cls._fields, **cls.__annotations__}
        has_default = [hasattr(cls, name) for name in fields]
        if has_default != sorted(has_default):
            raise TypeError(
                f"{cls.__name__} has a field without a default after one with a default"
            )
        # A real signature, without the cost of compiling one: the template gains the parameters.
        names = ("self", *fields)
        code = _template.__code__.replace(
            co_name="__init__", co_argcount=len(names), co_nlocals=len(names), co_varnames=names
        )
        defaults = tuple(getattr(cls, name) for name in fields if hasattr(cls, name))
        init = type(_template)(code, globals(), "__init__", defaults)  # type: ignore[misc]
        init.__annotations__, init.__qualname__ = fields, f"{cls.__qualname__}.__init__"
        cls.__init__ = init  # type: ignore[method-assign]

    def replace(self, **changes: "hints.Any") -> Self:
        """Return a copy with some fields changed."""
        if unknown := changes.keys() - self._fields.keys():
            raise TypeError(f"a {type(self).__name__} has no field {min(unknown)!r}")
        # Calling __init__ would take several times as long, and a query copies each device often.
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__init__(**state)  # type: ignore[misc]

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(value for value in vars(self).values() if value.__hash__ is not None))

    def __repr__(self) -> str:
        shown = {name: repr(value) for name, value in vars(self).items()}
        for name, unit in self._counted.items():
            if len(shown[name]) > 40:
                shown[name] = f"<{unit}: {len(vars(self)[name])}>"
        fields = ", ".join(f"{name}={text}" for name, text in shown.items())
        return f"{type(self).__name__}({fields})"


def _template(self: Record) -> None:
    vars(self).update(locals())
    del vars(self)["self"]


class Device(Record):
    """One device. A field that is not known is None.

    A device has three numbers. `index` is what a runtime started now would call it, or None if it
    is masked. `mask_id` is the entry that names it in the vendor's mask. `physical_index` is the
    number that the vendor's own tool shows, which is not always valid in a mask.

    `kind` is "gpu", "accelerator" or "cpu", and `memory` is in bytes. `cpus` are the CPUs near it,
    allowed or not. `integrated` means part of the processor, and `compute_units` are SMs or CUs.
    `dtypes` says which of "float16", "bfloat16" and "float8" the hardware computes in. `pci_id`
    gives the vendor and the model, as in "10de:2330".

    `peers` are the PCI addresses of the devices that it reaches over NVLink or xGMI, in bus order.
    `fabric` is a name that the GPUs of one multi-node NVLink clique share. `confidential` is
    whether confidential computing is on.
    """

    _counted = {"cpus": "CPUs"}

    backend: str
    index: int | None = None
    kind: str = "gpu"
    name: str | None = None
    uuid: str | None = None
    pci_address: str | None = None
    arch: str | None = None
    capability: tuple[int, int] | None = None
    memory: int | None = None
    numa_node: int | None = None
    physical_index: int | None = None
    cpus: tuple[int, ...] | None = None
    integrated: bool | None = None
    compute_units: int | None = None
    dtypes: tuple[str, ...] | None = None
    mask_id: str | None = None
    pci_id: str | None = None
    peers: tuple[str, ...] | None = None
    fabric: str | None = None
    confidential: bool | None = None


class Build(Record):
    """What a package was built for on one backend. A field that is not known is None.

    `archs` are spelt as the compiler spells them: "sm_90", "compute_90" for PTX, or "gfx942".
    """

    package: str
    backend: str
    toolkit: str | None = None
    archs: tuple[str, ...] | None = None


class Probe(Record):
    """Whether this process can use a backend, and why."""

    backend: str
    state: "hints.State"
    reason: str
    driver_version: str | None = None


class Hazard(Record):
    """A runtime that has started, or may have, so that a forked child could not use it."""

    _counted = {"origin": "frames"}

    backend: str
    evidence: str
    certain: bool
    origin: "hints.StackSummary | None" = None


class Sign(Record):
    """What a process shows of one runtime.

    The stage is "uncertain" (it may have started), "failed" (a start was tried), "started", or
    "inherited" (it started before the fork that made this process).
    """

    stage: "hints.Stage"
    evidence: str


class Inventory(Record):
    """What a backend found. The state is "available" exactly when a device is on offer.

    `reason` is for people. Programs go by `cause`, by the device `node` that is refused or missing,
    and by the `variables` that masked it. One that is not `lasting` is looked for again each time.
    `lost` holds the devices that only the details showed to be of no use. A scan that has any
    answers later questions in the quick one's place. `refused_by` names the frameworks that were
    asked in a child, and could not use these devices.

    Where it is not known which device has which index, `devices` holds anonymous stand-ins that
    have only an index and a `mask_id`, and the real devices are in `unordered`.

    `asked_at` is the `time.monotonic()` at which a child was asked for the details. When
    `Backend.free_memory` is given one that has it, that child's figures are as good as new.
    """

    state: "hints.State"
    reason: str = ""
    devices: tuple[Device, ...] = ()
    driver_version: str | None = None
    cause: "hints.Cause | None" = None
    node: str | None = None
    variables: tuple[str, ...] = ()
    lasting: bool = True
    lost: tuple[Device, ...] = ()
    refused_by: tuple[str, ...] = ()
    unordered: tuple[Device, ...] = ()
    asked_at: float | None = None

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

    def with_mask_ids(self, ids: Iterable[object]) -> Self:
        """Give each device, in turn, the entry that names it in a mask. None means no entry."""
        entries = (None if each is None else str(each) for each in ids)
        pairs = zip(self.devices, entries, strict=False)
        return self.replace(devices=tuple(each.replace(mask_id=entry) for each, entry in pairs))

    @property
    def visible(self) -> tuple[Device, ...]:
        """The devices that are not masked, by index."""
        numbered = (device for device in self.devices if device.index is not None)
        return tuple(sorted(numbered, key=lambda device: device.index or 0))

    @property
    def listed(self) -> tuple[Device, ...]:
        """What `devices()` returns: `visible`, or the real devices if all of them are visible."""
        visible = self.visible
        return self.unordered if len(self.unordered) == len(visible) else visible
