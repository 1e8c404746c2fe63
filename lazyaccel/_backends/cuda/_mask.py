"""The grammar of CUDA_VISIBLE_DEVICES."""

from __future__ import annotations

from ..._host import files
from ..._records import Record
from .. import _masks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import TypeAlias

    # A GPU's position, and one of its MIG instances or None for all of it.
    Choice: TypeAlias = "tuple[int, int | None]"


class Parsed(Record):
    choices: tuple[Choice, ...]
    problem: str = ""  # why the list was cut short or voided
    unknown_uuid: bool = False  # whether it was cut short by a UUID that matched nothing


def uses_uuids(mask: str) -> bool:
    """The first entry sets the kind of the whole list."""
    return mask.lstrip().startswith(("GPU-", "MIG-"))


def parse(mask: str, count: int, uuids: Mapping[str, Choice]) -> Parsed:
    """What a mask picks among `count` GPUs, whose UUIDs and instances' names are in `uuids`.

    A bad entry ends the list, and a repeated one voids it.
    """
    by_uuid = uses_uuids(mask)
    choices: dict[Choice, None] = {}
    for entry in mask.removesuffix(",").split(",") if mask else ():
        entry = entry.strip(_masks.SPACE)
        if by_uuid:
            is_uuid = uses_uuids(entry)
            matches = {
                choice for uuid, choice in uuids.items() if is_uuid and uuid.startswith(entry)
            }
            if len(matches) != 1:
                fault = "several devices" if matches else "no device"
                return Parsed(tuple(choices), f"{entry!r} matches {fault}", is_uuid and not matches)
            choice = matches.pop()
        else:
            index = _leading_integer(entry)
            if index is None or not 0 <= index < count:
                return Parsed(tuple(choices), _masks.not_an_index(entry, count))
            choice = (index, None)
        if choice in choices:
            return Parsed((), f"{entry!r} is repeated")
        choices[choice] = None
    return Parsed(tuple(choices))


def _leading_integer(entry: str) -> int | None:
    """Read a number as C's strtol does: "+3", "-0" and "1gpu2" all hold one."""
    unsigned = entry[1:] if entry.startswith(("+", "-")) else entry
    digits = unsigned[: len(unsigned) - len(unsigned.lstrip("0123456789"))]
    value = files.number(digits)
    return -value if value and entry.startswith("-") else value
