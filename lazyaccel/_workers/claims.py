"""Gives a device of its own to a process that has no rank.

A claim is a lock on two bytes of a file that every process can open:

    |  device 0's places  |  device 1's places  |   ...   witness   ...
      ^ ^ ^                 ^
      one byte for each claim on the device

The witness is a random byte that only the claimer and its descendants know, from a ticket in their
environment. While it is locked, the place is held by one of them and not by a stranger.
"""

import hashlib
import json
import os
import platform
import secrets
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from numbers import Real

from .._backends import registry
from .._detect import devices, free_memory
from .._errors import LazyAccelError, NoAcceleratorError
from .._host import files
from .._host.forks import after_fork
from .._records import Device, Record
from .._words import counted
from . import claim_file, launch, ranks
from .claim_file import ClaimFile
from .launch import checked_integer
from .marks import CLAIMED_VARIABLE, mark_variable, without_peers
from .masks import in_order

_PLACES = 1 << 12  # the most claims on one device
_RANGES = 1 << 31  # Windows must seek to a lock, and not every file system can seek further.

Offer = dict[int, Device]  # by the first byte of each device's places


class Ticket(Record):
    """What a claimer and its descendants know of their claim on one device."""

    index: int | None  # as it was before the pin, like mask_id
    mask_id: str | None
    share: bool
    place: int
    secret: int

    @property
    def witness(self) -> int:
        return self.secret ^ self.place

    @property
    def locks(self) -> set[int]:
        return {self.place, self.witness}


_setsid: Callable[[], None] | None = None  # the real one, once it has been replaced
one_at_a_time = threading.RLock()  # Record locks do not tell a process's threads apart.
after_fork(lambda: one_at_a_time._at_fork_reinit())  # type: ignore[attr-defined]


def claim(
    count: int = 1,
    *,
    backend: str | None = None,
    share: bool = False,
    min_free: float | None = None,
    timeout: float = 0,
) -> tuple[Device, ...]:
    """Pin this process to the first `count` visible devices that no other process has claimed.

    It returns them as they were before the pin; afterwards they are numbered from 0. The claim
    ends when this process does. A second call, here or in a descendant, returns the same devices
    and holds them too. With no accelerator, or one that has no mask, it returns no device.

    `share` takes the least claimed devices instead of refusing. `min_free` passes over those with
    fewer free bytes. `timeout` is how many seconds to wait for devices to fall free.

    Raises:
        NoAcceleratorError: Too few devices can be had. The message says why.
        AlreadyInitializedError: The runtime has started, and would ignore the mask.
        ValueError: An argument makes no sense.

    Example:
        >>> (gpu,) = lazyaccel.claim(timeout=3600)  # at the top of a job on a shared machine
    """
    with one_at_a_time:
        return claim_for_process(count, backend, share, min_free, timeout, is_in_time=False)


def claim_for_process(
    count: int,
    backend: str | None,
    share: bool,
    min_free: float | None,
    timeout: float,
    *,
    is_in_time: bool,
) -> tuple[Device, ...]:
    """`claim()`. A caller that `is_in_time` knows that the mask has yet to be read."""
    count = checked_integer("count", count, least=1)
    _check_amount("min_free", 0 if min_free is None else min_free, "bytes")
    _check_amount("timeout", timeout, "seconds")
    if (name := launch.backend_to_pin(backend, stacklevel=4)) is None:
        return ()
    found = registry.inventory(name, details=True)
    launch.require_known(found, f"claim a {name} device", NoAcceleratorError)
    visible = without_peers(devices(name))
    if not visible or not in_order(name, visible[:1]):
        return ()
    ranges, tickets = _range_starts(found.devices), _tickets()
    offer = {ranges[device.index]: device for device in visible}
    is_claimed = offer.keys() <= tickets.keys()
    if len(offer) < count:
        why = f"this process can see only {len(offer)}" + (found.reason and f" ({found.reason})")
        if is_claimed:
            why = f"an earlier claim has pinned it to {len(offer)}. Claim all in the first call"
        raise NoAcceleratorError(f"cannot claim {counted(count, f'{name} device')}: {why}.")
    if not (is_claimed or is_in_time):
        launch.require_unstarted(name, "claim a device", "claim")
    file = claim_file.opened(may_hold_locks=bool(tickets))
    _follow_daemons()
    if is_claimed:
        return _claim_again(file, offer, tickets, timeout)
    places = _wait_for(file, offer, count, share, min_free, timeout)
    chosen = tuple(offer[start] for start in places)
    for device, (start, place) in zip(chosen, places.items(), strict=True):
        secret = secrets.randbelow(_RANGES * _PLACES)
        tickets[start] = Ticket(device.index, device.mask_id, bool(share), place, secret)
    file.hold({byte for start in places for byte in tickets[start].locks})
    masks = in_order(name, chosen)
    mark = mark_variable(name, 0, masks, count, ranks.with_true_rank(os.environ))
    launch.set_variables({**masks, **mark, CLAIMED_VARIABLE: _spell(tickets)})
    return chosen


