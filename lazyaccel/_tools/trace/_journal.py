"""The file in which the traced processes write what they see, one JSON object a line."""

import json
import os
from contextlib import suppress
from typing import Literal

from ..._records import Record
from ..watch import Line


class Event(Record):
    """One thing that a traced program did."""

    event: Literal["start", "fork", "mask"]
    backend: str
    certain: bool  # whether the runtime is known to have started
    at: Line | None
    reached_from: Line | None  # the program's own line, where `at` is in a library
    variable: str | None  # the mask
    pid: int
    advice: str | None = None


def write(journal: str, **entry: object) -> None:
    """Open it each time, since the program may close every descriptor that it does not know."""
    line = json.dumps({**entry, "pid": os.getpid()}, default=vars) + "\n"
    with suppress(OSError):  # The trace is over, or the program has changed its root.
        descriptor = os.open(journal, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, line.encode())
        finally:
            os.close(descriptor)
