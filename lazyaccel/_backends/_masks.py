"""What the vendors' mask grammars share, and the wording of what a mask did."""

from __future__ import annotations

import os

from .._host import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from .._records import Inventory

SPACE = " \t\n\r\f\v"


def quote(variable: str) -> str:
    return f"{variable}={os.environ.get(variable)!r}"


def explain(variable: str, leaves_any: object, problem: str = "") -> str:
    """Say what a mask did. `problem` is why an entry was refused."""
    if not leaves_any:
        return f"{quote(variable)} hides every device" + (problem and f": {problem}")
    return f"{quote(variable)} " + (f"is cut short: {problem}" if problem else "applies")


def undecided(found: Inventory, variable: str, why: str) -> Inventory:
    """The answer for a mask whose effect on the real runtime is not known."""
    reason = f"the effect of {quote(variable)} is not known: {why}"
    return found.showing((), reason).replace(state="unknown")


def not_an_index(entry: str, count: int) -> str:
    return f"{entry!r} is not an index from 0 to {count - 1}"


def strtol(text: str) -> tuple[int | None, str]:
    """Read a number as C does in base 0, where 010 is 8. Return it, and the text left over."""
    text = text.lstrip(SPACE)
    unsigned = text[1:] if text.startswith(("+", "-")) else text
    base, digits = (8, "01234567") if unsigned.startswith("0") else (10, "0123456789")
    if unsigned[:2] in ("0x", "0X") and unsigned[2:3].strip("0123456789abcdefABCDEF") == "":
        base, digits = 16, "0123456789abcdefABCDEF"
        unsigned = unsigned[2:] or unsigned
    rest = unsigned.lstrip(digits)
    if rest == unsigned:
        return None, text
    # Past 20 digits C saturates, and Python would refuse a very long number.
    value = int(unsigned[: len(unsigned) - len(rest)].lstrip("0")[:21] or "0", base)
    return -value if text.startswith("-") else value, rest


def pick(found: Inventory, variable: str, ids: Sequence[int | None]) -> Inventory:
    """Apply a comma list of `ids`, for a closed runtime that documents only the valid ones."""
    wanted = [files.number(entry.strip(SPACE)) for entry in os.environ[variable].split(",")]
    if None in wanted or len(set(wanted)) < len(wanted):
        return undecided(found, variable, "it is not a list of distinct numbers")
    positions = {each: position for position, each in enumerate(ids)}
    missing = [each for each in wanted if each not in positions]
    if not missing:
        return found.showing([positions[each] for each in wanted], explain(variable, True))
    if None in positions:
        return undecided(found, variable, "the driver does not give every device's id")
    problem = f"{missing[0]} is not one of {', '.join(map(str, ids))}"
    if missing != wanted:
        return undecided(found, variable, problem)
    return found.showing((), explain(variable, False, problem))