def _claim_again(
    file: ClaimFile, offer: Offer, tickets: dict[int, Ticket], timeout: float
) -> tuple[Device, ...]:
    """Hold what this process or an ancestor once claimed. The locks may have ended since."""
    for start, device in offer.items():
        ticket = tickets[start]
        if not _is_still_ours(file, ticket):
            lost = {start: device.replace(index=ticket.index)}
            why = "Its earlier claim ended when its holder did."
            places = _wait_for(file, lost, 1, ticket.share, None, timeout, why)
            tickets[start] = ticket.replace(place=places[start])
            os.environ[CLAIMED_VARIABLE] = _spell(tickets)
        file.hold(tickets[start].locks)
    return tuple(
        device.replace(index=tickets[start].index, mask_id=tickets[start].mask_id)
        for start, device in offer.items()
    )


def _is_still_ours(file: ClaimFile, ticket: Ticket) -> bool:
    """Whether a relative holds the place, or else this process has now taken it."""
    for pause in (0.1, 0):  # A relative may have taken the place, and be about to lock the witness.
        with file.turn():
            if file.is_taken(ticket.witness) or file.take(ticket.place):
                return True
        time.sleep(pause)
    return False


def _follow_daemons() -> None:
    """A daemon goes on in a child, and only its call of setsid() tells it from other children."""
    global _setsid
    if sys.platform != "win32" and _setsid is None:
        _setsid, os.setsid = os.setsid, setsid


def setsid() -> None:
    """`os.setsid()`, after which this process and its forks hold the devices that it has."""
    assert _setsid
    _setsid()
    with one_at_a_time, suppress(LazyAccelError):  # It may have lost the right to open the file.
        for ticket in _tickets().values():
            if _is_still_ours(file := claim_file.opened(may_hold_locks=True), ticket):
                file.hold(ticket.locks, for_forks=True)
            else:
                message = f"another process has claimed device {ticket.index} since this one did"
                warnings.warn(message, RuntimeWarning, stacklevel=2)


def _wait_for(
    file: ClaimFile,
    offer: Offer,
    count: int,
    share: bool,
    min_free: float | None,
    timeout: float,
    advice: str = "Start fewer workers, wait with a timeout, or let them share devices.",
) -> dict[int, int]:
    """Take a place on each of `count` devices. Return the places, with the keys of `offer`."""
    deadline, name = time.monotonic() + timeout, next(iter(offer.values())).backend
    while True:
        obstacles = _short_of_memory(name, offer, min_free) if min_free else {}
        with file.turn():
            holders = {start: _taken_places(file, start) for start in offer}
            obstacles |= {start: "is claimed" for start in offer if holders[start] and not share}
            usable = [start for start in offer if start not in obstacles]
            if len(usable) >= count:
                # Two processes that count the same holders try the same place, and one counts anew.
                least = sorted(usable, key=lambda start: len(holders[start]))[:count]
                places = {n: _lowest_free(n, holders[n]) for n in usable if n in least}
                if _take_all(file, places.values()):
                    return places
                continue
        if (left := deadline - time.monotonic()) <= 0:
            why = [f"{each.index} {obstacles[n]}" for n, each in offer.items() if n in obstacles]
            raise NoAcceleratorError(
                f"cannot claim {counted(count, f'{name} device')}"
                f"{f' in {timeout:g} s' if timeout else ''}: "
                f"device {', device '.join(why)}. {advice}"
            )
        time.sleep(min(left, 1.0 if min_free else 0.1))  # Asking for free memory starts a child.


def _short_of_memory(name: str, offer: Offer, min_free: float) -> dict[int, str]:
    amounts = zip(offer, free_memory(name), strict=False)  # Any peers' devices come last.
    return {
        start: "does not tell its free memory" if free is None else f"has {free:,} bytes free"
        for start, free in amounts
        if free is None or free < min_free
    }


def _taken_places(file: ClaimFile, start: int) -> set[int]:
    taken = set()
    for place in range(start, start + _PLACES):
        if not file.is_taken(place, start + _PLACES - place):
            break
        if file.is_taken(place):
            taken.add(place)
    return taken - file.anchored


def _lowest_free(start: int, taken: set[int]) -> int:
    return min(set(range(start, start + len(taken) + 1)) - taken)


def _take_all(file: ClaimFile, places: Iterable[int]) -> bool:
    taken: list[int] = []
    for place in places:
        if not file.take(place):
            for each in taken:
                file.release(each)
            return False
        taken.append(place)
    return True


def _tickets() -> dict[int, Ticket]:
    try:
        listed = json.loads(os.environ[CLAIMED_VARIABLE])
        return {int(start): Ticket(**fields) for start, fields in dict(listed).items()}
    except (KeyError, TypeError, ValueError, RecursionError):  # absent, or not ours
        return {}


def _spell(tickets: dict[int, Ticket]) -> str:
    return json.dumps(tickets, default=vars, separators=(",", ":"))


def _range_starts(machine: Sequence[Device]) -> dict[int | None, int]:
    """Where each visible device's places begin, by its index. Every process finds the same."""
    # Only a UUID is unique among hosts that share the file. Containers share their host's boot id.
    host = files.read("/proc/sys/kernel/random/boot_id") or platform.node()
    names = [each.uuid or (host, each.pci_address or each.physical_index) for each in machine]
    ranges = {}
    for position, (device, name) in enumerate(zip(machine, names, strict=True)):
        part = names[:position].count(name)  # The parts of one card may share a name.
        digest = hashlib.sha256(ascii((files.root(), device.backend, name, part)).encode()).digest()
        ranges[device.index] = (int.from_bytes(digest, "big") % _RANGES + 1) * _PLACES
    return ranges


def _check_amount(name: str, value: float, unit: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not value >= 0:
        raise ValueError(f"{name} must be a number of {unit}, 0 or more, not {value!r}")
