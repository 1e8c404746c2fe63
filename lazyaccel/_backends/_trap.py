"""What a backend defines, as `TRAP` in the module that `Backend._trap` names, to catch a start."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol


class Report(Protocol):
    def __call__(self, *, certain: bool) -> None:
        """Called inside the call that starts the runtime, or that may, on the caller's thread."""


class Trap:
    """`arm` and `stand_in` raise OSError, with the reason, where they cannot work."""

    #: What to use instead, by a word in the culprit or in the names of what it called.
    advice: Mapping[str, str] = {}

    def __init__(self, report: Report) -> None:
        self.report = report

    def arm(self) -> None:
        """Watch the real runtime, without changing what it does."""
        raise NotImplementedError

    def disarm(self) -> None:
        """Give up what `arm` took that others may want."""
        raise NotImplementedError

    def imported(self, module: str) -> None:
        """A module has just been imported while this was armed."""

    def stand_in(self) -> None:
        """Take the driver's place for good, in a disposable child."""
        raise NotImplementedError
