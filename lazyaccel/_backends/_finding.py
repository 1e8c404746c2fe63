"""One thing that `lazyaccel doctor` has to say."""

from __future__ import annotations

from .._records import Record


class Finding(Record):
    """What is wrong and what to do. It is a fault if it keeps an accelerator from being used."""

    backend: str | None
    code: str  # for programs, such as "not-built"
    problem: str
    advice: str
    is_fault: bool = True
